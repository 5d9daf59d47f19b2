"""Self-check results: those that ship in the package, and those cached on this machine."""

import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path

from stapes.engine.selfcheck import Divergences

log = logging.getLogger(__name__)

# Raise this when quantisation, folding, the probe speech or the stored fields change. Results under other
# versions are then measured again, and verdicts.json must be too (tools/measure_verdicts.py).
NUMERICS_VERSION = 2

SHIPPED = Path(__file__).with_name("verdicts.json")


def verdict_key(fingerprint: str) -> str:
    return f"v{NUMERICS_VERSION}-{fingerprint}"


def _cache_path(key: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "stapes"
    return Path(os.environ.get("STAPES_CACHE") or default) / "verdicts" / f"{key}.json"


def recall(key: str) -> Divergences | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        found = json.loads(SHIPPED.read_bytes()).get(key) or json.loads(_cache_path(key).read_bytes())
        return Divergences(*(float(found[field.name]) for field in fields(Divergences)))
    return None


def remember(key: str, divergences: Divergences) -> None:
    path = _cache_path(key)
    unfinished = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(json.dumps(asdict(divergences)))
        unfinished.replace(path)
    except OSError as error:
        log.info("The self-check's result cannot be cached (%s); set STAPES_CACHE to keep it", error.strerror)
