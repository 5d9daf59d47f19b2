"""What passes between the engine and its client, and how it is framed on a socket."""

from typing import Literal

import msgspec
from msgspec import Struct

from stapes.engine.sampling import Sampling
from stapes.models.prompt import Part


class Request(Struct, tag=True):
    prompt: list[Part]
    max_tokens: int
    sampling: Sampling = msgspec.field(default_factory=Sampling)
    stop_tokens: tuple[int, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    # Output that was already delivered. It counts as generated, and generation goes on after it.
    forced: tuple[int, ...] = ()
    # With the seed and the position, these alone decide a random draw.
    draw_key: tuple[int, ...] = ()
    # Groups take turns at admission, so that one long recording cannot hold up other callers.
    group: int = 0
    # Each report wakes the client's process, which takes a core from the engine for a moment.
    tokens_per_report: int = 1
    id: int = 0


class Cancel(Struct, tag=True):
    id: int


class Progress(Struct, tag=True):
    """What a request has produced since its last report. A stop token is included."""

    id: int
    tokens: list[int] = []
    logprobs: list[float] = []
    choices: list[int] = []
    finish: Literal["stop", "length"] | None = None


class Failure(Struct, tag=True):
    id: int
    reason: str
    invalid: bool = False  # the request's own fault
    param: str | None = None


class Ready(Struct, tag=True):
    """The engine has loaded its model and run an inference."""

    backend: str
    isa: str | None
    precision: str
    fold: bool
    threads: int
    max_model_len: int
    max_num_seqs: int


class CannotStart(Struct, tag=True):
    reason: str


Report = Progress | Failure

HEADER_BYTES = 4


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(HEADER_BYTES) + body
