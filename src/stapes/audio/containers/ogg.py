"""Ogg pages: splitting chained files and verifying checksums, neither of which FFmpeg does for us."""

import zlib
from collections.abc import Iterator

from stapes.audio.containers.source import Content

_FIRST_PAGE, _LAST_PAGE = 2, 4  # flags in a page's header
_HEADER_BYTES, _MAX_SEGMENTS = 27, 255
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def split_chain(content: Content) -> Iterator[Content]:
    """Yield the files that were joined to make this one. FFmpeg stops at a join where the format changes."""
    start, in_body = 0, False
    for position, _, flags in _pages(content):
        if flags & _FIRST_PAGE and in_body:
            yield content.part(start, position)
            start = position
        in_body = not flags & _FIRST_PAGE
    yield content.part(start, content.size)


def ogg_is_complete(content: Content) -> bool:
    """Whether every page passes its checksum, and the pages reach the end of the file.

    Live recorders often stop without marking a page as the last, so that mark is not required.
    """
    end = flags = 0
    for start, end, flags in _pages(content):  # noqa: B007 (the last page's flags are used below)
        page = content.read_at(start, end - start)
        # Ogg's checksum is zlib's with the bits in the opposite order, and without the inversions.
        checked = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
        checksum = zlib.crc32(checked, 0xFFFFFFFF) ^ 0xFFFFFFFF
        if checksum.to_bytes(4, "big").translate(_REVERSED_BITS) != page[22:26]:
            return False
    is_tag = content.read_at(end, 3) in (b"ID3", b"TAG")
    return end == content.size or is_tag or bool(flags & _LAST_PAGE)


def _pages(content: Content) -> Iterator[tuple[int, int, int]]:
    """The start, end and flags of each page, up to the first bytes that are not one."""
    start = 0
    while True:
        head = content.read_at(start, _HEADER_BYTES + _MAX_SEGMENTS)
        if len(head) < _HEADER_BYTES or not head.startswith(b"OggS"):
            return
        body = _HEADER_BYTES + head[_HEADER_BYTES - 1]  # The header ends with the number of segments.
        end = start + body + sum(head[_HEADER_BYTES:body])
        yield start, end, head[5]
        start = end
