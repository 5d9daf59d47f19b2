"""Telling the request that crashes the engine from those that were merely there."""

import hashlib
import time
from collections import Counter
from collections.abc import Collection, Container
from dataclasses import replace

from stapes.engine.messages import Errand, Request
from stapes.engine.wire import frame

# One death may be a neighbour's doing, and a second an operator's.
MOST_DEATHS = 3
# Clients send a failed request again. But the cause may have been a passing lack of memory.
_REMEMBERED_SECONDS = 600


class Blame:
    """A request that was running at a death is a suspect, and runs apart from others from then on."""

    def __init__(self) -> None:
        self._deaths: Counter[int] = Counter()
        self._refused_until: dict[bytes, float] = {}

    def culprit(self, running: Collection[int], wanted: Container[int]) -> int | None:
        """Record a death. Some of the `running` may have been cancelled, and be `wanted` no more."""
        self._deaths.update(id for id in running if id in wanted)
        return next((id for id in running if len(running) == 1 and self._deaths[id] >= MOST_DEATHS), None)

    def suspects(self, request_id: int) -> bool:
        return request_id in self._deaths

    def forget(self, request_id: int) -> None:
        del self._deaths[request_id]

    def refuse(self, request: Request | Errand) -> None:
        self._refused_until[_digest(request)] = time.monotonic() + _REMEMBERED_SECONDS

    def is_refused(self, request: Request | Errand) -> bool:
        now = time.monotonic()
        self._refused_until = {key: end for key, end in self._refused_until.items() if end > now}
        return bool(self._refused_until) and _digest(request) in self._refused_until


def _digest(request: Request | Errand) -> bytes:
    """Of what stays the same when a client tries again."""
    if isinstance(request, Request):
        request = replace(request, group=0, sampling=replace(request.sampling, seed=0))
    return hashlib.sha256(frame([replace(request, id=0)])).digest()
