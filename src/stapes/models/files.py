"""A model's files, from a folder or from the Hugging Face hub."""

import copy
import json
import logging
import os
from pathlib import Path
from typing import Any, Self

from stapes.errors import StartupError
from stapes.models.hub import HubModel
from stapes.models.names import hub_name, local_folder
from stapes.utils.files import path_advice

log = logging.getLogger(__name__)


class ModelFiles:
    """Finds and reads one model's files by name, wherever the model is kept."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        cache: str | None = None,
        *,
        commit: str | None = None,
        snapshot: str | None = None,
        load_format: str = "auto",
    ) -> None:
        """`commit` pins a hub model to what `revision` stood for when another process opened it."""
        self.load_format = load_format
        self._prefix = ""
        folder = local_folder(name)
        self._source: Path | HubModel
        if folder and commit is None:
            if revision is not None:
                raise StartupError(f"{name} is a folder, which has no revisions; leave out the revision")
            self.name, self._source = name, folder
            return
        self.name = hub_name(name)
        if name.startswith(("/", ".", "~")) or Path(self.name).is_file():
            advice = "" if os.path.exists(name) else path_advice(name)
            raise StartupError(
                f"{name} is not a folder; give a model's folder or its name on the hub{advice}"
            )
        self._source = HubModel(self.name, revision, cache, commit, snapshot)

    @property
    def commit(self) -> str | None:
        """The commit that all files come from. None for a folder, and until a file has been found."""
        return None if isinstance(self._source, Path) else self._source.commit

    @property
    def snapshot(self) -> str | None:
        """The folder of that commit in the hub's cache."""
        return None if isinstance(self._source, Path) else self._source.snapshot

    @property
    def title(self) -> str:
        """The last part of the model's name, in lower case. Only that tells some checkpoints apart."""
        if not isinstance(self._source, Path):
            return self.name.rpartition("/")[2].lower()
        folder = Path(os.path.abspath(self._source))
        if folder.parent.name == "snapshots":  # The hub's cache has models--OWNER--NAME/snapshots/COMMIT.
            return folder.parents[1].name.rpartition("--")[2].lower()
        return folder.name.lower()

    def subfolder(self, name: str) -> Self:
        """The same model and commit, with file names taken relative to a subfolder."""
        inner = copy.copy(self)
        inner._prefix = f"{self._prefix}{name}/"
        return inner

    def find(self, *names: str) -> Path | None:
        """The first of `names` that is on disk, or else the first that can be downloaded."""
        names = tuple(self._prefix + name for name in names)
        if isinstance(self._source, Path):
            return next((path for name in names if (path := self._source / name).is_file()), None)
        return self._source.find(names)

    def require(self, *names: str) -> Path:
        """Like `find`, but raises StartupError if there is none."""
        if path := self.find(*names):
            return path
        wanted = " or ".join(self._prefix + name for name in names)
        if isinstance(self._source, Path):
            advice = "; give the folder that holds the model's files" if "config.json" in names else ""
            raise StartupError(f"{self.name} has no {wanted}{advice}")
        raise self._source.missing(wanted)

    def read_json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        """Read a JSON object. An `optional` file that cannot be had gives an empty one."""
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
