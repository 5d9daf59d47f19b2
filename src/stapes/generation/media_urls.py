"""Clips that a prompt names by address. Only what the operator has allowed is ever opened."""

import asyncio
import os
import stat
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import unquote

from stapes.config.engine import EngineSettings
from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError, no_room, shown
from stapes.utils.resources import check_disk
from stapes.utils.threads import close_quickly

if TYPE_CHECKING:
    from aiohttp import ClientResponse
    from yarl import URL

_MAX_REDIRECTS = 5  # It ends a loop of redirects, and leaves room for a few real ones.
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_MAX_URL_CHARS = 8192  # It bounds the work of parsing, and leaves room for a signed address.


@dataclass(frozen=True)
class MediaUrl:
    """The http, https or file address of a clip that has not been opened yet."""

    url: str


class MediaLoader:
    """Opens addresses within --allowed-media-domains and --allowed-local-media-path."""

    def __init__(self, settings: EngineSettings, limits: RequestLimits) -> None:
        self._domains = settings.allowed_media_domains
        self._folder = settings.allowed_local_media_path
        self._limits = limits

    @asynccontextmanager
    async def open(self, address: MediaUrl) -> AsyncIterator[BinaryIO]:
        """Give the clip as an open file. A remote one is first downloaded to a temporary file."""
        scheme = address.url[:8].partition(":")[0].lower()
        if scheme not in ("http", "https", "file") or len(address.url) > _MAX_URL_CHARS:
            raise InvalidRequestError(
                f"audio_url takes data:audio/...;base64, or an http, https or file address of up to "
                f"{_MAX_URL_CHARS} characters"
            )
        if scheme == "file":
            with await asyncio.to_thread(self._open_file, address.url) as local:
                yield local
            return
        file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            await self._fetch(address.url, file)
            yield file
        finally:
            close_quickly(file)

    def _open_file(self, url: str) -> BinaryIO:
        if self._folder is None:
            raise InvalidRequestError("file addresses are read only under --allowed-local-media-path")
        given_path = unquote(url[len("file:") :].removeprefix("//").removeprefix("localhost"))
        try:
            path = Path(os.path.realpath(given_path))
            # The same answer whether or not it exists.
            if not (given_path.startswith("/") and path.is_relative_to(self._folder)):
                raise InvalidRequestError("the file address lies outside --allowed-local-media-path")
            file = open(path, "rb", opener=_open_without_waiting)  # noqa: SIM115
        except InvalidRequestError:
            raise
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or "its name is not valid"
            raise InvalidRequestError(f"the file cannot be read: {reason}") from None
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.close()
            raise InvalidRequestError("the file address does not name a plain file")
        return file

    async def _fetch(self, address: str, file: BinaryIO) -> None:
        import aiohttp
        from yarl import URL

        redirects = 0 if os.environ.get("VLLM_MEDIA_URL_ALLOW_REDIRECTS") == "0" else _MAX_REDIRECTS
        try:
            async with (
                asyncio.timeout(self._limits.fetch_timeout),
                aiohttp.ClientSession(
                    headers={"Accept-Encoding": "identity"},
                    auto_decompress=False,
                    timeout=aiohttp.ClientTimeout(),
                ) as session,
            ):
                url = URL(address)
                for _ in range(1 + redirects):
                    # The address that is checked is the very object that is fetched.
                    async with session.get(self._check_allowed(url), allow_redirects=False) as reply:
                        if reply.status not in _REDIRECT_STATUSES or "Location" not in reply.headers:
                            return await self._save(reply, file)
                        url = url.join(URL(reply.headers["Location"]))
        except InvalidRequestError:
            raise
        except TimeoutError:
            raise self._limits.refusal(
                "fetch_timeout", "fetching the clip took more than {} seconds"
            ) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise InvalidRequestError(f"the clip cannot be fetched: {str(error)[:200]}") from None
        why = "" if redirects else " (VLLM_MEDIA_URL_ALLOW_REDIRECTS)"
        raise InvalidRequestError(f"the clip's address redirects more than {redirects} times{why}")

    def _check_allowed(self, url: "URL") -> "URL":
        if url.scheme not in ("http", "https") or not {url.raw_host, url.host} & set(self._domains):
            raise InvalidRequestError(
                f"audio_url is fetched only over http or https from --allowed-media-domains, which does not "
                f"list {shown(url.host or '')}"
            )
        return url

    async def _save(self, reply: "ClientResponse", file: BinaryIO) -> None:
        if reply.status != 200:
            raise InvalidRequestError(f"the clip cannot be fetched: its address answered {reply.status}")
        self._check_size(reply.content_length or 0)
        async for chunk in reply.content.iter_any():
            self._check_size(file.tell() + len(chunk))
            try:
                await asyncio.to_thread(file.write, chunk)
                check_disk(file, file.tell())
            except OSError as error:
                raise no_room("the fetched clip", error) from error

    def _check_size(self, size: int) -> None:
        for name in ("max_download_bytes", "max_upload_bytes"):
            self._limits.check(name, size, "the clip is larger than the limit of {} bytes")


def _open_without_waiting(name: str, flags: int) -> int:
    """Open a file without following a link, or waiting for the writer of a named pipe."""
    return os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW)
