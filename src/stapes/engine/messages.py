"""What passes between the engine and its client."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from stapes.engine.sampling import Sampling
from stapes.models.prompt import Audio, Part
from stapes.utils import checks

Finish = Literal["stop", "length", "repetition"]


@dataclass
class GenerateRequest:
    prompt: list[Part]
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
    alternatives: int = 0  # how many of the likeliest tokens to report at each position
    # Output that was already delivered. It counts as generated, and generation goes on after it.
    forced: tuple[int, ...] = ()
    # A guess at what follows. It is checked in one pass, and the output is the same without it.
    draft: tuple[int, ...] = ()
    beams: int = 1
    length_penalty: float = 1.0  # beams are ranked by their log probability over their length to this power
    # Generation ends once it has said one thing at least four times, over this many tokens.
    longest_repeat: int | None = None
    timed: bool = False  # whether the last report should have `times`
    # With the seed and the position, these alone decide a random draw.
    draw_key: tuple[int, ...] = ()
    # Groups take turns at admission, so that one long recording cannot hold up other callers.
    group: int = 0
    # Each report wakes the client's process, which takes a core from the engine for a moment.
    tokens_per_report: int = 1
    sent: float = 0.0  # on the monotonic clock, which a machine's processes share
    apart: bool = False  # whether it shares no pass of the model, so that a crash can be traced to it
    id: int = 0

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.sampling.penalises or self.logit_bias or self.banned_phrases)

    def after(self, received: list[int]) -> Self:
        """The same, for an engine that is to go on where another stopped."""
        return replace(self, forced=(*self.forced, *received), draft=self.draft[len(received) :])


@dataclass
class SpeakerRequest:
    """Asks whose voice each clip is. It runs between two steps, so it should be a second's work at most."""

    clips: list[Audio]
    id: int = 0


@dataclass
class TensorRequest:
    """Asks for the rows of a saved tensor, since only the engine's process has PyTorch."""

    saved: bytes
    most_bytes: float  # as float32
    id: int = 0


@dataclass
class ProfileRequest:
    start: bool  # or else stop, and write the trace
    prefix: str = ""
    # None for what --profiler-config says.
    delay_iterations: int | None = None
    max_iterations: int | None = None
    id: int = 0


def profile_start(prefix: object, delay_iterations: object, max_iterations: object) -> ProfileRequest:
    """From a caller's values. The prefix begins a file's name, so it must not lead to another folder."""
    if prefix is not None and not (
        isinstance(prefix, str) and re.fullmatch(r"(\w[\w.-]{0,99})?", prefix, re.ASCII)
    ):
        raise checks.refusal("profile_prefix", "up to 100 letters, digits, dots and dashes", prefix)
    given = {"delay_iterations": delay_iterations, "max_iterations": max_iterations}
    steps = {
        name: checks.number(int, 0, 2**31)(name, count) for name, count in given.items() if count is not None
    }
    return ProfileRequest(True, str(prefix or ""), **steps)


@dataclass
class Rows:
    """The answer to an errand: a unit vector for each voice, or a tensor's rows, or none."""

    id: int
    data: bytes  # float32
    width: int


@dataclass
class Abort:
    id: int


@dataclass
class Step:
    """The first rank tells the others to take one."""


@dataclass
class EngineOutput:
    """What a request has produced since its last report. A stop token is included."""

    id: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[list[tuple[int, float]]] = field(default_factory=list)  # for each token, if asked for
    choices: list[int] = field(default_factory=list)
    choice_logprobs: list[float] = field(default_factory=list)  # among the candidates
    finish: Finish | None = None
    watched: float | None = None  # the probability that the prompt's `Watch` asked for
    # The sample at which each generated token begins, forced ones included, and then where the last ends.
    # Empty if the model cannot tell.
    times: list[int] = field(default_factory=list)


@dataclass
class Failure:
    id: int
    reason: str
    invalid: bool = False  # the request's own fault
    param: str | None = None


@dataclass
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

    @property
    def seats(self) -> int:
        """The sequences that can run at once."""
        return self.max_num_seqs * self.data_parallel_size

    @property
    def busy_at(self) -> int:
        """The sequences beyond which a larger batch gains little."""
        if self.device != "cpu":
            return self.seats
        return min(self.seats, 4 * max(self.threads * self.tensor_parallel_size, 2) * self.data_parallel_size)


@dataclass
class CannotStart:
    reason: str


Errand = SpeakerRequest | TensorRequest | ProfileRequest
Report = EngineOutput | Rows | Failure
Message = GenerateRequest | Errand | Abort | Step | Report | EngineInfo | CannotStart
