"""A multipart form, with its file spooled to disk and its size checked as it arrives."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import BinaryIO, cast

from fastapi import Request
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError, no_room
from stapes.server.query import field_text, query_fields
from stapes.server.request_context import share_of
from stapes.utils.resources import check_disk
from stapes.utils.threads import close_quickly

# Only one is served. A few more are read, so that the refusal can name their fields.
_MOST_FILES = 8
_MOST_FIELDS = 2048
_FRAMING_BYTES = 256 * _MOST_FIELDS
# A text field is held as bytes, as text and as its terms.
_TEXT_COPIES = 4


class _Spool(SpooledTemporaryFile[bytes]):
    def close(self) -> None:
        close_quickly(self._file)


class _Parser(MultiPartParser):
    spool_max_size = 1 << 16  # The queue may hold thousands of uploads.

    def __init__(self, request: Request, limits: RequestLimits, chunks: AsyncGenerator[bytes]) -> None:
        super().__init__(
            request.headers, chunks, max_files=_MOST_FILES, max_fields=_MOST_FIELDS, max_part_size=1 << 62
        )
        self._limits = limits
        self._share = share_of(request)
        self._file_bytes = self._text_bytes = 0
        self.spools: list[_Spool] = []

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._share.take(end - start)
        super().on_header_value(data, start, end)

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        if upload := self._current_part.file:
            self.spools.append(spool := _Spool(self.spool_max_size))
            upload.file = cast(BinaryIO, spool)

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._current_part.file is None:
            self._text_bytes += end - start
            what = "the form's fields are longer than the limit of {} bytes"
            self._limits.check("max_text_length", self._text_bytes, what, self._current_part.field_name[:40])
            self._share.take(_TEXT_COPIES * (end - start))
        else:
            self._file_bytes += end - start
            _check_file(self._file_bytes, self._limits)
            check_disk(self._current_part.file.file, self._file_bytes)
        super().on_part_data(data, start, end)

    def on_part_end(self) -> None:
        part = self._current_part
        if part.file is None:  # Starlette would take whatever is not UTF-8 for Latin-1.
            self.items.append((part.field_name, field_text(part.field_name, part.data)))
        else:
            super().on_part_end()


@asynccontextmanager
async def read_upload(request: Request, limits: RequestLimits) -> AsyncIterator[FormData]:
    """Fields in the query string count as the form's."""
    query = query_fields(request)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequestError("send exactly one audio file, as the multipart upload `file`", param="file")
    async with aclosing(_chunks(request, limits)) as chunks:
        parser = _Parser(request, limits, chunks)
        try:
            yield FormData([*query, *(await _parse(parser)).multi_items()])
        finally:
            for spool in parser.spools:
                spool.close()


async def _parse(parser: _Parser) -> FormData:
    try:
        return await parser.parse()
    except InvalidRequestError:
        raise
    except (MultiPartException, ValueError) as error:
        raise InvalidRequestError(f"the form cannot be read: {error}") from None
    except OSError as error:
        raise no_room("the upload", error) from error


async def _chunks(request: Request, limits: RequestLimits) -> AsyncGenerator[bytes]:
    besides_file = limits.max_text_length + _FRAMING_BYTES
    _check_file(int(request.headers.get("content-length", 0)) - besides_file, limits)
    received = 0
    async for chunk in request.stream():
        received += len(chunk)
        _check_file(received - besides_file, limits)
        yield chunk


def _check_file(size: float, limits: RequestLimits) -> None:
    # Under the name that vLLM's clients know.
    limits.check(
        "max_upload_bytes", size, "the file is larger than the limit of {} bytes", "audio_filesize_mb"
    )
