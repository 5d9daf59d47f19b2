"""Delay and error rate of live sessions, by how many run at once: python -m benchmarks.live MANIFEST"""

import argparse
import asyncio
import itertools
import statistics
from pathlib import Path

import numpy as np

from benchmarks.engines.catalogue import create_engines
from benchmarks.machine import describe_machine
from benchmarks.server import run_server
from stapes.audio.manifest import load_manifest
from stapes.bench.client import BACKENDS, Target
from stapes.bench.load import LoadOptions, Run, send_all
from stapes.bench.samples import Sample
from stapes.bench.scoring import error_rate

# Sessions begin this far apart, or those with the same recording would decode in step.
_STAGGER_SECONDS = 0.37


def speak(url: str, samples: list[Sample], sessions: int) -> Run:
    target = Target(base_url=url, backend="openai-realtime", endpoint=BACKENDS["openai-realtime"])
    pace = LoadOptions(rate=1 / _STAGGER_SECONDS, burstiness=float("inf"), concurrency=sessions)

    async def run() -> Run:
        async with target.session() as http:
            return await send_all(http, target, samples, pace)

    return asyncio.run(run())


def format_row(name: str, sessions: int, run: Run, *, scored: bool) -> str:
    delays = [delay for outcome in run.answered for delay in outcome.word_delays] or [np.nan]
    finals = [outcome.final_delay or 0 for outcome in run.answered] or [np.nan]
    clips, texts = [o.sample.clip for o in run.outcomes], [o.text for o in run.outcomes]
    cells = [*np.percentile(delays, [50, 90]), statistics.median(finals), max(finals)]
    rate = f"{error_rate(clips, texts):.2f}" if scored else ""
    return f"| {name} | {sessions} | {' | '.join(f'{c:.2f}' for c in cells)} | {rate} | {len(run.errors)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="of 16 kHz recordings")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--stapes", type=int, nargs="*", default=[1, 4], metavar="N", help="sessions at once")
    parser.add_argument("--faster-whisper", type=int, nargs="*", default=[1], metavar="N")
    parser.add_argument("--seconds", type=float, help="each session speaks only so long, and is not scored")
    arguments = parser.parse_args()
    engines = create_engines(arguments.model, describe_machine())
    whole = [Sample.from_clip(clip, as_wav=True) for clip in load_manifest(arguments.manifest)]
    log = Path(__file__).parent / "results" / "live.log"
    log.parent.mkdir(exist_ok=True)

    print("| Engine | Sessions | Median delay | 90th percentile | Final text | Its worst | WER % | Failed |")
    print("|---|" + "---:|" * 7)
    for name, counts in (("stapes", arguments.stapes), ("faster-whisper-live", arguments.faster_whisper)):
        for sessions in counts:
            engines[name].prepare()
            samples = whole
            if arguments.seconds:
                samples = [
                    s.truncated(arguments.seconds) for s in itertools.islice(itertools.cycle(whole), sessions)
                ]
            with run_server(engines[name].launch(sessions), log) as server:
                speak(server.url, [whole[-1].truncated(3)], 1)
                run = speak(server.url, samples, sessions)
            print(format_row(name, sessions, run, scored=not arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
