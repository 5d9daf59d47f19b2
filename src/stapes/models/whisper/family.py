"""Whisper's entry in the registry."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from stapes.models.files import ModelFiles
from stapes.models.interfaces import DECODER, TextPrompts
from stapes.models.text_tokenizer import TextTokenizer
from stapes.models.tokenizer import tokenizer_checksums
from stapes.models.whisper.config import WhisperConfig
from stapes.models.whisper.prompts import WhisperPrompts

if TYPE_CHECKING:
    from stapes.models.checkpoint import Checkpoint, StoredCheckpoint
    from stapes.models.model import Model
    from stapes.ops.backend import Backend


class WhisperFamily:
    """Any Whisper checkpoint in the Hugging Face layout."""

    kind = DECODER
    folds = True
    overflows_float16 = False

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.spec = WhisperConfig.from_json(files.read_json("config.json"))
        self.configs = (replace(self.spec, suppress_tokens=None, begin_suppress_tokens=None),)

    def prompts(self) -> WhisperPrompts:
        return WhisperPrompts(self.files, self.spec)

    def prompt_key(self) -> list[Any]:
        return [*tokenizer_checksums(self.files), self._generation.get("is_multilingual")]

    @cached_property
    def _generation(self) -> dict[str, Any]:
        return self.files.read_json("generation_config.json", optional=True)

    def text_prompts(self) -> TextPrompts:
        return TextPrompts(TextTokenizer(self.files), self.prompts().stop_tokens, chat=None)

    def checkpoint(self) -> "StoredCheckpoint":
        from stapes.models.checkpoint import StoredCheckpoint  # This imports PyTorch.

        return StoredCheckpoint(self.files)

    def build(self, checkpoint: "Checkpoint", ops: "Backend") -> "Model":
        # These import PyTorch.
        from stapes.models.whisper.alignment import Aligner, alignment_heads
        from stapes.models.whisper.model import Whisper

        listed = self._generation.get("alignment_heads")
        aligner = Aligner(alignment_heads(self.spec, listed), self.spec, ops)
        return Whisper(self.spec, checkpoint, ops, aligner)
