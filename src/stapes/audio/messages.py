"""The messages between the decoder pool and a worker, each one line of JSON.

Before each `DecodeRequest`, the pool sends one byte with two descriptors: the file to decode, and the file
for its samples.
"""

import msgspec

from stapes.audio.containers.selection import TrackChoice
from stapes.audio.recording import Omission


class DecodeRequest(msgspec.Struct):
    """How to decode a file."""

    separate: bool
    track: TrackChoice
    raw: bool = False  # whether it is 16 kHz mono PCM16 without a header


class Ready(msgspec.Struct, tag=True):
    """The worker has started."""


class Accepted(msgspec.Struct, tag=True):
    """The worker is about to read the file. Only a crash after this message can be the file's fault."""


class Decoded(msgspec.Struct, tag=True):
    """The samples are in the output file. These are the other parts of their `Recording`."""

    speech: list[bytes]  # per channel
    warnings: list[str]
    omissions: list[Omission]
    audio_track: int | None


class Refused(msgspec.Struct, tag=True):
    """The file is at fault: the request is invalid."""

    reason: str
    param: str | None


class Failed(msgspec.Struct, tag=True):
    """The machine is at fault: the service is unavailable."""

    reason: str


Message = Ready | Accepted | Decoded | Refused | Failed
