"""A comparison as a row of bar charts."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import Comparison

OUR_COLOUR = "#1f6fb2"
PEER_COLOUR = "#a3a9b0"


def save_plot(comparison: Comparison, path: Path) -> None:
    engines = comparison.engines
    panels = {
        f"RTFx, {comparison.clients} clients\n(higher is better)": [e.rtfx for e in engines],
        "Median latency, s\n(one client)": [e.median_latency_seconds for e in engines],
        "Peak memory, GB\n(sum of RSS)": [e.peak_rss_gb for e in engines],
        "Start-up, s": [e.startup_seconds for e in engines],
        "Word error rate, %": [e.word_error_rate for e in engines],
    }
    names = [engine.name for engine in engines]
    colours = [PEER_COLOUR if engine.is_peer else OUR_COLOUR for engine in engines]
    figure = Figure(figsize=(13, 1.5 + 0.4 * len(engines)), layout="constrained")
    for axes, (title, values) in zip(
        figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True
    ):
        bars = axes.barh(names, [value or 0 for value in values], color=colours)
        missing = ["failed" if engine.error else "" for engine in engines]
        labels = [
            text if value is None else f"{value:.3g}" for value, text in zip(values, missing, strict=True)
        ]
        axes.bar_label(bars, labels, padding=3)
        axes.set_title(title, fontsize=10)
        axes.set_xlim(0, 1.25 * max(filter(None, values), default=1))
        axes.yaxis.set_inverted(True)
        axes.spines[["top", "right"]].set_visible(False)
    machine = comparison.machine
    figure.suptitle(
        f"{comparison.model}, {comparison.clips} clips, {len(machine.cores)} cores of {machine.cpu}"
    )
    figure.savefig(path, dpi=130)
