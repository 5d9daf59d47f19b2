"""Self-check results: those that ship in the package, and those cached on this machine."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from stapes.engine.probe import probe_clips
from stapes.engine.selfcheck import Divergences
from stapes.errors import StapesError
from stapes.files import cache_folder, replacing
from stapes.models.family import Family
from stapes.ops.quantize import NUMERICS_VERSION

log = logging.getLogger(__name__)

SHIPPED = Path(__file__).with_name("verdicts.json")


def verdict_key(fingerprint: str) -> str:
    return f"v{NUMERICS_VERSION}-{fingerprint}"


def config_digest(family: Family) -> str:
    return _digest([asdict(config) for config in family.configs])


def shipped(key: str, family: Family) -> Divergences | None:
    """These count on every machine, as all kernels share one int8 scheme, but only with their own config."""
    entry = json.loads(SHIPPED.read_bytes()).get(key)
    return _divergences(entry) if entry and entry["config"] == config_digest(family) else None


class VerdictCache:
    """One checkpoint's verdicts on this machine, each for a `setup`: the kernels or device, and the ranks."""

    def __init__(self, key: str, family: Family) -> None:
        self._key = key
        self._folder = cache_folder() / "verdicts"
        self._inputs = [config_digest(family), family.prompt_key(), [clip.text for clip in probe_clips()]]

    def recall(self, setup: str) -> Divergences | None:
        return _read(self._path(setup))

    def remember(self, setup: str, divergences: Divergences) -> None:
        try:
            with replacing(self._path(setup)) as file:
                file.write(json.dumps(asdict(divergences)).encode())
        except StapesError as error:
            log.info("The self-check's result cannot be cached (%s); set STAPES_CACHE to keep it", error)

    def migrate(self, suffix: str, setup: str) -> Divergences | None:
        """A file of format 2 is named for the weights alone. It counts for the first setup that opens it."""
        found = _read(self._folder / f"{self._key}{suffix}.json")
        # Another rank or replica may just have done the same for this setup.
        if found is None or set(self._folder.glob(f"{self._key}.*.json")) - {self._path(setup)}:
            return None
        self.remember(setup, found)
        return found

    def _path(self, setup: str) -> Path:
        return self._folder / f"{self._key}.{_digest([*self._inputs, setup])}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _read(path: Path) -> Divergences | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        return _divergences(json.loads(path.read_bytes()))
    return None


def _divergences(entry: dict[str, Any]) -> Divergences:
    return Divergences(*(float(entry[field.name]) for field in fields(Divergences)))
