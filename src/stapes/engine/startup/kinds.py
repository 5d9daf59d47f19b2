"""The registry of model kinds. A family's `kind` picks the function that loads it and builds its stepper."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stapes.config.engine import EngineSettings
from stapes.engine.messages import EngineInfo, ModelRequest
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.startup.placement import Placement
from stapes.engine.stepper import ErrorHandler, Stepper
from stapes.errors import StartupError
from stapes.models.interfaces import Family


@dataclass(frozen=True)
class StartupContext:
    """What the engine gives a kind's loader, besides the family."""

    settings: EngineSettings
    placement: Placement
    shared_state: SharedState  # for the stepper
    on_error: ErrorHandler  # for the stepper
    # Whether the engine has a process of its own. It then touches its memory now, to spare its first burst.
    serving: bool


@dataclass(frozen=True)
class LoadedModel:
    stepper: Stepper[Any]
    info: EngineInfo  # without `warm_up_seconds`
    # They run before any caller's. Their time sets the automatic step timeout, so they should be short.
    warmup_requests: tuple[ModelRequest, ...]


# A loader takes the start-up steps that its kind needs: precision, calibration, self-check and memory sizing.
# Its first argument is a `Family` of that kind.
KindLoader = Callable[[Any, StartupContext], LoadedModel]

_LOADERS: dict[str, KindLoader] = {}


def register_kind(kind: str, load: KindLoader) -> None:
    _LOADERS[kind] = load


def loader_for(family: Family) -> KindLoader:
    if family.kind not in _LOADERS:
        raise StartupError(f"{family.files.name} is a {family.kind} model, for which there is no stepper")
    return _LOADERS[family.kind]
