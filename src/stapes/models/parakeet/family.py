"""Parakeet's entry in the registry."""

import re
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from stapes.errors import StartupError
from stapes.models.config import read_config
from stapes.models.files import ModelFiles
from stapes.models.interfaces import TRANSDUCER
from stapes.models.parakeet.config import (
    ROW_SAMPLES,
    V3_ENCODER,
    WINDOW_SAMPLES,
    CtcConfig,
    EncoderConfig,
    TdtConfig,
    encoder_rows,
)

if TYPE_CHECKING:
    from stapes.models.checkpoint import Checkpoint, StoredCheckpoint
    from stapes.models.transducer import CtcModel, TdtModel
    from stapes.ops.backend import Backend

# Those of parakeet-tdt-0.6b-v3, which is known by its tokenizer. A checkpoint does not list its languages.
_EUROPEAN_LANGUAGES = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"
_EUROPEAN_VOCAB_SIZE, _EUROPEAN_TOKEN = 8193, "<|mt|>"
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_CONTROL_PIECE = re.compile(r"<[|\w].*>")
_FEATURE_FIELDS = {
    "hop_length": 160,
    "n_fft": 512,
    "win_length": 400,
    "preemphasis": 0.97,
    "sampling_rate": 16000,
}


class ParakeetFamily:
    """A TDT or CTC checkpoint in the Hugging Face layout."""

    kind = TRANSDUCER
    folds = False
    overflows_float16 = True
    window_samples = WINDOW_SAMPLES
    row_samples = ROW_SAMPLES

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        content = files.read_json("config.json")
        self._encoder = EncoderConfig.from_json(content.get("encoder_config"))
        self._head: TdtConfig | CtcConfig
        if content["model_type"] == "parakeet_ctc":
            self._head = read_config(CtcConfig, content)
        else:
            self._head = TdtConfig.from_json(content)
        self.configs = (self._encoder, self._head)
        self.vocab_size = self._head.vocab_size
        features = files.read_json("processor_config.json", optional=True).get("feature_extractor")
        features = features or files.read_json("preprocessor_config.json", optional=True)
        for name, value in _FEATURE_FIELDS.items():
            if features.get(name, value) != value:
                raise ValueError(f"its feature extractor's {name} is {features[name]!r}, not {value}")

    def encoder_rows(self, samples: int) -> int:
        return encoder_rows(samples)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        path = self.files.require("tokenizer.json")
        try:
            return Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises plain Exception.
            raise StartupError(f"{path.name} of {self.files.name} cannot be read: {error}") from None

    @cached_property
    def _pieces(self) -> list[str]:
        return [self._tokenizer.id_to_token(token) or "" for token in range(self.vocab_size)]

    def encode(self, text: str) -> list[int]:
        # Not the whole pipeline, which would put a space before any text.
        pieces = re.findall("\u2581?[^\u2581]+", text.replace(" ", "\u2581"))
        return [token.id for piece in pieces for token in self._tokenizer.model.tokenize(piece)]

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return [_piece_bytes(piece) for piece in self._pieces]

    @property
    def _has_european_tokenizer(self) -> bool:
        return self.vocab_size == _EUROPEAN_VOCAB_SIZE and _EUROPEAN_TOKEN in self._pieces

    @property
    def _is_v3(self) -> bool:
        """Whether it is parakeet-tdt-0.6b-v3, or was tuned from that."""
        return self._encoder == V3_ENCODER and self._has_european_tokenizer

    @cached_property
    def languages(self) -> tuple[str, ...] | None:
        if self._has_european_tokenizer:
            return tuple(_EUROPEAN_LANGUAGES.split())
        return ("en",) if b"".join(self.token_bytes).isascii() else None

    def prompt_key(self) -> list[Any]:
        return []  # The self-check follows the model's own tokens, so it needs no tokenizer.

    def checkpoint(self) -> "StoredCheckpoint":
        from stapes.models.checkpoint import StoredCheckpoint  # This imports PyTorch.

        return StoredCheckpoint(self.files)

    def build(self, checkpoint: "Checkpoint", ops: "Backend") -> "TdtModel | CtcModel":
        # These import PyTorch.
        from stapes.models.parakeet.alignment import TDT_V3
        from stapes.models.parakeet.heads import ParakeetCtc, ParakeetTdt

        if isinstance(self._head, CtcConfig):
            return ParakeetCtc(self._encoder, self._head, checkpoint, ops)
        return ParakeetTdt(self._encoder, self._head, checkpoint, ops, TDT_V3 if self._is_v3 else None)


def _piece_bytes(piece: str) -> bytes:
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return b"" if _CONTROL_PIECE.fullmatch(piece) else piece.replace("\u2581", " ").encode()
