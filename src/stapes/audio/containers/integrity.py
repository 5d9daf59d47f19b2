"""Whether a file holds all that its container promises.

FFmpeg treats most truncation, and some damage, as an ordinary end of file, so we look for ourselves.
"""

from collections.abc import Callable

from av.audio.stream import AudioStream

from stapes.audio.containers.ogg import ogg_is_complete
from stapes.audio.containers.source import Content

# Formats that state their length. For others FFmpeg may guess it from the bit rate, which proves nothing.
_EXACT_LENGTH_FORMATS = {"ape", "flac", "mov", "tta", "wv"}
# Codec delay and padding make honest headers differ from the decoded length by a few frames.
_TOLERANCE_SECONDS = 0.25

# A program that writes WAV to a pipe cannot know the size, and states one within this of 2 or 4 GiB.
_PLACEHOLDER_MARGIN_BYTES = 1 << 17
_MIN_DECLARED_BYTES = 128  # A smaller size is a placeholder too.
# How far a WAV file may run past its stated size before the rest counts as audio that FFmpeg did not read.
_MAX_SURPLUS_BYTES = 4096
_MAX_SHORTFALL_BYTES = 64  # Some programs count the header twice.

_MATROSKA_SEGMENT, _MATROSKA_CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MPEG1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


def is_complete(content: Content, track: AudioStream, seconds_read: float) -> bool:
    """Whether the file holds all that its header states. A format that states nothing counts as complete."""
    kind = track.container.format.name.split(",")[0]
    if kind in _EXACT_LENGTH_FORMATS and track.duration and track.time_base:
        return float(track.duration * track.time_base) <= seconds_read + _TOLERANCE_SECONDS
    if kind == "mp3":
        return _mp3_is_complete(content, seconds_read * track.rate, track.rate)
    return kind not in _CHECKS or _CHECKS[kind](content)


def is_complete_mp3_frame(frame: bytes, rate: int) -> bool:
    """Whether a packet is as long as its header says, and is not a run of zeros.

    The codec accepts a frame that is cut short, and steps over the zeros that a failed download leaves.
    """
    if len(frame) < 4 or frame[0] != 0xFF:
        return not frame.startswith(bytes(16))
    kilobits, samples = (_MPEG1_KILOBITS, 1152) if frame[1] & 8 else (_MPEG2_KILOBITS, 576)
    return len(frame) >= kilobits[frame[2] >> 4] * 125 * samples // rate


def _wav_or_aiff_is_complete(content: Content) -> bool:
    head = content.read_at(0, 28)
    if head.startswith((b"RF64", b"BW64")):
        return int.from_bytes(head[20:28], "little") <= content.size
    declared = int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")
    is_placeholder = (
        declared < _MIN_DECLARED_BYTES
        or abs(declared - 2**31) < _PLACEHOLDER_MARGIN_BYTES
        or 2**32 - declared < _PLACEHOLDER_MARGIN_BYTES
    )
    if is_placeholder:
        return True
    # A recorder that lost power leaves audio past the size it last wrote, and FFmpeg stops at that size.
    if content.size > declared + _MAX_SURPLUS_BYTES and b"ID3" not in content.read_at(declared + 8, 4):
        return False
    return declared <= content.size + _MAX_SHORTFALL_BYTES


def _caf_is_complete(content: Content) -> bool:
    position = 8
    while len(head := content.read_at(position, 12)) == 12:
        position += 12 + max(int.from_bytes(head[4:], "big", signed=True), 0)
        if head.startswith(b"data"):
            break
    return position <= content.size


def _asf_is_complete(content: Content) -> bool:
    _, _, properties = content.read_at(0, 65536).partition(_ASF_FILE_PROPERTIES)
    return int.from_bytes(properties[24:32], "little") <= content.size


def _mp3_is_complete(content: Content, samples_read: float, rate: int) -> bool:
    """Compare with the optional Xing header, the only place where MP3 states a length and a size."""
    start = 0
    while (tag := content.read_at(start, 10)).startswith(b"ID3"):
        start += 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
    _, _, fields = content.read_at(start, 56).replace(b"Info", b"Xing").partition(b"Xing")
    if len(fields) < 12 or fields[3] & 3 != 3:
        return True
    samples = int.from_bytes(fields[4:8], "big") * (1152 if rate >= 32000 else 576)
    has_all_bytes = int.from_bytes(fields[8:12], "big") <= content.size
    return has_all_bytes and samples <= samples_read + _TOLERANCE_SECONDS * rate


def _matroska_is_complete(content: Content) -> bool:
    """Check that each element starts where the one before it ends, up to the end of the segment."""
    position, end = 0, content.size
    while position < end:
        head = content.read_at(position, 12).ljust(12, b"\0")
        name_width = 9 - head[0].bit_length()
        size_width = 9 - head[name_width].bit_length()
        if name_width > 4 or size_width > 8:
            return False
        name = head[:name_width]
        unknown = (1 << 7 * size_width) - 1  # What browsers and other live recorders write.
        size = int.from_bytes(head[name_width : name_width + size_width], "big") & unknown
        position += name_width + size_width
        if name == _MATROSKA_SEGMENT and size != unknown:
            end = position + size
        if name not in (_MATROSKA_SEGMENT, _MATROSKA_CLUSTER):
            position += size
    return position <= content.size


_CHECKS: dict[str, Callable[[Content], bool]] = {
    "aiff": _wav_or_aiff_is_complete,
    "asf": _asf_is_complete,
    "caf": _caf_is_complete,
    "matroska": _matroska_is_complete,
    "ogg": ogg_is_complete,
    "wav": _wav_or_aiff_is_complete,
}
