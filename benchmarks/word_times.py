"""Word starts beside those of OpenAI's own Whisper: python -m benchmarks.word_times MANIFEST"""

import argparse
import json
import os
import re
import statistics
import subprocess
from itertools import accumulate
from pathlib import Path

from benchmarks.checkpoint import fetch_checkpoint
from benchmarks.engines.environment import WRAPPER_VARIABLES, PeerEnvironment
from stapes import LLM
from stapes.audio.manifest import Clip, load_manifest
from stapes.config.engine import DEFAULT_MODEL

PACKAGES = ("openai-whisper==20250625", "av==18.1.1", "safetensors")
TOLERANCE_SECONDS = 0.2

TimedWords = list[tuple[str, float]]


def run_reference(model: str, clips: list[Clip], saved: Path) -> None:
    environment = PeerEnvironment("openai-whisper")
    environment.install(PACKAGES)
    saved.parent.mkdir(parents=True, exist_ok=True)
    command = [environment.program("python"), "-m", "benchmarks.wrappers.reference_word_times"]
    command += [str(fetch_checkpoint(model)), str(saved), *(str(clip.audio) for clip in clips)]
    subprocess.run(command, env=os.environ | WRAPPER_VARIABLES, check=True)


def start_errors(found: TimedWords, wanted: TimedWords) -> list[float]:
    """One for each word found, or none if the texts differ in more than case and punctuation."""
    ours, theirs = ([re.sub(r"\W", "", word.lower()) for word, _ in words] for words in (found, wanted))
    if "".join(ours) != "".join(theirs):
        return []
    # The reference also splits words at hyphens, so words are paired by the letter that they begin at.
    starts = dict(zip(accumulate(map(len, theirs), initial=0), (start for _, start in wanted), strict=False))
    places = zip(accumulate(map(len, ours), initial=0), found, strict=False)
    return [start - starts[place] for place, (_, start) in places if place in starts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="JSON Lines of English clips")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--output-dir", type=Path, default=Path(__file__).parent / "results" / "word-times")
    parser.add_argument("--reuse", action="store_true", help="use the reference's saved times, if any")
    arguments = parser.parse_args()

    clips = load_manifest(arguments.manifest)
    saved = arguments.output_dir / f"{Path(arguments.model).name}.{arguments.manifest.stem}.json"
    if not (arguments.reuse and saved.exists()):
        run_reference(arguments.model, clips, saved)
    with LLM(arguments.model) as llm:
        transcripts = llm.transcribe([clip.audio for clip in clips], language="en")
    by_clip = [
        start_errors([(word.word, word.start) for word in transcript.words], wanted)
        for transcript, wanted in zip(transcripts, json.loads(saved.read_text()), strict=True)
    ]
    errors = [abs(error) for errors in by_clip for error in errors]
    close = sum(round(error, 3) <= TOLERANCE_SECONDS for error in errors)
    print(f"The words agree on {sum(map(bool, by_clip))} of {len(clips)} clips.")
    print(f"{100 * close / len(errors):.1f}% of their {len(errors)} starts are within {TOLERANCE_SECONDS} s.")
    print(f"The mean difference is {statistics.fmean(errors):.3f} s.")


if __name__ == "__main__":
    main()
