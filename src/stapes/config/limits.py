"""The bounds on what callers may bring and on how long anything may take. docs/reliability.md lists them."""

import math
import os
import threading
from dataclasses import dataclass, field, fields
from typing import Any, Self

from stapes.errors import InvalidRequestError, UnavailableError
from stapes.utils.resources import memory_limit

_MIB, _GIB = 1 << 20, 1 << 30
_DECODED_BYTES_PER_SECOND = 16000 * 4  # 16 kHz in float32

# The memory for a second of transcript: three words, each with its tokens and times, and the same again as
# a reply.
TRANSCRIPT_BYTES_PER_SECOND = 2048

# Small requests, and replies that have begun, may fill the budget to this multiple of its limit, so that one
# large request can neither shut them out nor cut them off.
_RESERVE_FACTOR = 1.25
_SMALL_REQUEST_FRACTION = 1 / 32  # of the budget


def _limit(default: float, meaning: str, **variables: float) -> Any:
    """Declare a limit. `variables` are vLLM's names for it, each with the size of its unit."""
    return field(default=default, metadata={"meaning": meaning, "variables": variables})


@dataclass(frozen=True)
class RequestLimits:
    """Each limit is a flag of `stapes serve`. They are floats, so that `inf` can turn one off."""

    max_upload_bytes: float = _limit(
        8 * _GIB,
        "the size of an audio file",
        VLLM_MAX_AUDIO_CLIP_FILESIZE_MB=_MIB,
    )
    max_audio_seconds: float = _limit(
        24 * 3600,
        "the decoded length of a recording",
        VLLM_MAX_AUDIO_DECODE_DURATION_S=1,
        VLLM_MAX_AUDIO_DECODE_BYTES=1 / _DECODED_BYTES_PER_SECOND,
    )
    max_download_bytes: float = _limit(
        _GIB, "the size of a fetched clip", VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB=_MIB
    )
    max_tensor_bytes: float = _limit(256 * _MIB, "the size of a tensor", VLLM_MAX_EMBED_DECODE_BYTES=1)
    max_json_bytes: float = _limit(256 * _MIB, "the size of a JSON body")
    max_json_depth: float = _limit(32, "the nesting of a JSON body")
    max_json_values: float = _limit(1 << 19, "the values in a JSON body")
    max_text_length: float = _limit(2 * _MIB, "the characters of text in a JSON body, or the bytes in a form")
    max_choices: float = _limit(
        1024, "the prompts of a request times n", VLLM_MAX_N_SEQUENCES=1, VLLM_MAX_COMPLETION_PROMPTS=1
    )
    max_choice_bytes: float = _limit(256 * _MIB, "the audio and embeddings of several choices together")
    max_stop_strings: float = _limit(64, "the stop texts of a request", VLLM_MAX_STOP_STRINGS=1)
    max_stop_length: float = _limit(256, "the characters of a stop text")
    max_bad_words: float = _limit(1024, "the bad words of a request", VLLM_MAX_NUM_BAD_WORDS=1)
    max_bad_word_tokens: float = _limit(
        16384, "the tokens of all bad words", VLLM_MAX_BAD_WORDS_TOTAL_TOKENS=1
    )
    max_biased_tokens: float = _limit(4096, "the entries of logit_bias")
    max_num_queued_reqs: float = _limit(2048, "the requests that wait or run")
    max_buffer_bytes: float = _limit(
        max(memory_limit() // 4, 256 * _MIB), "the memory of all requests' fields, prompts and replies"
    )
    max_live_sessions: float = _limit(64, "the live sessions that are open")
    max_live_lag: float = _limit(
        2, "seconds that live sessions may wait for the model before newcomers are refused"
    )
    max_loaded_models: float = _limit(math.inf, "the models that are in memory at once")
    max_jobs: float = _limit(1_000_000, "the stored jobs")
    max_job_bytes: float = _limit(100 * _GIB, "the audio and results of all stored jobs")
    job_retention_seconds: float = _limit(math.inf, "seconds for which a finished job is kept")
    live_idle_timeout: float = _limit(300, "seconds for which a live session may send nothing")
    stall_timeout: float = _limit(60, "seconds for which a client or an audio decoder may make no progress")
    fetch_timeout: float = _limit(60, "seconds for fetching a clip", VLLM_AUDIO_FETCH_TIMEOUT=1)
    step_timeout: float = _limit(
        0,
        "seconds after which the engine counts as hung; 0 goes by the speed of its first inference",
        VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1,
        VLLM_ENGINE_ITERATION_TIMEOUT_S=1,
    )
    shutdown_timeout: float = _limit(600, "seconds that running requests get to finish after SIGTERM")

    def check(self, name: str, amount: float, what: str, param: str | None = None) -> None:
        """Refuse the request if `amount` is above the limit called `name`."""
        if amount > getattr(self, name):
            raise self.refusal(name, what, param)

    def refusal(self, name: str, what: str, param: str | None = None) -> InvalidRequestError:
        """The error for an exceeded limit. `what` is the complaint, with {} for the limit's value."""
        return InvalidRequestError(self.describe(name, what), param)

    def describe(self, name: str, what: str) -> str:
        """Fill in the complaint, and name the flag and any variables that set the limit."""
        names = [flag_of(name), *(variable for variable in variables_of(name) if os.environ.get(variable))]
        return f"{what.format(format(getattr(self, name), '.12g'))} ({', '.join(names)})"


LIMITS = {each.name: each for each in fields(RequestLimits)}


def flag_of(name: str) -> str:
    """The command line's spelling of a field."""
    return "--" + name.replace("_", "-")


def variables_of(name: str) -> dict[str, float]:
    """vLLM's environment variables for a limit, each with the size of its unit."""
    return dict(LIMITS[name].metadata["variables"])


class Budget:
    """The memory that all requests together may hold, which is `max_buffer_bytes`."""

    def __init__(self, limits: RequestLimits) -> None:
        self.limits = limits
        self.held = 0
        self.lock = threading.Lock()


class Share:
    """One request's part of the budget, which it gives back at its end."""

    def __init__(self, budget: Budget | None = None) -> None:
        self._budget = budget or Budget(RequestLimits(max_buffer_bytes=math.inf))
        self._held = 0

    def take(self, size: int, *, begun: bool = False) -> None:
        """Reserve `size` bytes. `begun` says that the reply is already on its way.

        A request that could never fit is invalid. One that fits only when others end may be sent again.
        """
        limits = self._budget.limits
        what = "this request needs more memory than the limit of {} bytes; split it up"
        limits.check("max_buffer_bytes", self._held + size, what)
        favoured = begun or self._held + size <= _SMALL_REQUEST_FRACTION * limits.max_buffer_bytes
        with self._budget.lock:
            if self._budget.held + size > limits.max_buffer_bytes * (_RESERVE_FACTOR if favoured else 1):
                raise UnavailableError(
                    limits.describe("max_buffer_bytes", "other requests hold the {} bytes that all may share")
                )
            self._budget.held += size
            self._held += size

    def give_back(self, size: int) -> None:
        with self._budget.lock:
            self._budget.held -= size
            self._held -= size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._budget.lock:
            self._budget.held -= self._held
            # A thread that outlives its cancelled request may still take some.
            self._budget, self._held = Budget(self._budget.limits), 0
