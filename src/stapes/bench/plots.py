"""Plots of a run. They contain only numbers, never text that a server sent."""

import io
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stapes.bench.load import Run

_GAP_COLOURS = ("#1a9850", "#f4a300", "#d73027")


def timeline_page(run: Run, thresholds_ms: Sequence[float]) -> str:
    """An HTML page with a line for each request. It loads nothing from elsewhere."""
    low, high = thresholds_ms
    gap_labels = [f"gap under {low:g} ms", f"{low:g} to {high:g} ms", f"over {high:g} ms"]
    colours = {"queued in the client": "#cccccc", "to first token": "#4575b4"} | dict(
        zip(gap_labels, _GAP_COLOURS, strict=True)
    )
    lines: dict[str, list[list[tuple[float, float]]]] = {label: [] for label in colours}
    origin = min(outcome.start - outcome.queued for outcome in run.outcomes)
    failures = []
    for row, outcome in enumerate(run.outcomes):
        start = outcome.start - origin
        spans = [("queued in the client", -outcome.queued, 0), ("to first token", 0, outcome.ttft)]
        spans += [
            (gap_labels[bisect_right(thresholds_ms, 1000 * (end - begin))], begin, end)
            for begin, end in pairwise(outcome.events)
        ]
        for label, begin, end in spans:
            lines[label].append([(start + begin, row), (start + end, row)])
        if outcome.error:
            failures.append((start, row))

    figure = Figure(figsize=(12, min(3 + 0.15 * len(run.outcomes), 14)), layout="constrained")
    axes = figure.subplots()
    width = min(6, 700 / len(run.outcomes))
    for label, colour in colours.items():
        axes.add_collection(LineCollection(lines[label], colors=colour, linewidths=width, label=label))
    if failures:
        axes.plot(*zip(*failures, strict=True), "kx", label="failed")
    axes.autoscale()
    axes.set(xlabel="Seconds", ylabel="Request", ylim=(len(run.outcomes) - 0.5, -0.5))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(picture := io.StringIO(), format="svg")
    svg = "<svg" + picture.getvalue().partition("<svg")[2]
    style = "<style>svg{width:100%;height:auto}</style>"
    return f'<!doctype html><meta charset="utf-8"><title>Timeline</title>{style}{svg}'


def dataset_stats_png(run: Run, output_tokens: Sequence[int]) -> bytes:
    """Histograms of clip and output lengths, and tokens and latency against clip length."""
    answered = [(o, tokens) for o, tokens in zip(run.outcomes, output_tokens, strict=True) if not o.error]
    seconds, tokens = [o.sample.seconds for o, _ in answered], [count for _, count in answered]
    figure = Figure(figsize=(10, 7), layout="constrained")
    lengths, outputs, tokens_by_length, latency_by_length = figure.subplots(2, 2).flat
    lengths.hist([outcome.sample.seconds for outcome in run.outcomes], bins=20)
    lengths.set(xlabel="Seconds of audio", ylabel="Requests")
    outputs.hist(tokens, bins=20)
    outputs.set(xlabel="Generated tokens", ylabel="Requests")
    tokens_by_length.plot(seconds, tokens, ".")
    tokens_by_length.set(xlabel="Seconds of audio", ylabel="Generated tokens")
    latency_by_length.plot(seconds, [outcome.latency for outcome, _ in answered], ".")
    latency_by_length.set(xlabel="Seconds of audio", ylabel="Latency in seconds")
    for counts in (lengths, outputs):
        counts.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()
