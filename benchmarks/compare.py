"""Run Stapes and its peers on the same clips, one engine at a time, and report the figures."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.engines.catalogue import DEFAULT_ENGINES, create_engines
from benchmarks.machine import describe_machine, held_to_avx2
from benchmarks.measure import Workload, measure_engine
from benchmarks.plot import save_plot
from benchmarks.report import format_json, format_markdown
from benchmarks.results import Comparison
from stapes.audio.manifest import load_manifest


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if Stapes itself failed; a peer's failure shows only in the report."""
    parser = _create_parser()
    options = parser.parse_args(argv)
    try:
        clips = load_manifest(options.manifest)[: options.limit]
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the manifest: {error}")
    if not clips:
        parser.error(f"{options.manifest} lists no clips")
    if any(clip.text is None or clip.duration is None for clip in clips):
        parser.error(f"every clip of {options.manifest} needs its text and duration")
    if missing := [clip.audio for clip in clips if not clip.audio.is_file()]:
        parser.error(f"the manifest names a missing file: {missing[0]}")

    machine = describe_machine()
    if options.avx2:
        if "avx2" not in machine.instruction_sets:
            parser.error("this CPU has no AVX2")
        machine = held_to_avx2(machine)
    engines = create_engines(options.model, machine)
    names = list(dict.fromkeys(options.engines or DEFAULT_ENGINES))
    if unknown := [name for name in names if name not in engines]:
        parser.error(f"unknown engine {unknown[0]}; choose from {', '.join(engines)}")

    workload = Workload(clips, options.clients, len(clips[: options.latency_clips]))
    started = datetime.now(UTC)
    comparison = Comparison(
        started=f"{started:%Y-%m-%d %H:%M} UTC",
        machine=machine,
        model=options.model,
        manifest=options.manifest.name,
        clips=len(clips),
        audio_seconds=sum(clip.duration for clip in clips),
        clients=min(workload.clients, len(clips)),
        latency_clips=workload.latency_clips,
    )
    folder = options.output_dir or Path(__file__).parent / "results" / f"{started:%Y%m%d-%H%M%S}"
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        comparison.engines.append(measure_engine(engines[name], workload, folder))
        _save(comparison, folder)  # after every engine, so that an interrupted run keeps what it has

    print(format_markdown(comparison))
    print(f"Saved in {folder}")
    ours = [engine for engine in comparison.engines if not engine.is_peer]
    failed = any(engine.error or any(phase.failed_requests for phase in engine.phases) for engine in ours)
    return 1 if failed else 0


def _save(comparison: Comparison, folder: Path) -> None:
    (folder / "comparison.json").write_text(format_json(comparison), encoding="utf-8")
    (folder / "comparison.md").write_text(format_markdown(comparison), encoding="utf-8")
    save_plot(comparison, folder / "comparison.png")


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--model", default="openai/whisper-small", help="hub name or folder (default: %(default)s)")
    add(
        "--manifest",
        type=Path,
        default=Path("../shared/speech/librispeech/clips32.jsonl"),
        help="JSON Lines with audio, text and duration (default: %(default)s)",
    )
    add(
        "--engines",
        nargs="+",
        metavar="NAME",
        help=f"default: {' '.join(DEFAULT_ENGINES)}; engines/catalogue.py has more",
    )
    add("--clients", type=_count, default=32, metavar="N", help="clients for throughput (default: 32)")
    add("--limit", type=_count, metavar="N", help="use only the first N clips")
    add("--latency-clips", type=_count, metavar="N", help="time one client on only the first N clips")
    add("--no-latency", dest="latency_clips", action="store_const", const=0, help="time throughput only")
    add("--avx2", action="store_true", help="hold every engine to AVX2")
    add("--output-dir", type=Path, help="for results and logs (default: a new folder in benchmarks/results)")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("benchmarks").setLevel(logging.INFO)
    # Servers run in their own process groups, so they stop only if a signal unwinds our stack.
    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop_signal) is signal.SIG_DFL:
            signal.signal(stop_signal, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
