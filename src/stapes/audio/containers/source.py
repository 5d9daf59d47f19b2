"""Paths, bytes and streams, as the seekable and nameless input that FFmpeg is given."""

import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, BinaryIO

from stapes.errors import InvalidRequestError

Source = str | os.PathLike[str] | bytes | BinaryIO

# Playlists and reference movies name other files and addresses. With no protocol allowed, FFmpeg can open
# none of them, whatever the format.
CONTAINER_OPTIONS = {"protocol_whitelist": "none"}


class Content:
    """The bytes of one file, as a seekable reader. It has no name, so FFmpeg must go by the content."""

    def __init__(self, read_at: Callable[[int, int], bytes], size: int) -> None:
        self._read_at = read_at
        self._position = 0
        self.size = size

    def read_at(self, offset: int, count: int) -> bytes:
        try:
            return self._read_at(offset, min(count, self.size - offset)) if offset < self.size else b""
        except OSError as error:
            raise _unreadable(error) from error

    def part(self, start: int, stop: int) -> "Content":
        return Content(lambda offset, count: self._read_at(start + offset, count), stop - start)

    def read(self, count: int) -> bytes:
        data = self.read_at(self._position, count)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        if position < 0:
            return -1  # Damaged files ask for this, and PyAV would print an exception raised here.
        self._position = position
        return position

    def tell(self) -> int:
        return self._position


@contextmanager
def open_content(source: Source) -> Iterator[Content]:
    """Open a path, bytes or a binary file.

    A seekable file is read from its start. A file that the caller opened stays open.
    """
    with ExitStack() as stack:
        with _reading():
            file = _seekable_file(source, stack)
            size = file.seek(0, os.SEEK_END)

        def read_at(offset: int, count: int) -> bytes:
            file.seek(offset)
            return file.read(count)

        yield Content(read_at, size)


def open_file(path: str) -> BinaryIO:
    """Open a regular file, or raise InvalidRequestError with the reason."""
    with _reading():
        if os.path.exists(path) and not os.path.isfile(path):  # Opening a pipe would wait for its writer.
            raise ValueError("it is not a regular file")
        return open(path, "rb")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except OSError as error:
        raise _unreadable(error) from error
    except ValueError as error:  # A null in the path, or a closed file.
        raise InvalidRequestError(f"the file cannot be read: {error}", param="file") from error


def _seekable_file(source: Source, stack: ExitStack) -> IO[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str | os.PathLike):
        source = stack.enter_context(open(source, "rb"))  # noqa: SIM115
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        message = f"audio must be a path, bytes or a binary file, not {type(source).__name__}"
        raise InvalidRequestError(message, param="file")
    if hasattr(source, "seekable") and source.seekable():
        return source
    # Some containers keep their index at the end, so a pipe cannot be decoded as it arrives.
    spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(source, spool)
    return spool


def _unreadable(error: OSError) -> InvalidRequestError:
    return InvalidRequestError(f"the file cannot be read: {(error.strerror or str(error)).lower()}", "file")
