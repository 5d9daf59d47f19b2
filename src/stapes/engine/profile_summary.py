"""A table of where a profile's time went. PyTorch's own leaves out our kernels' operations, and is slow."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_MOST_ROWS = 40


@dataclass
class _Total:
    calls: int = 0
    nanoseconds: int = 0
    own_nanoseconds: int = 0  # without the operations that it calls
    operations: int = 0


def summarise(events: Iterable[Any]) -> str:
    """`events` are Kineto's."""
    by_name: dict[str, _Total] = defaultdict(_Total)
    by_shapes: dict[str, _Total] = defaultdict(_Total)
    timed = [event for event in events if not event.is_python_function() and event.duration_ns() > 0]
    enclosing: dict[object, list[tuple[int, list[_Total]]]] = defaultdict(list)  # by device and thread
    for event in sorted(timed, key=lambda event: (event.start_ns(), -event.duration_ns())):
        duration, stack = event.duration_ns(), enclosing[event.device_type(), event.start_thread_id()]
        while stack and stack[-1][0] <= event.start_ns():
            stack.pop()
        for outer in stack[-1][1] if stack else ():
            outer.own_nanoseconds -= duration
        totals = [by_name[event.name()]]
        if shapes := " ".join("x".join(map(str, shape)) for shape in event.shapes() if shape):
            totals.append(by_shapes[f"{event.name()} {shapes}"])
        for total in totals:
            total.calls += 1
            total.nanoseconds += duration
            total.own_nanoseconds += duration
            total.operations += event.flops() or event.kwinputs().get("flops", 0)
        stack.append((event.start_ns() + duration, totals))
    whole = sum(total.own_nanoseconds for total in by_name.values())
    tables = [("Operation", by_name), *[("Operation and shapes", by_shapes)] * bool(by_shapes)]
    return "\n".join(_table(title, totals, whole) for title, totals in tables)


def _table(title: str, totals: dict[str, _Total], whole: int) -> str:
    lines = [
        f"{'Self ms':>10} {'Self %':>7} {'Total ms':>10} {'Calls':>8} {'G ops':>9} {'G ops/s':>8}  {title}"
    ]
    for name, total in sorted(totals.items(), key=lambda item: -item[1].own_nanoseconds)[:_MOST_ROWS]:
        work = f"{total.operations / 1e9:9.2f} {total.operations / total.nanoseconds:8.1f}" * bool(
            total.operations
        )
        lines.append(
            f"{total.own_nanoseconds / 1e6:10.2f} {100 * total.own_nanoseconds / whole:7.1f} "
            f"{total.nanoseconds / 1e6:10.2f} {total.calls:8} {work:18}  {name}"
        )
    return "\n".join(lines) + "\n"
