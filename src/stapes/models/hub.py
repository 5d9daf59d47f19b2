"""One commit of a model on the Hugging Face hub.

Files are fetched one by one, by name, because a mirror may not list a repository. A cached file is used
without asking the hub, so a model that has run once starts offline.
"""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

from stapes.errors import StartupError, suggestion
from stapes.models.names import SHORT_NAMES

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 10.0
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


class _AccessError(StartupError):
    """The hub will not say whether it has a file."""


class HubModel:
    """Finds and downloads one model's files.

    The first file that is found fixes the commit, because a branch may move between two downloads.
    """

    def __init__(
        self, name: str, revision: str | None, cache: str | None, commit: str | None, snapshot: str | None
    ) -> None:
        self.name = name
        self.commit = commit
        self.snapshot = snapshot
        self._revision = revision
        self._cache = cache

    def find(self, names: Sequence[str]) -> Path | None:
        """The first of `names` that is in the cache, or else the first that can be downloaded."""
        # This spares the engine's process the hub's client, which takes a tenth of a second to import.
        if self.snapshot and (first := Path(self.snapshot, names[0])).is_file():
            return first
        from huggingface_hub import try_to_load_from_cache

        revision = self.commit or self._revision
        try:
            cached = {
                name: try_to_load_from_cache(self.name, name, revision=revision, cache_dir=self._cache)
                for name in names
            }
        except ValueError:
            raise StartupError(f"{self.name!r} is neither a folder nor a valid name on the hub") from None
        for name, path in cached.items():
            if isinstance(path, str):
                return self._pin(name, path)

        refusal = None
        for name, path in cached.items():
            if path is not None:  # The cache's record that the hub has no such file.
                continue
            try:
                if downloaded := self._download(name):
                    return self._pin(name, downloaded)
            except _AccessError as error:  # Some mirrors also answer so for a file that they lack.
                refusal = refusal or error
        if refusal:
            raise StartupError(str(refusal))
        return None

    def missing(self, wanted: str) -> StartupError:
        """The error for a file that `find` did not find."""
        if self.commit:
            return StartupError(f"{self.name} has no {wanted} on the hub, at commit {self.commit[:12]}")
        revision = f" and the revision {self._revision!r}" if self._revision else ""
        return StartupError(
            f"{self.name} is not a folder, and the hub has no {wanted} under that name (404). "
            f"Check the name{revision}{self._suggestion()}"
        )

    def _pin(self, name: str, path: str) -> Path:
        # The cache keeps a file at snapshots/COMMIT/NAME.
        folder = Path(path).parents[name.count("/")]
        self.commit, self.snapshot = self.commit or folder.name, str(folder)
        return Path(path)

    def _download(self, name: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        # Until one file has been found, the name may be a slip, and its error should stand alone.
        log.log(logging.INFO if self.commit else logging.DEBUG, "Fetching %s of %s", name, self.name)
        revision = self.commit or self._revision
        try:
            with self._logging_progress(name):
                return str(hf_hub_download(self.name, name, revision=revision, cache_dir=self._cache))
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            cause = error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if isinstance(error, errors.RevisionNotFoundError):
                raise StartupError(
                    f"{self.name} has no revision {revision!r} on the hub; "
                    "name a branch, tag or commit that it has with --revision"
                ) from None
            if status == HTTPStatus.NOT_FOUND:
                return None
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                gated = isinstance(error, errors.GatedRepoError)
                raise _AccessError(self._describe_refusal(name, status, gated=gated)) from None
            reason = str(cause).strip().partition("\n")[0]
            raise StartupError(f"{name} of {self.name} could not be downloaded: {reason}") from None

    @contextmanager
    def _logging_progress(self, name: str) -> Iterator[None]:
        """The hub's client shows a bar only on a terminal. A container's log gets a line now and then."""
        from huggingface_hub import constants

        cache = Path(self._cache or constants.HF_HUB_CACHE).expanduser()
        blobs = cache / f"models--{self.name.replace('/', '--')}" / "blobs"
        started, has_ended = time.time(), threading.Event()

        def report() -> None:
            while not has_ended.wait(_PROGRESS_SECONDS) and not os.isatty(2):
                with suppress(OSError):  # The file has just been finished.
                    states = [path.stat() for path in blobs.glob("*.incomplete")]
                    size = sum(state.st_size for state in states if state.st_mtime >= started)
                    log.info("Fetching %s of %s: %d MB so far", name, self.name, size // 10**6)

        threading.Thread(target=report, name="stapes-download", daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()

    def _describe_refusal(self, name: str, status: int, *, gated: bool) -> str:
        if status == HTTPStatus.FORBIDDEN and not (gated or self.commit):  # as a mirror refuses any name
            return (
                f"{self.name} is not a folder, and the hub denies access to it (403). "
                f"Check the name{self._suggestion()}"
            )
        if status == HTTPStatus.FORBIDDEN:
            return (
                f"the hub denies access to {name} of {self.name} (403). If the model is gated, accept its "
                "terms on its page there, with the account that your token belongs to"
            )
        if gated:
            return f"{self.name} is gated (401). Accept its terms on its page on the hub, then {_LOG_IN}"
        # To a caller without a token, the hub does not reveal whether a name exists.
        return (
            f"{self.name} is not a folder, and the hub wants a valid token for it (401). If it is private, "
            f"{_LOG_IN}. Otherwise check the name{self._suggestion()}"
        )

    def _suggestion(self) -> str:
        """Compare without the owner and the family, which would make all of Whisper's names look close."""
        if self.name in SHORT_NAMES.values():
            return ""
        return suggestion(self.name.rpartition("/")[2].lower().removeprefix("whisper-"), SHORT_NAMES)
