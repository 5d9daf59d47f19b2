"""Time and memory as a recording grows: python -m benchmarks.long_recordings MANIFEST"""

import argparse
import io
import itertools
import tempfile
from pathlib import Path

import av
import numpy as np

from benchmarks.audio import SAMPLE_RATE, decode_audio
from benchmarks.engines.catalogue import create_engines
from benchmarks.errors import EngineError
from benchmarks.load import send_clips
from benchmarks.machine import describe_machine
from benchmarks.server import run_server
from stapes.audio.manifest import Clip, load_manifest
from stapes.bench.scoring import error_rate
from stapes.config.engine import DEFAULT_MODEL


def join_clips(clips: list[Clip], seconds: float) -> tuple[np.ndarray, str]:
    """The clips in turn, for as long as they fit, and silence to make up the length."""
    pieces, texts, room = [], [], round(seconds * SAMPLE_RATE)
    for clip in itertools.cycle(clips):
        samples = decode_audio(io.BytesIO(clip.audio.read_bytes()))
        if len(samples) > room:
            break
        pieces.append(samples)
        texts.append(clip.text)
        room -= len(samples)
    return np.concatenate([*pieces, np.zeros(room, np.float32)]), " ".join(texts)


def write_rounds(samples: np.ndarray, text: str, rounds: int, path: Path) -> Clip:
    with av.open(path, "w") as output:
        stream = output.add_stream("flac", SAMPLE_RATE, layout="mono")
        for _ in range(rounds):
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = SAMPLE_RATE
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return Clip(path, " ".join([text] * rounds), rounds * len(samples) / SAMPLE_RATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="JSON Lines of the clips to join")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--minutes", type=float, default=12, help="the short recording's length")
    parser.add_argument("--rounds", type=int, default=10, help="the long one is the short one this often")
    arguments = parser.parse_args()
    launch = create_engines(arguments.model, describe_machine())["stapes-word-times"].launch(1)
    samples, text = join_clips(load_manifest(arguments.manifest), 60 * arguments.minutes)

    print("| Minutes | Seconds taken | Memory, GB | WER % |\n|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        # The short one twice, so that a drift in the machine's speed shows.
        for rounds in (1, arguments.rounds, 1):
            clip = write_rounds(samples, text, rounds, Path(folder, "joined.flac"))
            with run_server(launch, Path(folder, "server.log")) as server:
                load = send_clips(server.url, [clip], 1, launch.fields)
            if load.errors:
                raise EngineError(load.errors[0])
            rate = error_rate([clip], [load.outcomes[0].text])
            cells = f"{clip.duration / 60:.0f} | {load.seconds:.1f} | {server.memory.rss / 1e9:.2f}"
            print(f"| {cells} | {rate:.2f} |", flush=True)


if __name__ == "__main__":
    main()
