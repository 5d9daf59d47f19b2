"""Reading a multipart form. Its files are spooled to disk, and its size is checked as it arrives."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager, closing, suppress
from tempfile import SpooledTemporaryFile
from typing import BinaryIO, TypeVar, cast

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from stapes.config.limits import RequestLimits, Share
from stapes.config.validation import MAX_PARAM_CHARS
from stapes.errors import InvalidRequestError, no_room
from stapes.server.protocol.form import FormItem, missing_file
from stapes.server.query import decode_field, query_fields
from stapes.server.request_context import share_of
from stapes.utils.resources import check_disk
from stapes.utils.threads import close_quickly

T = TypeVar("T")

# Only one file is served. A few more are read, so that the refusal can name their fields.
_MAX_FILES = 8
_MAX_FILENAME_CHARS = 255
# Clients send each hotword as a field of its own. Each field costs memory, even an empty one.
_MAX_FIELDS = 2048
# Room for the boundary and the headers of every field.
_FRAMING_BYTES = 256 * _MAX_FIELDS
# A larger file goes to disk, since the queue may hold thousands of uploads.
_MAX_BYTES_IN_MEMORY = 1 << 16
# A text field is held as bytes, as text and as its terms.
_TEXT_COPIES = 4


@asynccontextmanager
async def read_form(request: Request, limits: RequestLimits) -> AsyncIterator[list[FormItem]]:
    """Gives the fields of the query string and then those of the form, and closes the files at the end."""
    query = query_fields(request)
    content_type = request.headers.get("content-type", "")
    if not content_type.lower().startswith("multipart/form-data"):
        raise missing_file()
    with closing(_FormReader(limits, share_of(request))) as reader:
        try:
            await reader.read(request)
        except InvalidRequestError:
            raise
        except FormParserError:  # Its message would quote the upload.
            raise _unreadable("it is not valid multipart data") from None
        except ValueError as error:
            raise _unreadable(str(error)) from None
        except OSError as error:
            raise no_room("the upload", error) from error
        yield [*query, *reader.items]


def text_length(items: Iterable[FormItem]) -> int:
    """The characters in a form's text fields, on which the cost of checking them depends."""
    return sum(len(value) for _, value in items if isinstance(value, str))


class _NamedFile(SpooledTemporaryFile[bytes]):
    filename: str


def filename_of(file: BinaryIO) -> str:
    """The name under which a file of `read_form` was sent."""
    return cast(_NamedFile, file).filename


class _Upload:
    """An uploaded file. The parser's callbacks cannot wait for the disk, so they only queue its data."""

    def __init__(self, filename: str) -> None:
        self.file = cast(BinaryIO, _NamedFile(_MAX_BYTES_IN_MEMORY))
        cast(_NamedFile, self.file).filename = filename
        self.queued: list[bytes] = []
        self._size = 0

    @property
    def _is_on_disk(self) -> bool:
        return self._size > _MAX_BYTES_IN_MEMORY

    async def write_queued(self) -> None:
        for data in self.queued:
            self._size += len(data)
            await self._run(self.file.write, data)
        self.queued.clear()

    async def rewind(self) -> None:
        await self._run(self.file.seek, 0)

    async def _run(self, operation: Callable[[T], int], argument: T) -> None:
        if self._is_on_disk:
            await run_in_threadpool(operation, argument)
        else:
            operation(argument)

    def close(self) -> None:
        if self._is_on_disk:
            close_quickly(self.file)
        else:  # `close_quickly` asks for a descriptor, which would move the file to disk.
            with suppress(OSError):
                self.file.close()


class _FormReader:
    """Collects the parts that python-multipart reports, and enforces the limits on them."""

    def __init__(self, limits: RequestLimits, share: Share) -> None:
        self.items: list[FormItem] = []
        self._limits = limits
        self._share = share
        self._uploads: list[_Upload] = []
        self._num_fields = self._file_bytes = self._text_bytes = 0
        # Of the part that is being read.
        self._header_name = self._header_value = self._disposition = b""
        self._name = ""
        self._content: _Upload | bytearray = bytearray()

    async def read(self, request: Request) -> None:
        parser = self._make_parser(request.headers["content-type"])
        max_other_bytes = self._limits.max_text_length + _FRAMING_BYTES
        self._check_file_size(int(request.headers.get("content-length", 0)) - max_other_bytes)
        received = 0
        async with aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                received += len(chunk)
                self._check_file_size(received - max_other_bytes)
                parser.write(chunk)
                for upload in self._uploads:
                    await upload.write_queued()
        parser.finalize()
        for upload in self._uploads:
            await upload.rewind()

    def close(self) -> None:
        for upload in self._uploads:
            upload.close()

    def _make_parser(self, content_type: str) -> MultipartParser:
        _, parameters = parse_options_header(content_type)
        if b"boundary" not in parameters:
            raise _unreadable("its Content-Type names no boundary")
        return MultipartParser(
            parameters[b"boundary"],
            {
                "on_header_field": self._on_header_name,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": self._on_part_data,
                "on_part_end": self._on_part_end,
            },
        )

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._share.take(end - start)
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_headers_finished(self) -> None:
        _, parameters = parse_options_header(self._disposition)
        self._disposition = b""
        if b"name" not in parameters:
            raise _unreadable("a part has no name in its Content-Disposition")
        self._name = _decode_name(parameters[b"name"])
        if b"filename" in parameters:
            if len(self._uploads) == _MAX_FILES:
                raise _unreadable(f"it has more than {_MAX_FILES} files")
            filename = parameters[b"filename"].replace(b"%22", b'"')  # Browsers write a quotation mark so.
            self._content = _Upload(filename.decode(errors="replace")[:_MAX_FILENAME_CHARS])
            self._uploads.append(self._content)
        else:
            if self._num_fields == _MAX_FIELDS:
                raise _unreadable(f"it has more than {_MAX_FIELDS} fields")
            self._num_fields += 1
            self._content = bytearray()

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if isinstance(self._content, _Upload):
            self._file_bytes += end - start
            self._check_file_size(self._file_bytes)
            check_disk(self._content.file, self._file_bytes)
            self._content.queued.append(data[start:end])
        else:
            self._text_bytes += end - start
            message = "the form's fields are longer than the limit of {} bytes"
            self._limits.check("max_text_length", self._text_bytes, message, self._name[:MAX_PARAM_CHARS])
            self._share.take(_TEXT_COPIES * (end - start))
            self._content += data[start:end]

    def _on_part_end(self) -> None:
        if isinstance(self._content, _Upload):
            self.items.append((self._name, self._content.file))
        else:
            self.items.append((self._name, decode_field(self._name, self._content)))

    def _check_file_size(self, size: float) -> None:
        message = "the file is larger than the limit of {} bytes"
        # The `param` is the one that vLLM's clients know.
        self._limits.check("max_upload_bytes", size, message, "audio_filesize_mb")


def _decode_name(name: bytes) -> str:
    """Decodes any bytes, so that even a broken name can be quoted in a refusal."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("latin-1")


def _unreadable(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"the form cannot be read: {reason}")
