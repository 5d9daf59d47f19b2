"""Self-check results: those that ship in the package, and those cached on this machine."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path

from stapes.engine.selfcheck import Divergences
from stapes.errors import StapesError
from stapes.files import cache_folder, replacing
from stapes.ops.quantize import NUMERICS_VERSION

log = logging.getLogger(__name__)

SHIPPED = Path(__file__).with_name("verdicts.json")


def verdict_key(fingerprint: str) -> str:
    return f"v{NUMERICS_VERSION}-{fingerprint}"


def _cache_path(key: str) -> Path:
    return cache_folder() / "verdicts" / f"{key}.json"


def recall(key: str) -> Divergences | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        found = json.loads(SHIPPED.read_bytes()).get(key) or json.loads(_cache_path(key).read_bytes())
        return Divergences(*(float(found[field.name]) for field in fields(Divergences)))
    return None


def remember(key: str, divergences: Divergences) -> None:
    try:
        with replacing(_cache_path(key)) as file:
            file.write(json.dumps(asdict(divergences)).encode())
    except StapesError as error:
        log.info("The self-check's result cannot be cached (%s); set STAPES_CACHE to keep it", error)
