"""Qwen3-ASR's entry in the registry, and its transcription prompt."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from stapes.errors import StartupError
from stapes.models.chat import ChatML
from stapes.models.config import check_heads, read_config
from stapes.models.decoder.config import DecoderConfig
from stapes.models.decoder.family import TextFamily
from stapes.models.decoder.speech import ChatTranscription
from stapes.models.files import ModelFiles
from stapes.models.interfaces import PromptContext, Task
from stapes.models.prompt import Audio, Choice, Part, Pauses, TokenProbe, Tokens
from stapes.models.qwen3_asr.config import (
    LANGUAGES,
    ORIGINAL_LAYOUT,
    TRANSFORMERS_LAYOUT,
    EncoderConfig,
)
from stapes.utils.languages import language_code

if TYPE_CHECKING:
    from stapes.models.checkpoint import Checkpoint
    from stapes.models.model import Model
    from stapes.ops.backend import Backend


class Qwen3AsrFamily(TextFamily):
    """Qwen3-ASR, in its original layout or in transformers'."""

    audio_marker = "<|audio_pad|>"

    def __init__(self, files: ModelFiles) -> None:
        config = files.read_json("config.json")
        self._layout = ORIGINAL_LAYOUT if "thinker_config" in config else TRANSFORMERS_LAYOUT
        self.language_names = config.get("support_languages") or LANGUAGES
        config = dict(config.get("thinker_config") or config)
        super().__init__(files, DecoderConfig.from_json(config.get("text_config"), "qwen3"))
        self._encoder = encoder = read_config(EncoderConfig, config.get("audio_config"))
        self.configs += (encoder,)
        check_heads(encoder.d_model, encoder.encoder_attention_heads)
        self.window_samples = encoder.window_samples

    def audio_rows(self, samples: int, fold: bool, pauses: Pauses | None = None) -> int:
        return self._encoder.clip_rows(samples)

    def chat_format(self) -> ChatML:
        return ChatML("", "<|audio_start|>{placeholder}<|audio_end|>")

    def prompts(self) -> "Qwen3AsrPrompts":
        return Qwen3AsrPrompts(self)

    def build(self, checkpoint: "Checkpoint", ops: "Backend") -> "Model":
        # These import PyTorch.
        from stapes.models.decoder.model import Decoder
        from stapes.models.qwen3_asr.encoder import Qwen3AsrEncoder

        encoder = Qwen3AsrEncoder(self._encoder, self.hidden_size, self._layout, checkpoint, ops)
        return Decoder(self.decoder, checkpoint, ops, self._layout.body, self._layout.head, encoder)


class Qwen3AsrPrompts(ChatTranscription):
    """The prompt includes the start of the answer, which is `language English<asr_text>`.

    The model answers `language None` for audio without speech. Text may still follow, in no stated language.
    """

    detects_language = True
    writes_after_no_speech = True

    def __init__(self, family: Qwen3AsrFamily) -> None:
        super().__init__(family)
        tag = self._special("<asr_text>")
        self._language_tokens = {
            language_code(name): self._tokens(f" {name}", tag).ids for name in family.language_names
        }
        self.languages = self._language_tokens.keys()
        self._no_language = self._tokens(" None", tag).ids
        self._codes = {tokens[0]: code for code, tokens in self._language_tokens.items()}
        if len(self._codes) < len(self._language_tokens) or self._no_language[0] in self._codes:
            raise StartupError(f"the tokenizer of {family.files.name} cannot tell its languages apart")

    def build(self, audio: Audio, task: Task, languages: Sequence[str], context: PromptContext) -> list[Part]:
        system = " ".join(filter(None, [", ".join(context.hotwords), self._preceding_text(context)]))
        opening, closing = self._special("<|audio_start|>"), self._special("<|audio_end|>")
        parts = [*self._conversation(system, ["", opening], audio, [closing]), self._tokens("language")]
        parts.append(TokenProbe(self._no_language[0]))
        if languages:
            candidates = [self._language_tokens[code] for code in languages]
        else:
            candidates = [self._no_language, *self._language_tokens.values()]
        if len(candidates) == 1:
            return [*parts, Tokens(candidates[0])]
        return [*parts, Choice(tuple(ids[0] for ids in candidates), tuple(ids[1:] for ids in candidates))]

    def language_of(self, chosen: int) -> str | None:
        return self._codes.get(chosen)
