"""What a request may call the served model."""

import re
from collections.abc import Sequence

from stapes.models.names import full_name, hub_name
from stapes.server.errors import UnknownModelError
from stapes.utils.checks import shown

# Clients written for OpenAI and for FunASR send these whatever the server runs. OpenAI dates its snapshots.
_DATE = r"(-\d{4}-\d\d-\d\d)?"
_WITHOUT_TURN_DETECTION = re.compile(rf"(gpt-realtime-whisper|gpt-live-transcribe){_DATE}")
_OTHER_ALIASES = re.compile(rf"whisper-1|fun-asr-nano|gpt-(4o-|4o-mini-)?transcribe(-diarize)?{_DATE}")


class ModelNames:
    def __init__(self, listed: Sequence[str]) -> None:
        self.listed = tuple(listed)
        self.first = self.listed[0]  # which replies and metrics give
        self._full = {full_name(name) for name in listed}

    def check(self, name: object) -> None:
        """A short name such as `tiny` and its name on the hub stand for each other."""
        if name is None or name in self.listed:
            return
        if isinstance(name, str) and (
            hub_name(name) in self._full or _OTHER_ALIASES.fullmatch(name) or leaves_turns_to_client(name)
        ):
            return
        raise UnknownModelError(
            f"the model {shown(name)} is not served here; this server runs {self.first!r}"
        )


def leaves_turns_to_client(name: object) -> bool:
    """Whether OpenAI's model of that name detects no turns, so that its clients commit each one."""
    return isinstance(name, str) and _WITHOUT_TURN_DETECTION.fullmatch(name) is not None
