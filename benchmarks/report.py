"""A comparison as Markdown and as JSON."""

import json
from dataclasses import asdict

from benchmarks.results import Comparison, EngineResult, Ratio

COLUMNS = ("Engine", "RTFx", "Latency s", "RSS GB", "PSS GB", "Start-up s", "WER %", "Failed")


def format_json(comparison: Comparison) -> str:
    ratios = [asdict(ratio) for ratio in comparison.ratios()]
    return json.dumps(asdict(comparison) | {"ratios": ratios}, indent=2) + "\n"


def format_markdown(comparison: Comparison) -> str:
    """Columns are padded, so the same text reads well in a terminal."""
    sections = [
        _header(comparison),
        [_describe_engine(engine) for engine in comparison.engines if engine.phases],
        _table([COLUMNS, *map(_row, comparison.engines)]),
        [_describe_ratio(ratio) for ratio in comparison.ratios()],
        [f"- {engine.name} failed: {error}" for engine in comparison.engines if (error := _failure(engine))],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _header(comparison: Comparison) -> list[str]:
    machine = comparison.machine
    load = f"- RTFx and WER: {comparison.clients} clients."
    if comparison.latency_clips:
        load += f" Latency: median of the first {comparison.latency_clips} clips, one client"
    return [
        f"# {comparison.model}, {comparison.started}",
        "",
        f"- CPU: {machine.cpu}, {len(machine.cores)} cores, {machine.memory_bytes / 1e9:.0f} GB of memory",
        f"- Instruction sets: {', '.join(machine.instruction_sets) or 'unknown'}",
        f"- Audio: {comparison.clips} clips of {comparison.manifest}, {comparison.audio_seconds:.1f} s",
        "- Decoding: greedy (beam 1), English given, no timestamps, over HTTP on loopback",
        load,
        "- Memory: peak sum over the process tree. Start-up: launch to ready, second start",
    ]


def _describe_engine(engine: EngineResult) -> str:
    version = ", ".join(f"{key} {value}" for key, value in engine.version.items())
    settings = "; with one client: ".join(dict.fromkeys(phase.settings for phase in engine.phases))
    return f"- {engine.name} ({version}): {settings}"


def _row(engine: EngineResult) -> tuple[str, ...]:
    failed = sum(phase.failed_requests for phase in engine.phases)
    sent = sum(len(phase.requests) for phase in engine.phases)
    return (
        engine.name,
        _number(engine.rtfx, 1),
        _number(engine.median_latency_seconds, 3),
        _number(engine.peak_rss_gb, 2),
        _number(engine.peak_pss_gb, 2),
        _number(engine.startup_seconds, 1),
        _number(engine.word_error_rate, 2),
        "did not finish" if engine.error else f"{failed} of {sent}",
    )


def _number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = [[name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])] for name, *figures in rows]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return [f"| {' | '.join(row)} |" for row in cells]


def _describe_ratio(ratio: Ratio) -> str:
    return f"- {ratio.engine}, {ratio.measure}: {ratio.times:.2f}x as fast as the best peer ({ratio.peer})"


def _failure(engine: EngineResult) -> str | None:
    errors = (request.error for phase in engine.phases for request in phase.requests if request.error)
    return engine.error or next(errors, None)
