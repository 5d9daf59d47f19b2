"""Qwen3-ASR's config, in both published layouts, and its prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stapes.errors import StartupError
from stapes.models.chat import ChatML
from stapes.models.config import check_heads, read_config
from stapes.models.decoder.config import DecoderConfig
from stapes.models.decoder.family import TextFamily
from stapes.models.decoder.speech import ChatTranscription
from stapes.models.files import ModelFiles
from stapes.models.interfaces import PromptContext, Task
from stapes.models.prompt import Audio, Choice, Part, TokenProbe, Tokens
from stapes.utils.languages import language_code

if TYPE_CHECKING:
    from stapes.models.checkpoint import Checkpoint
    from stapes.models.model import Model
    from stapes.ops.backend import Backend

FRAME_SAMPLES = 160
SHORTEST_SAMPLES = 8000  # a shorter clip is padded to this
_BLOCKS_PER_WINDOW = 4
_LANGUAGES = """
    Chinese English Cantonese Arabic German French Spanish Portuguese Indonesian Italian Korean Russian Thai
    Vietnamese Japanese Turkish Hindi Malay Dutch Swedish Danish Finnish Polish Czech Filipino Persian Greek
    Romanian Hungarian Macedonian
"""
LANGUAGES = tuple(_LANGUAGES.split())


@dataclass(frozen=True)
class EncoderConfig:
    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    num_mel_bins: int = 128
    downsample_hidden_size: int = 480
    n_window: int = 50  # half of a chunk's frames
    n_window_infer: int = 800  # the frames of a block, within which rows attend

    @property
    def chunk_frames(self) -> int:
        return 2 * self.n_window

    @property
    def block_chunks(self) -> int:
        return max(self.n_window_infer // self.chunk_frames, 1)

    def rows(self, frames: int) -> int:
        chunks, rest = divmod(frames, self.chunk_frames)
        return chunks * -(-self.chunk_frames // 8) + -(-rest // 8)


@dataclass(frozen=True)
class Layout:
    tower: str
    projections: tuple[str, str]
    body: str
    head: str


_ORIGINAL = Layout(
    "thinker.audio_tower.",
    ("thinker.audio_tower.proj1", "thinker.audio_tower.proj2"),
    "thinker.model.",
    "thinker.lm_head.",
)
_TRANSFORMERS = Layout(
    "model.audio_tower.",
    ("model.multi_modal_projector.linear_1", "model.multi_modal_projector.linear_2"),
    "model.language_model.",
    "lm_head.",
)


class Qwen3AsrFamily(TextFamily):
    audio_marker = "<|audio_pad|>"

    def __init__(self, files: ModelFiles) -> None:
        config = files.read_json("config.json")
        self._layout = _ORIGINAL if "thinker_config" in config else _TRANSFORMERS
        self.language_names = config.get("support_languages") or LANGUAGES
        config = dict(config.get("thinker_config") or config)
        super().__init__(files, DecoderConfig.from_json(config.get("text_config"), "qwen3"))
        self._encoder = encoder = read_config(EncoderConfig, config.get("audio_config"))
        self.configs += (encoder,)
        check_heads(encoder.d_model, encoder.encoder_attention_heads)
        # Whole blocks, so that a long clip's pieces attend exactly as the clip would.
        self.window_samples = _BLOCKS_PER_WINDOW * encoder.block_chunks * encoder.chunk_frames * FRAME_SAMPLES

    def audio_rows(self, samples: int, fold: bool) -> int:
        return self._encoder.rows(max(samples, SHORTEST_SAMPLES) // FRAME_SAMPLES)

    def chat_format(self) -> ChatML:
        return ChatML("", "<|audio_start|>{place}<|audio_end|>")

    def prompts(self) -> "Qwen3AsrPrompts":
        return Qwen3AsrPrompts(self)

    def build(self, checkpoint: "Checkpoint", ops: "Backend") -> "Model":
        # These import PyTorch.
        from stapes.models.decoder.model import Decoder
        from stapes.models.qwen3_asr.encoder import Qwen3AsrEncoder

        encoder = Qwen3AsrEncoder(self._encoder, self.hidden_size, self._layout, checkpoint, ops)
        return Decoder(self.decoder, checkpoint, ops, self._layout.body, self._layout.head, encoder)


class Qwen3AsrPrompts(ChatTranscription):
    """The model answers `language English<asr_text>` and then the text, so that much is in the prompt.

    `language None` is its answer for audio without speech. Text may still follow, in no stated language.
    """

    detects_language = True
    writes_after_no_speech = True

    def __init__(self, family: Qwen3AsrFamily) -> None:
        super().__init__(family)
        tag = self._special("<asr_text>")
        self._announcements = {
            language_code(name): self._tokens(f" {name}", tag).ids for name in family.language_names
        }
        self.languages = self._announcements.keys()
        self._no_language = self._tokens(" None", tag).ids
        self._codes = {tokens[0]: code for code, tokens in self._announcements.items()}
        if len(self._codes) < len(self._announcements) or self._no_language[0] in self._codes:
            raise StartupError(f"the tokenizer of {family.files.name} cannot tell its languages apart")

    def build(self, audio: Audio, task: Task, languages: Sequence[str], hints: PromptContext) -> list[Part]:
        context = " ".join(filter(None, [", ".join(hints.terms), self._preceding_text(hints)]))
        opening, closing = self._special("<|audio_start|>"), self._special("<|audio_end|>")
        parts = [*self._conversation(context, ["", opening], audio, [closing]), self._tokens("language")]
        parts.append(TokenProbe(self._no_language[0]))
        if languages:
            offered = [self._announcements[code] for code in languages]
        else:
            offered = [self._no_language, *self._announcements.values()]
        if len(offered) == 1:
            return [*parts, Tokens(offered[0])]
        return [*parts, Choice(tuple(ids[0] for ids in offered), tuple(ids[1:] for ids in offered))]

    def language_of(self, chosen: int) -> str | None:
        return self._codes.get(chosen)
