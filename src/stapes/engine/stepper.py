"""The interface through which the engine's core reaches every kind of work."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NoReturn, Protocol, TypeVar

from stapes.engine.messages import EngineRequest, Failure, Report
from stapes.errors import InvalidRequestError, StartupError

log = logging.getLogger(__name__)

RequestT = TypeVar("RequestT", bound=EngineRequest)

# A stepper calls this with an unexpected error before it fails a request for it. If the error concerns the
# whole engine, the handler raises instead of returning.
ErrorHandler = Callable[[Exception], None]


class Stepper(Protocol[RequestT]):
    """Holds the requests of one type, and advances them a step at a time.

    A request's error becomes a `Failure` among the reports of `step`; no method raises for it.
    """

    @property
    def request_type(self) -> type[RequestT]:
        """The messages that the core routes here."""

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do or to report."""

    def add(self, request: RequestT) -> None: ...

    def abort(self, request_id: int) -> None:
        """Drop the request. The id may be another stepper's, or that of a request that has finished."""

    def step(self) -> list[Report]:
        """Do a bounded amount of work, since all other requests wait for it.

        Call `SharedState.set_running` first, so that a crash or a hang can be traced to its request.
        """


class FatalEngineError(BaseException):
    """The engine's process must end, so that the supervisor starts another.

    It is no `Exception`, so that the handlers which fail single requests let it pass.
    """


def failure_from(request_id: int, error: Exception) -> Failure:
    """The report of a request that raised `error`. One that is not the caller's fault is logged."""
    if isinstance(error, InvalidRequestError):
        return Failure(request_id, str(error), invalid=True, param=error.param)
    log.error("A request failed in the engine", exc_info=error)
    return Failure(request_id, f"the engine failed on this request: {str(error) or type(error).__name__}")


def fail_startup(reason: object) -> NoReturn:
    """The `ErrorHandler` of a stepper that is still being tried out."""
    raise StartupError(f"the first inference failed: {reason}")


def run_trial(stepper: Stepper[Any], requests: Iterable[EngineRequest]) -> None:
    """Run requests to their end and discard their output. Raises StartupError if one fails."""
    for request_id, request in enumerate(requests):
        stepper.add(replace(request, id=request_id))
    while stepper.busy:
        for report in stepper.step():
            if isinstance(report, Failure):
                fail_startup(report.reason)
