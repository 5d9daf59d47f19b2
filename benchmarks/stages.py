"""Where the engine's time goes, and how near each kernel is to the peak: python -m benchmarks.stages"""

import argparse
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

# As the engine's process sets it, before PyTorch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "4000")

from benchmarks.peak import Peak, measure_peak
from stapes.audio.chunking import AudioChunk
from stapes.audio.decode import decode
from stapes.audio.manifest import load_manifest
from stapes.config.engine import DEFAULT_MODEL
from stapes.config.engine_args import make_settings
from stapes.engine.decoder import model_runner
from stapes.engine.decoder.stepper import DecoderStepper
from stapes.engine.messages import AudioRequest, EngineInfo, EngineRequest, GenerateRequest
from stapes.engine.startup.loader import load_engine
from stapes.engine.stepper import run_trial
from stapes.engine.transducer.search import TdtSearch
from stapes.engine.transducer.stepper import TransducerStepper
from stapes.models.files import ModelFiles
from stapes.models.interfaces import PromptContext, is_transducer
from stapes.models.parakeet.heads import ParakeetCtc, ParakeetTdt
from stapes.models.prompt import Audio
from stapes.models.registry import open_family
from stapes.models.whisper.model import Whisper
from stapes.ops.traced import OPERATIONS
from stapes.speech.recognizers.decoder import find_pauses
from stapes.utils.native import chosen_kernels
from stapes.utils.resources import default_threads

_ENCODER, _DECODER = "Features, and the encoder's Python", "The decoder's Python"


class Clock:
    """Each stage's own seconds, without those of the stages within it, and the least that they could be."""

    def __init__(self) -> None:
        self.spent: Counter[str] = Counter()
        self.least: Counter[str] = Counter()
        self.stage, self._since = "", 0.0

    def switch(self, stage: str) -> str:
        left, now = self.stage, time.perf_counter()
        self.spent[left] += now - self._since
        self.stage, self._since = stage, now
        return left

    def timed(self, stage: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            left = self.switch(stage)
            result = work(*arguments)
            self.switch(left)
            return result

        return run


class TimedKernels:
    """A call needs at least the time of its arithmetic, and that of reading its weights or pages."""

    def __init__(self, clock: Clock, peak: Peak) -> None:
        self._clock, self._peak, self._kernels = clock, peak, chosen_kernels()

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._kernels, name)
        if name not in OPERATIONS:
            return found
        clock = self._clock

        def run(*arguments: Any) -> None:
            left = clock.switch("")
            stage, least = self._describe(name, arguments, in_decoder=left == _DECODER)
            clock.least[stage] += least
            clock.switch(stage)
            found(*arguments)
            clock.switch(left)

        setattr(self, name, run)
        return run

    def _describe(self, name: str, arguments: tuple[Any, ...], *, in_decoder: bool) -> tuple[str, float]:
        peak, operations = self._peak, OPERATIONS[name](*arguments)
        if name in ("int8_linear", "float_linear"):
            rate, weights = (
                (peak.int8, arguments[2]) if name == "int8_linear" else (peak.float32, arguments[1])
            )
            stage = f"{'Decoder' if in_decoder else 'Encoder'} products, {name.partition('_')[0]}"
            return stage, max(operations / rate, weights.nbytes / peak.memory)
        if name == "attention":
            # In int8, the scores are half of the operations and go twice as fast.
            return "Encoder attention", operations / peak.int16 * (0.75 if arguments[-2] == 8 else 1)
        if name == "relative_attention":
            return "Encoder attention", operations / peak.float32
        if name in ("halve", "halve_twice", "gated_depthwise"):
            return "Depthwise convolutions", operations / peak.float32
        if name == "lstm_cell":
            return _DECODER, 0
        if name == "paged_attention":
            q, cache, _, starts, lengths, *_ = arguments
            # A prompt's rows share their pages.
            positions = sum(dict(zip(starts.tolist(), lengths.tolist(), strict=True)).values())
            read = 2 * positions * q.shape[1] * cache.element_size()
            return "Decoder attention", max(operations / peak.float32, read / peak.memory)
        return ("Writing keys and values" if name == "write_cache" else "Around oneDNN's products"), 0


@contextmanager
def instrumented(clock: Clock, peak: Peak) -> Iterator[None]:
    stages = [
        (DecoderStepper, "step", "Scheduling and building the batch"),
        (Whisper, "encode", _ENCODER),
        (Whisper, "store_audio", _ENCODER),
        (Whisper, "forward", _DECODER),
        (model_runner._Launched, "__init__", "Sampling"),
        (model_runner.ModelRunner, "token_times", "Word times"),
        (TransducerStepper, "step", "Scheduling and building the batch"),
        (ParakeetTdt, "encode", _ENCODER),
        (ParakeetCtc, "encode", _ENCODER),
        (TdtSearch, "advance", _DECODER),
    ]
    with ExitStack() as stack:
        stack.enter_context(patch("stapes.ops.select.chosen_kernels", return_value=TimedKernels(clock, peak)))
        for owner, name, stage in stages:
            stack.enter_context(patch.object(owner, name, clock.timed(stage, getattr(owner, name))))
        yield


def requests_for(model: str, files: list[Path], info: EngineInfo, clock: Clock) -> list[EngineRequest]:
    family, clips = open_family(ModelFiles(model)), []
    for file in files:
        with clock.timed("Reading audio and finding speech, on one core", decode)(file) as recording:
            chunk = AudioChunk.whole(recording)
            pauses = find_pauses(chunk) if info.constant_layers else None
            clips.append(Audio(chunk.samples().tobytes(), info.fold, pauses))
    if is_transducer(family):
        return [AudioRequest(audio) for audio in clips]
    prompts = family.prompts()
    assert prompts is not None
    return [
        GenerateRequest(
            prompts.build(audio, "transcribe", ["en"], PromptContext()),
            max_tokens=224,
            stop_tokens=prompts.stop_tokens,
            suppressed=prompts.suppressed,
            suppressed_first=prompts.suppressed_first,
            timed=True,
        )
        for audio in clips
    ]


def format_table(runs: dict[str, tuple[Counter[str], Counter[str]]], clips: int) -> str:
    header = ["Stage", *(cell for name in runs for cell in (f"{name}: ms per clip", "Share", "Of the peak"))]
    lines = [header, ["---", *["---:"] * 3 * len(runs)]]
    stages = [stage for stage, _ in next(iter(runs.values()))[0].most_common()]
    for name, members in [*((stage, [stage]) for stage in stages), ("All", stages)]:
        lines.append([name])
        for spent, least in runs.values():
            own, bound = (sum(seconds[stage] for stage in members) for seconds in (spent, least))
            reached = f"{bound / own:.0%}" if bound else ""
            lines[-1] += [f"{1000 * own / clips:.1f}", f"{own / spent.total():.0%}", reached]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="JSON Lines with English clips of up to 30 s")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--fold", default="auto")
    parser.add_argument("--limit", type=int, metavar="N", help="use only the first N clips")
    options = parser.parse_args()
    files = [clip.audio for clip in load_manifest(options.manifest)[: options.limit]]
    clock, peak, runs = Clock(), measure_peak(default_threads()), {}
    with instrumented(clock, peak):
        settings = make_settings(model=options.model, dtype=options.dtype, fold=options.fold)
        engine, ready = load_engine(settings, serving=True)
        for name, size in {"All at once": len(files), "One by one": 1}.items():
            clock.spent, clock.least = Counter(), Counter()
            requests = requests_for(options.model, files, ready, clock)
            for first in range(0, len(requests), size):
                run_trial(engine, requests[first : first + size])
            del clock.spent[""]
            runs[name] = clock.spent, clock.least
    print(
        "Peak, in G a second:", ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in peak._asdict().items())
    )
    print(format_table(runs, len(files)))


if __name__ == "__main__":
    main()
