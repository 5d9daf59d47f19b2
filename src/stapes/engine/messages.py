"""The messages between an engine and its client.

They are plain frozen dataclasses, so that the engine runs where no serialisation library is installed.
`AsyncEngine` fills in each request's `id`, `sent_at` and `isolated`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from stapes.engine.sampling import Sampling
from stapes.models.prompt import Audio, Boosts, Part
from stapes.models.speaker.config import VoiceModel

FinishReason = Literal["stop", "length", "repetition"]

# A CPU's batch gains little beyond this many sequences for each thread.
_USEFUL_SEQUENCES_PER_THREAD = 4


@dataclass(frozen=True)
class GenerateRequest:
    """Asks a next-token decoder to continue a prompt."""

    prompt: Sequence[Part]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: tuple[int, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    allowed: tuple[int, ...] = ()  # if any are listed, no others are generated
    banned_phrases: tuple[tuple[int, ...], ...] = ()
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0  # before a stop token may come
    penalise_prompt: bool = False  # whether the repetition penalty also counts the prompt's tokens
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each position
    # Output that was already delivered. It counts as generated, and generation goes on after it.
    forced: tuple[int, ...] = ()
    # A guess at what follows. It is checked in one pass, and the output is the same without it.
    draft: tuple[int, ...] = ()
    boosts: Boosts | None = None
    beams: int = 1
    length_penalty: float = 1.0  # beams are ranked by their log probability over their length to this power
    # Generation ends as a "repetition" once its output has looped over this many tokens.
    max_repeat_tokens: int | None = None
    timed: bool = False  # whether the last output should have `spans`
    # Only this, the seed and the position decide a random draw.
    seed_key: tuple[int, ...] = ()
    # Requests of one group with the same key are attempts at one clip, and share the encoder's output.
    retry_key: int | None = None
    # Groups are admitted round-robin, so that one long recording cannot hold up other callers.
    group: int = 0
    priority: int = 0  # see utils/priority.py
    # Each output wakes the client's process, which takes a core from the engine for a moment.
    tokens_per_report: int = 1
    sent_at: float = 0.0  # on the monotonic clock, which a machine's processes share
    isolated: bool = False  # whether it runs in batches of its own, so that a crash can be traced to it
    id: int = 0

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.sampling.penalises or self.logit_bias or self.banned_phrases)

    @property
    def clips(self) -> tuple[Audio, ...]:
        return tuple(part for part in self.prompt if isinstance(part, Audio))

    def after(self, received: Sequence[int]) -> Self:
        """The request that goes on after the `received` tokens, for a replay."""
        return replace(self, forced=(*self.forced, *received), draft=self.draft[len(received) :])


@dataclass(frozen=True)
class AudioRequest:
    """Asks a model that takes no prompt, such as a transducer, for the tokens of one clip.

    It is answered by one `EngineOutput`.
    """

    audio: Audio
    max_tokens: int | None = None
    boosts: Boosts | None = None
    group: int = 0  # this and the rest are as in `GenerateRequest`
    priority: int = 0
    sent_at: float = 0.0
    isolated: bool = False
    id: int = 0

    @property
    def clips(self) -> tuple[Audio, ...]:
        return (self.audio,)

    def after(self, received: Sequence[int]) -> Self:
        """A replay sends it again as it is, since no tokens come before its end."""
        return self


@dataclass(frozen=True)
class SpeakerRequest:
    """Asks one of the speaker models for a row for each clip: its voice, or who speaks in each frame."""

    clips: Sequence[Audio]
    model: VoiceModel | Literal["segmentation"]
    path: str  # of its weights
    id: int = 0
    priority: int = 0


@dataclass(frozen=True)
class TensorRequest:
    """Asks for the rows of a tensor that `torch.save` wrote, since only the engine's process has PyTorch."""

    saved: bytes
    max_values: float
    id: int = 0


@dataclass(frozen=True)
class ProfileRequest:
    """Starts the profiler, or stops it and writes the trace."""

    start: bool
    prefix: str = ""  # of the trace's file name
    # None for what --profiler-config says.
    delay_iterations: int | None = None
    max_iterations: int | None = None
    id: int = 0


@dataclass(frozen=True)
class Abort:
    id: int


@dataclass(frozen=True)
class ShareCores:
    """So many engines of this server have work, so this one is to use only its share of the threads."""

    engines: int


@dataclass(frozen=True)
class Step:
    """The first tensor-parallel rank tells the others to take a step."""


@dataclass(frozen=True)
class EngineOutput:
    """What a request has produced since its last output. A stop token is included."""

    id: int
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    top_logprobs: tuple[tuple[tuple[int, float], ...], ...] = ()  # for each token, if asked for
    choices: tuple[int, ...] = ()  # what the model filled the prompt's `Choice` parts with
    choice_logprobs: tuple[float, ...] = ()  # among the candidates
    finish_reason: FinishReason | None = None  # None unless this is the last output
    probe_prob: float | None = None  # the probability that the prompt's `TokenProbe` asked for
    # For each span of the prompt's `SpanProbe`, the log probability of each candidate among them all.
    span_logprobs: tuple[tuple[float, ...], ...] = ()
    # In the last output: the samples at which each token of the request starts and ends. Forced tokens have
    # spans too. Empty if the model cannot tell.
    spans: tuple[tuple[int, int], ...] = ()
    # For each span, by how many samples the token's sound lies later. Empty if the model cannot tell.
    shifts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Rows:
    """A matrix as an answer: a speaker model's, a tensor's rows, or an empty one from the profiler."""

    id: int
    data: bytes  # float32
    width: int


@dataclass(frozen=True)
class Failure:
    id: int
    reason: str
    invalid: bool = False  # whether it is the request's own fault
    param: str | None = None


@dataclass(frozen=True)
class EngineInfo:
    """The engine has loaded its model and run an inference. `/version` shows these fields."""

    backend: str
    isa: str | None
    dtype: str
    quantization: str
    fold: bool
    threads: int
    max_model_len: int
    max_num_seqs: int
    warm_up_seconds: float = 0.0
    device: str = "cpu"
    compiled: bool = False
    graphs: bool = False
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    kv_cache_dtype: str | None = None  # None for a model that has no such cache
    constant_layers: int = 0  # of the encoder. If there are any, pauses may be folded too.

    @property
    def max_concurrency(self) -> int:
        """How many sequences can run at once, over all replicas."""
        return self.max_num_seqs * self.data_parallel_size

    @property
    def target_concurrency(self) -> int:
        """The number of sequences beyond which a larger batch gains little."""
        if self.device != "cpu":
            return self.max_concurrency
        threads = max(self.threads * self.tensor_parallel_size, 2) * self.data_parallel_size
        return min(self.max_concurrency, _USEFUL_SEQUENCES_PER_THREAD * threads)


@dataclass(frozen=True)
class CannotStart:
    reason: str


ModelRequest = GenerateRequest | AudioRequest  # for the served model
EngineRequest = ModelRequest | SpeakerRequest | TensorRequest  # for a stepper
Request = EngineRequest | ProfileRequest
Report = EngineOutput | Rows | Failure
Message = Request | Abort | ShareCores | Step | Report | EngineInfo | CannotStart
