"""What the layers above know of a model family. Nothing here needs PyTorch, as the web process has none.

Every family is a `Family`. Most of this module is for next-token decoders.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeGuard

from stapes.models.prompt import Audio, Boosts, Choice, Embeddings, Part, Pauses, SpanProbe, Tokens

if TYPE_CHECKING:
    from stapes.models.chat import ChatFormat
    from stapes.models.checkpoint import Checkpoint, StoredCheckpoint
    from stapes.models.files import ModelFiles
    from stapes.models.model import Model
    from stapes.models.text_tokenizer import TextTokenizer
    from stapes.models.transducer import CtcModel, TdtModel
    from stapes.ops.backend import Backend

Task = Literal["transcribe", "translate"]

# The kind of model that continues a prompt token by token: Whisper and the language models.
DECODER = "decoder"
# The kind that takes no prompt, and gives tokens frame by frame: Parakeet's TDT and CTC.
TRANSDUCER = "transducer"


class Family(Protocol):
    """One architecture's entry in the registry. Each kind of model has a protocol that extends this one."""

    files: "ModelFiles"

    @property
    def kind(self) -> str:
        """It picks the recognizer, the stepper and the start-up steps."""


def is_decoder(family: Family) -> TypeGuard["DecoderFamily"]:
    return family.kind == DECODER


def is_transducer(family: Family) -> TypeGuard["TransducerFamily"]:
    return family.kind == TRANSDUCER


class DecoderSpec(Protocol):
    """The sizes by which requests are checked and scheduled."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def window_samples(self) -> int:
        """The most that one `Audio` part may hold. 0 for a model that takes no audio."""

    @property
    def cross_attention(self) -> bool:
        """Whether audio is attended to from the side. If not, its rows take positions in the prompt."""

    def audio_rows(self, samples: int, fold: bool, pauses: Pauses | None = None) -> int:
        """How many rows the encoder gives for a clip."""


def positions_taken(prompt: Sequence[Part], spec: DecoderSpec) -> int:
    """The length of a prompt, as it counts against the model's."""
    total = 0
    for part in prompt:
        match part:
            case Tokens(ids):
                total += len(ids)
            case Choice():
                total += 1
            case Embeddings(data, width):
                total += len(data) // (4 * width)
            case Audio(pcm, fold) if not spec.cross_attention:
                total += spec.audio_rows(len(pcm) // 4, fold)
    return total


@dataclass(frozen=True)
class PromptContext:
    """What a model is told besides the audio."""

    hotwords: tuple[str, ...] = ()
    preceding: tuple[int, ...] = ()  # the tokens of the caller's prompt, and of earlier text
    itn: bool = True  # whether numbers and the like are written as figures
    boosts: Boosts | None = None  # all the hotwords, for the search, whether or not the prompt has them too

    @property
    def has_text(self) -> bool:
        return bool(self.hotwords or self.preceding)

    def without_text(self) -> "PromptContext":
        return PromptContext(itn=self.itn, boosts=self.boosts)


@dataclass(frozen=True)
class Opening:
    """What a model wrote before its transcript."""

    length: int = 0  # in bytes
    # Matches what closes it, such as a quotation mark, at the end of the answer.
    closing: re.Pattern[str] | None = None


class Wrapper(Protocol):
    """Words of its own that a model may put around a transcript."""

    def opening(self, answer: bytes, *, ended: bool) -> Opening | None:
        """Find the words before the transcript. None while the answer is too short to tell."""


class SpeechPrompts(Protocol):
    """How to ask a model for a transcript, and how to read its answer."""

    stop_tokens: tuple[int, ...]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    # For a request that names no language: the only one that the model knows, or the one it was tuned for.
    default_language: str | None
    wrapper: Wrapper | None
    # Whether the model may say that there is no speech and still write text, which then counts.
    writes_after_no_speech: bool
    max_output_tokens: int  # per window
    detects_language: bool
    reads_hotwords: bool  # whether they go into the prompt, besides being boosted
    normalises_on_request: bool  # whether `PromptContext.itn` has any effect

    def check(self, task: Task, languages: Sequence[str]) -> list[str]:
        """Raise InvalidRequestError if the model cannot do this; give warnings if it may do it badly."""

    def encode(self, text: str) -> list[int]:
        """Tokens for a user's text. Special tokens typed into it stay text."""

    def encode_exactly(self, text: str) -> list[int]:
        """Like `encode`, but with no space added or taken away."""

    def encode_answer(self, text: str) -> list[int]:
        """Tokens for a transcript, as the model would write it."""

    def build(self, audio: Audio, task: Task, languages: Sequence[str], context: PromptContext) -> list[Part]:
        """The prompt for one clip.

        If the model detects languages and is not given exactly one, the prompt holds a `Choice` among
        `languages`, or among all. A `TokenProbe` in it gives the probability that the audio has no speech.
        """

    def language_probe(
        self, languages: Sequence[str], spans: tuple[tuple[int, int], ...]
    ) -> SpanProbe | None:
        """A part that asks for the language of each span of the clip. None if the model cannot tell that."""

    def language_of(self, chosen: int) -> str | None:
        """The language for the token that filled the `Choice`. None if the model named no language."""

    def token_bytes(self, token: int) -> bytes:
        """A token's text in UTF-8, which may be part of a character. Empty for a special token."""

    def tidy(self, token_bytes: list[bytes]) -> None:
        """Rewrite the bytes of the last few tokens in place, to remove marks. Called after each token."""


@dataclass(frozen=True)
class TextPrompts:
    """How to give a model a prompt of the caller's own."""

    tokenizer: "TextTokenizer"
    stop_tokens: tuple[int, ...]
    chat: "ChatFormat | None"
    audio_marker: str | None = None  # what stands for a clip in a prompt's text
    sampling_defaults: dict[str, Any] = field(default_factory=dict)  # as published with the checkpoint


class CheckedFamily(Family, Protocol):
    """A family whose precision is chosen by the self-check."""

    @property
    def configs(self) -> tuple[Any, ...]:
        """Dataclasses of all that decides the model's arithmetic, besides its weights."""

    def prompt_key(self) -> list[Any]:
        """Plain values that change with the tokenizer and with the form of the transcription prompt."""

    @property
    def folds(self) -> bool:
        """Whether it pads its audio, so that folding saves work."""

    @property
    def overflows_float16(self) -> bool:
        """Whether its activations exceed that type's range, so that it must run in another."""

    def checkpoint(self) -> "StoredCheckpoint":
        """Its weights. Only the engine calls this and `build`, so they may import PyTorch."""


class DecoderFamily(CheckedFamily, Protocol):
    """A family of the kind `DECODER`."""

    @property
    def spec(self) -> DecoderSpec: ...

    def prompts(self) -> SpeechPrompts | None:
        """How to ask it for a transcript. None for a model that takes no audio."""

    def text_prompts(self) -> TextPrompts: ...

    def build(self, checkpoint: "Checkpoint", ops: "Backend") -> "Model":
        """The forward passes, over the back end's operations."""


class TransducerFamily(CheckedFamily, Protocol):
    """A family of the kind `TRANSDUCER`."""

    window_samples: int  # the most that one request may hold
    vocab_size: int
    row_samples: int  # for each of the encoder's rows

    def encoder_rows(self, samples: int) -> int: ...

    @property
    def token_bytes(self) -> Sequence[bytes]:
        """Each token's text in UTF-8, which may be part of a character. Empty for a special token."""

    def encode(self, text: str) -> list[int]:
        """Tokens for a hotword. They spell something else if the model cannot write it."""

    @property
    def languages(self) -> tuple[str, ...] | None:
        """The codes of those that it knows. None if that cannot be told."""

    def build(self, checkpoint: "Checkpoint", ops: "Backend") -> "TdtModel | CtcModel":
        """The forward passes, over the back end's operations."""
