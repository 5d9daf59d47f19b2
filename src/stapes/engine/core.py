"""The engine's loop: it routes each message by its type, and steps the busy steppers in turn."""

import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from stapes.engine.messages import (
    Abort,
    EngineOutput,
    Failure,
    Message,
    ModelRequest,
    ProfileRequest,
    Report,
    Request,
    ShareCores,
    Step,
)
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.stepper import Stepper

# The messages that have arrived. None says that the client has hung up.
Inbox = queue.SimpleQueue[Message | None]


class StepProfiler(Protocol):
    def handle(self, request: ProfileRequest) -> Report: ...

    def run(self, step: Callable[[], None]) -> None:
        """Call `step`, and record it if a profile has been asked for."""


class EngineCore:
    """Hands each request to the stepper for its type, and sends the steppers' reports to the client.

    With tensor parallelism every rank runs a core on its shard of the model. The first rank leads: it
    decides when to step, and passes on the messages that concern the model. Given the same messages between
    the same steps, all ranks take the same decisions, so nothing else passes between them but the layers'
    sums.
    """

    def __init__(
        self,
        steppers: Sequence[Stepper[Any]],
        shared_state: SharedState,
        profiler: StepProfiler,
        send: Callable[[list[Report]], None],
        share_cores: Callable[[int], None] = lambda engines: None,
    ) -> None:
        self._steppers = {stepper.request_type: stepper for stepper in steppers}
        self._shared_state = shared_state
        self._profiler = profiler
        self._send = send
        self._share_cores = share_cores
        self._priorities: dict[int, int] = {}  # of the served model's requests, by their ids

    @property
    def busy(self) -> bool:
        return any(stepper.busy for stepper in self._steppers.values())

    def most_urgent(self) -> int | None:
        """The best priority among the served model's requests, if it has any."""
        return min(self._priorities.values(), default=None)

    def lead(self, inbox: Inbox, broadcast: Callable[[Message], None] | None = None) -> None:
        """Serve until the client hangs up. `broadcast` sends a message to the other ranks."""
        for message in self._messages_and_steps(inbox):
            if broadcast and isinstance(message, ModelRequest | ProfileRequest | Abort | ShareCores | Step):
                broadcast(message)
            self.handle(message)

    def follow(self, inbox: Inbox) -> None:
        """Do as the first rank says, until it hangs up."""
        while (message := inbox.get()) is not None:
            self.handle(message)

    def handle(self, message: Message) -> None:
        match message:
            case Step():
                self._profiler.run(self._step)
            case ShareCores(engines):
                self._share_cores(engines)
            case Abort(request_id):
                self._priorities.pop(request_id, None)
                for stepper in self._steppers.values():
                    stepper.abort(request_id)
            case ProfileRequest():
                self._send([self._profiler.handle(message)])
            case _ if type(message) in self._steppers:
                if isinstance(message, ModelRequest):
                    self._priorities[message.id] = message.priority
                self._steppers[type(message)].add(message)
            case _ if isinstance(message, Request):
                self._send([Failure(message.id, f"this model has no stepper for {type(message).__name__}")])

    def _step(self) -> None:
        """Step each busy stepper. Its reports leave at once, so that they do not wait for the next one."""
        for stepper in self._steppers.values():
            if stepper.busy and (reports := stepper.step()):
                self._send(reports)
                for report in reports:
                    if not isinstance(report, EngineOutput) or report.finish_reason:
                        self._priorities.pop(report.id, None)

    def _messages_and_steps(self, inbox: Inbox) -> Iterator[Message]:
        """All the messages that have arrived, then a `Step`, and so on. It blocks while there is no work."""
        while True:
            if self.busy and inbox.empty():
                yield Step()
                continue
            # A death between two steps is no request's fault.
            if self._shared_state.running:
                self._shared_state.set_running(())
            if (message := inbox.get()) is None:
                return
            yield message
