"""Telling the request that crashes the engine from those that were merely there."""

import time
from dataclasses import astuple, dataclass, fields, replace

from stapes.engine.messages import Errand, GenerateRequest, SpeakerRequest

# One death may be a neighbour's doing, and a second an operator's.
MOST_DEATHS = 3
# Clients give up, or fail, and send a request again. But the cause may have been a passing lack of memory.
_REMEMBERED_SECONDS = 600
_DIFFER_ON_A_RETRY = ("id", "group", "draw_key", "sent", "prompt", "sampling")


@dataclass
class Suspicion:
    """Of a request that was running at a death. It runs apart from others from then on."""

    fingerprint: int
    deaths: int = 0
    reached: int = 0  # tokens
    refused: bool = False
    expires: float = 0


class CrashTracker:
    def __init__(self) -> None:
        self._known: dict[int, Suspicion] = {}

    def recall(self, request: GenerateRequest | Errand) -> Suspicion | None:
        now = time.monotonic()
        self._known = {key: known for key, known in self._known.items() if known.expires > now}
        known = self._known.get(_fingerprint(request)) if self._known else None
        return known and replace(known)

    def note_death(
        self, request: GenerateRequest | Errand, before: Suspicion | None, reached: int, *, alone: bool
    ) -> Suspicion:
        """A request that has got further since the last death was not its cause."""
        found = before or Suspicion(_fingerprint(request))
        found.deaths = 1 if reached > found.reached else found.deaths + 1
        found.reached = max(reached, found.reached)
        found.refused = alone and found.deaths >= MOST_DEATHS
        found.expires = time.monotonic() + _REMEMBERED_SECONDS
        self._known[found.fingerprint] = found
        return found

    def acquit(self, suspicion: Suspicion) -> None:
        known = self._known.get(suspicion.fingerprint)
        if known and not known.refused:
            del self._known[suspicion.fingerprint]


def _fingerprint(request: GenerateRequest | Errand) -> int:
    if isinstance(request, SpeakerRequest):
        return hash(tuple(request.clips))
    rest = tuple(getattr(request, f.name) for f in fields(request) if f.name not in _DIFFER_ON_A_RETRY)
    if isinstance(request, GenerateRequest):
        return hash((*request.prompt, astuple(replace(request.sampling, seed=0)), rest))
    return hash(rest)
