"""The page with a transcript of three hours, beside one of three minutes: python -m benchmarks.page_speed

The transcripts are made up, at 150 words a minute with a new speaker every 24 words, so no model has to run.
"""

import argparse
import io
import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median, quantiles

import httpx
import numpy as np
from playwright.sync_api import Page, sync_playwright

from benchmarks.audio import SAMPLE_RATE
from benchmarks.engines.engine import Launch
from benchmarks.engines.stapes import EXECUTABLE
from benchmarks.server import run_server
from benchmarks.traffic import wav
from stapes.config.limits import RequestLimits
from stapes.engine.probe import probe_clips
from stapes.server.jobs.store import JobStore, Submission
from stapes.speech.saved import read_verbose_json

_MODEL = "openai/whisper-tiny"
_WORD_SECONDS, _SENTENCE_WORDS = 0.4, 12
_TYPED = "The quick brown fox jumps over the lazy dog and runs away. " * 2
# Gives the milliseconds between frames, while each frame scrolls on a little, or jumps to a new place.
_SCROLL = """async jumps => {
    const gaps = [], end = scroller.scrollHeight - scroller.clientHeight;
    let last = await new Promise(requestAnimationFrame);
    for (let frame = 0; frame < 200; frame++) {
        scroller.scrollTop = (jumps ? frame * 0.618 * end : frame * 60) % end;
        const now = await new Promise(requestAnimationFrame);
        gaps.push(now - last);
        last = now;
    }
    return gaps;
}"""
# Notes the milliseconds from each key until the frame after it has been drawn.
_WATCH_KEYS = """() => {
    window.delays = [];
    addEventListener("keydown", ({ timeStamp }) =>
        requestAnimationFrame(() => setTimeout(() => delays.push(performance.now() - timeStamp))), true);
}"""


def store_transcript(folder: Path, minutes: int) -> str:
    """Put a finished job into the data folder, and return its id. Its sound is a minute of silence."""
    vocabulary = itertools.cycle(word.strip(".,") for clip in probe_clips() for word in clip.text.split())
    segments = []
    for number, start in enumerate(np.arange(0, 60 * minutes, _WORD_SECONDS * _SENTENCE_WORDS)):
        texts = f"{' '.join(itertools.islice(vocabulary, _SENTENCE_WORDS))}.".split()
        times = (start + _WORD_SECONDS * np.arange(_SENTENCE_WORDS + 1)).round(3).tolist()
        words = [
            {"word": text, "start": times[i], "end": times[i + 1], "probability": 0.3 if i == 5 else 0.9}
            for i, text in enumerate(texts)
        ]
        place = {"start": times[0], "end": times[-1], "speaker": f"SPK{number // 2 % 3}"}
        segments.append({"text": " " + " ".join(texts), "words": words, **place})
    reply = {"format": "json", "extras": [], "subtitles": {}}
    submission = Submission(
        owner="", model=_MODEL, model_name=_MODEL, filename="talk.wav", priority=0, form={}, reply=reply
    )
    audio = io.BytesIO(wav(np.zeros(60 * SAMPLE_RATE, np.float32)))
    with (
        closing(JobStore(folder, RequestLimits())) as store,
        store.add_claimed(submission, audio) as (job, _),
    ):
        store.complete(job, read_verbose_json(json.dumps({"segments": segments, "language": "en"})))
    return job.id


def measure(page: Page, address: str) -> dict[str, float]:
    def timed(action: Callable[[], object]) -> float:
        start = time.perf_counter()
        action()
        return 1000 * (time.perf_counter() - start)

    def spread(name: str, milliseconds: list[float]) -> dict[str, float]:
        return {f"{name}, median": median(milliseconds), f"{name}, p95": quantiles(milliseconds, n=20)[-1]}

    def until(condition: str) -> None:
        page.wait_for_function(f"() => {condition}")

    page.goto(address)
    until("transcript.children.length")
    figures = {"Open": page.evaluate("performance.now()")}
    figures |= spread("Frame, scrolling", page.evaluate(_SCROLL, False))
    figures |= spread("Frame, jumping", page.evaluate(_SCROLL, True))
    elements = page.locator("#transcript *").count()

    page.click("#play")
    page.keyboard.press("Shift+F8")
    page.evaluate(_WATCH_KEYS)
    page.keyboard.type(_TYPED, delay=80)
    figures |= spread("Key to screen, while playing", page.evaluate("delays"))
    is_saved = "document.getElementById('save-state').textContent == 'Saved'"
    until(is_saved)
    page.keyboard.type("!")
    figures["Save a change"] = timed(lambda: (page.keyboard.press("Control+s"), until(is_saved)))

    page.keyboard.press("Control+f")
    page.fill("#find-text", "the")
    page.fill("#replace-text", "that")
    figures["Replace all"] = timed(lambda: page.evaluate("document.getElementById('replace-all').click()"))
    until(is_saved)
    subtitles = f"{address.replace('#', 'v1/audio/jobs/')}/result?response_format=srt"
    figures["Download subtitles"] = timed(lambda: httpx.get(subtitles, trust_env=False).raise_for_status())
    return figures | {"Elements in the text (count)": elements}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--browser", default=shutil.which("chromium"), help="the path of Chromium")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of so many")
    arguments = parser.parse_args()
    runs: dict[int, list[dict[str, float]]] = {3: [], 180: []}
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder = Path(name)
        launch = Launch([str(EXECUTABLE), "serve", _MODEL, "--data-dir", name], "the page")
        with (
            run_server(launch, folder / "server.log") as server,
            playwright.chromium.launch(executable_path=arguments.browser) as browser,
        ):
            for _, minutes in itertools.product(range(arguments.rounds), runs):
                with browser.new_context() as context:
                    address = f"{server.url}/#{store_transcript(folder, minutes)}"
                    runs[minutes].append(measure(context.new_page(), address))
    print("| Milliseconds | 3 minutes | 3 hours | Ratio |\n|---|---:|---:|---:|")
    for figure in runs[3][0]:
        short, long = (median(run[figure] for run in own) for own in runs.values())
        print(f"| {figure} | {short:.0f} | {long:.0f} | {long / short:.1f} |")


if __name__ == "__main__":
    main()
