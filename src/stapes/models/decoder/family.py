"""The family of text-only decoders, which is also the base class of the audio language models' families."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from stapes.errors import InvalidRequestError
from stapes.models.chat import ChatFormat, TemplateFormat
from stapes.models.decoder.config import DecoderConfig
from stapes.models.files import ModelFiles
from stapes.models.interfaces import DECODER, SpeechPrompts, TextPrompts
from stapes.models.prompt import Pauses
from stapes.models.text_tokenizer import TextTokenizer
from stapes.models.tokenizer import tokenizer_checksums

if TYPE_CHECKING:
    from stapes.models.checkpoint import Checkpoint, StoredCheckpoint
    from stapes.models.model import Model
    from stapes.ops.backend import Backend

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class TextFamily:
    """A text-only model. It also serves as its own `DecoderSpec`.

    An audio family extends it with `window_samples`, `audio_rows` and an encoder.
    """

    kind = DECODER
    window_samples = 0
    cross_attention = False
    folds = False
    overflows_float16 = False
    audio_marker: str | None = None  # what stands for a clip in a prompt's text

    def __init__(self, files: ModelFiles, decoder: DecoderConfig | None = None) -> None:
        self.files = files
        self.text_files = files  # where the tokenizer and the decoder's config are
        self.decoder = decoder or DecoderConfig.from_json(files.read_json("config.json"))
        self.configs: tuple[Any, ...] = (self.decoder,)
        self.vocab_size = self.decoder.vocab_size
        self.hidden_size = self.decoder.hidden_size
        self.max_positions = self.decoder.max_position_embeddings
        self.spec = self

    def audio_rows(self, samples: int, fold: bool, pauses: Pauses | None = None) -> int:
        raise InvalidRequestError("this model takes no audio", param="prompt")

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self.text_files)

    @cached_property
    def _generation(self) -> dict[str, Any]:
        return self.text_files.read_json("generation_config.json", optional=True)

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        listed = self._generation.get("eos_token_id")
        ends = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        if self.audio_marker:
            ends += map(self.tokenizer.id_of, ("<|im_end|>", "<|endoftext|>"))
        return tuple(sorted({end for end in ends if isinstance(end, int) and end < self.vocab_size}))

    def chat_format(self) -> ChatFormat:
        return TemplateFormat(self.text_files, self.tokenizer)

    def prompts(self) -> SpeechPrompts | None:
        return None

    def prompt_key(self) -> list[Any]:
        return [*tokenizer_checksums(self.text_files)]

    def sampling_defaults(self) -> dict[str, Any]:
        return {
            name: value for name in _SAMPLING_DEFAULTS if (value := self._generation.get(name)) is not None
        }

    def text_prompts(self) -> TextPrompts:
        defaults = self.sampling_defaults()
        return TextPrompts(self.tokenizer, self.stop_tokens, self.chat_format(), self.audio_marker, defaults)

    def checkpoint(self) -> "StoredCheckpoint":
        from stapes.models.checkpoint import StoredCheckpoint  # This imports PyTorch.

        return StoredCheckpoint(self.files)

    def build(self, checkpoint: "Checkpoint", ops: "Backend") -> "Model":
        from stapes.models.decoder.model import Decoder

        return Decoder(self.decoder, checkpoint, ops)
