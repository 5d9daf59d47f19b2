"""A real Whisper checkpoint's English text on a GPU, beside the CPU's from the same weights."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from benchmarks.gpu.models import Clip
from benchmarks.gpu.ours import free_memory, run_all
from stapes.config.engine import EngineSettings
from stapes.engine.messages import EngineOutput, GenerateRequest
from stapes.engine.startup.loader import load_engine
from stapes.models.files import ModelFiles
from stapes.models.interfaces import PromptContext, SpeechPrompts
from stapes.models.prompt import Audio
from stapes.models.registry import open_family

# In 16 bits a near tie may go the other way, which changes a word or two.
MAX_WORDS_CHANGED = 0.02
MAX_TIMES_MOVED = 0.05
_SAME_TIME_SAMPLES = 320  # one row of the encoder


def _request(prompts: SpeechPrompts, clip: Clip) -> GenerateRequest:
    return GenerateRequest(
        prompts.build(Audio(clip.tobytes(), fold=True), "transcribe", ["en"], PromptContext()),
        max_tokens=200,
        stop_tokens=prompts.stop_tokens,
        suppressed=prompts.suppressed,
        suppressed_first=prompts.suppressed_first,
        timed=True,
        tokens_per_report=200,
    )


def _words(prompts: SpeechPrompts, answer: EngineOutput) -> list[bytes]:
    return b"".join(map(prompts.token_bytes, answer.tokens)).split()


def words_changed(prompts: SpeechPrompts, found: list[EngineOutput], wanted: list[EngineOutput]) -> float:
    changed = total = 0
    for own, exact in zip(found, wanted, strict=True):
        ours, theirs = _words(prompts, own), _words(prompts, exact)
        same = sum(block.size for block in SequenceMatcher(None, ours, theirs, False).get_matching_blocks())
        changed += max(len(ours), len(theirs)) - same
        total += len(theirs)
    return changed / total


def times_moved(found: list[EngineOutput], wanted: list[EngineOutput]) -> float:
    """The share of tokens that begin elsewhere, in the clips whose text is the same."""
    shifts = [
        start - exact_start
        for own, exact in zip(found, wanted, strict=True)
        if own.tokens == exact.tokens
        for (start, _), (exact_start, _) in zip(own.spans, exact.spans, strict=True)
    ]
    return float(np.mean(np.abs(shifts) > _SAME_TIME_SAMPLES)) if shifts else 1.0


def check_text(model: str, clips: list[Clip], device: str) -> Iterator[tuple[str, float, float]]:
    """What was checked, its error and its limit."""
    prompts = open_family(ModelFiles(model)).prompts()
    requests = [_request(prompts, clip) for clip in clips]

    def start(**settings: Any) -> Any:
        free_memory()
        return load_engine(EngineSettings(model=model, fold="on", max_num_seqs=16, **settings))[0]

    wanted = run_all(start(device="cpu", dtype="float32"), requests)
    for graphs in ("with", "without"):
        engine = start(device=device, enforce_eager=graphs == "without", kv_cache_memory_bytes=1 << 32)
        ways = {
            "alone": [run_all(engine, [request])[0] for request in requests],
            "batched": run_all(engine, requests),
        }
        for way, found in ways.items():
            name = f"{way}, {graphs} graphs"
            yield f"words changed, {name}", words_changed(prompts, found, wanted), MAX_WORDS_CHANGED
            yield f"times moved, {name}", times_moved(found, wanted), MAX_TIMES_MOVED
