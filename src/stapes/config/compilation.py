"""`--compilation-config`, with vLLM's keys."""

import json
import logging
from dataclasses import dataclass
from typing import Any

from stapes.errors import StartupError, suggestion
from stapes.utils.checks import is_number

log = logging.getLogger(__name__)

_KEYS = ("mode", "level", "cudagraph_mode", "inductor_compile_config")
_OFF = ("0", "NONE")


@dataclass(frozen=True)
class CompilationSettings:
    inductor: dict[str, Any] | None = None  # its options, if anything is to be compiled
    graphs: bool = True


def read_compilation_config(value: Any) -> CompilationSettings:
    try:
        given = json.loads(value) if isinstance(value, str) else value
        given = {"mode": given} if is_number(given, int) else json.loads(json.dumps(dict(given)))
    except (ValueError, TypeError):
        raise StartupError(f"compilation_config must be a JSON object, not {value!r}") from None
    for name in sorted(given.keys() - _KEYS):
        log.info("compilation_config's %s has no effect%s", name, suggestion(name, _KEYS))
    options, mode = given.get("inductor_compile_config"), given.get("mode", given.get("level"))
    if not isinstance(options, dict | None):
        raise StartupError(f"inductor_compile_config must be a JSON object, not {options!r}")
    graph_mode = given.get("cudagraph_mode", "FULL")
    for name, chosen in (("mode", mode), ("cudagraph_mode", graph_mode)):
        if isinstance(chosen, bool):  # Neither is a switch, and False would be read as a mode that is on.
            raise StartupError(f"compilation_config's {name} must be a number or a name, not {chosen!r}")
    compiles = options is not None if mode is None else str(mode).upper() not in _OFF
    graphs = str(graph_mode).upper() not in _OFF
    return CompilationSettings(options or {} if compiles else None, graphs)
