"""The failure that costs one engine its row in the table, and the other engines nothing."""

from pathlib import Path


class EngineError(Exception):
    """An engine could not be installed, converted, started or warmed up."""

    @classmethod
    def from_log(cls, what: str, log: Path) -> "EngineError":
        lines = log.read_text(errors="replace").strip().splitlines()
        last_line = lines[-1][-200:] if lines else "no output"
        return cls(f"{what}: {last_line} (see {log})")
