"""A model's files, from a folder or from the Hugging Face hub.

Files are fetched one by one, by name, because a mirror may not list a repository. A cached file is used
without asking the hub, so a model that has run once starts offline.
"""

import copy
import json
import logging
from pathlib import Path
from typing import Any, Self

from stapes.errors import StartupError

log = logging.getLogger(__name__)


def full_name(name: str) -> str:
    """The same model, from any working folder."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else name


class ModelFiles:
    def __init__(self, name: str, revision: str | None = None, cache: str | None = None) -> None:
        self.name = name
        self._revision = revision
        self._cache = cache
        self._prefix = ""
        folder = Path(name).expanduser()
        self._folder = folder if folder.is_dir() else None
        if self._folder is None and (folder.exists() or name.startswith(("/", ".", "~"))):
            raise StartupError(f"{name} is not a folder; give a model's folder or its name on the hub")
        if self._folder is not None and revision is not None:
            raise StartupError(f"{name} is a folder, which has no revisions; leave out the revision")

    def subfolder(self, name: str) -> Self:
        inner = copy.copy(self)
        inner._prefix = f"{self._prefix}{name}/"
        return inner

    def find(self, *names: str) -> Path | None:
        """The first of `names` that is at hand, or else the first that can be downloaded."""
        names = tuple(self._prefix + name for name in names)
        if self._folder is not None:
            return next((path for name in names if (path := self._folder / name).is_file()), None)

        from huggingface_hub import try_to_load_from_cache

        try:
            cached = {
                name: try_to_load_from_cache(self.name, name, revision=self._revision, cache_dir=self._cache)
                for name in names
            }
        except ValueError:
            raise StartupError(f"{self.name!r} is neither a folder nor a valid name on the hub") from None
        if path_text := next((path for path in cached.values() if isinstance(path, str)), None):
            return Path(path_text)
        # Anything but None is the cache's record that the hub has no such file.
        unknown = (name for name, path in cached.items() if path is None)
        return next(filter(None, map(self._download, unknown)), None)

    def require(self, *names: str) -> Path:
        if path := self.find(*names):
            return path
        wanted = " or ".join(self._prefix + name for name in names)
        if self._folder is not None:
            raise StartupError(f"{self.name} has no {wanted}")
        raise StartupError(
            f"{self.name} is not a folder, and the hub offers no {wanted} by that name. "
            "For a private model, set HF_TOKEN"
        )

    def read_json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        try:
            path = self.find(name) if optional else self.require(name)
        except StartupError as error:
            if not optional:
                raise
            log.warning("Going on without an optional file: %s", error)
            return {}
        if path is None:
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"{name} of {self.name} cannot be read: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{name} of {self.name} does not hold a JSON object")
        return content

    def read_yaml(self, name: str) -> dict[str, Any]:
        import yaml

        try:
            content = yaml.safe_load(self.require(name).read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise StartupError(f"{name} of {self.name} cannot be read: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{name} of {self.name} does not hold a mapping")
        return content

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        log.info("Fetching %s of %s", name, self.name)
        try:
            return Path(hf_hub_download(self.name, name, revision=self._revision, cache_dir=self._cache))
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            cause = error.__cause__ or error
            if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403, 404):
                return None
            reason = str(cause).strip().partition("\n")[0]
            raise StartupError(f"{name} of {self.name} could not be downloaded: {reason}") from None
