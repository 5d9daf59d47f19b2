"""Telling a request that crashes the engine from those that merely ran beside it."""

import time
from dataclasses import astuple, dataclass, fields, replace

from stapes.engine.messages import GenerateRequest, Request, SpeakerRequest

# A request is refused at its third death. The first may be a neighbour's doing, and the second an operator's.
MAX_DEATHS = 3
# A record is kept for this long, since clients send a failed request again. It is not kept for ever, since
# the cause may have been a passing lack of memory.
_RECORD_SECONDS = 600
# The fields that differ when a client sends the same work again.
_NOT_IN_FINGERPRINT = ("id", "group", "priority", "seed_key", "retry_key", "sent_at")


@dataclass(frozen=True)
class CrashRecord:
    """The history of a request that was running when an engine died. It runs isolated from then on."""

    fingerprint: int
    deaths: int  # in a row, without a further token in between
    tokens_received: int
    refused: bool
    expires_at: float


class CrashTracker:
    """Counts the engine deaths during each request.

    Requests are known by their content, so the count goes on when a client sends a failed one again.
    """

    def __init__(self) -> None:
        self._records: dict[int, CrashRecord] = {}

    def lookup(self, request: Request) -> CrashRecord | None:
        now = time.monotonic()
        self._records = {key: record for key, record in self._records.items() if record.expires_at > now}
        # A fingerprint hashes the audio, so none is taken unless an engine has died lately.
        return self._records.get(_fingerprint(request)) if self._records else None

    def record_death(
        self, request: Request, previous: CrashRecord | None, tokens_received: int, *, alone: bool
    ) -> CrashRecord:
        """Count a death against a request that was running, `alone` or in a batch."""
        fingerprint = previous.fingerprint if previous else _fingerprint(request)
        deaths = 1
        # A request that has got further since the last death did not cause that one.
        if previous and tokens_received <= previous.tokens_received:
            deaths, tokens_received = previous.deaths + 1, previous.tokens_received
        record = self._records[fingerprint] = CrashRecord(
            fingerprint,
            deaths,
            tokens_received,
            refused=alone and deaths >= MAX_DEATHS,
            expires_at=time.monotonic() + _RECORD_SECONDS,
        )
        return record

    def forget(self, record: CrashRecord) -> None:
        """Drop the record of a request that has finished, unless the same content has been refused since."""
        current = self._records.get(record.fingerprint)
        if current and not current.refused:
            del self._records[record.fingerprint]


def _fingerprint(request: Request) -> int:
    if isinstance(request, SpeakerRequest):
        return hash(tuple(request.clips))
    content = {f.name: getattr(request, f.name) for f in fields(request) if f.name not in _NOT_IN_FINGERPRINT}
    if isinstance(request, GenerateRequest):
        content["prompt"] = tuple(request.prompt)
        content["sampling"] = astuple(replace(request.sampling, seed=0))
    return hash(tuple(content.values()))
