from itertools import combinations_with_replacement, pairwise

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

from stapes.audio.decode import decode
from stapes.models.files import ModelFiles
from stapes.models.whisper.alignment import alignment_heads, best_spans
from stapes.models.whisper.config import WhisperConfig
from tests.shared_speech import manifest, needs_speech
from tests.spoken import KEYS, RIVER, TRAIN


def best_total(scores, token=0, first_row=0):
    """The plain twin of `best_spans`: it tries every run of rows for every token."""
    if token == len(scores):
        return 0
    runs = combinations_with_replacement(range(first_row, scores.shape[1]), 2)
    return max(scores[token, a : b + 1].sum() + best_total(scores, token + 1, b) for a, b in runs)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (5, 1), (3, 8), (5, 4)])
@pytest.mark.parametrize("seed", range(4))
def test_the_spans_are_the_best_of_all(shape, seed):
    scores = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    spans = best_spans(scores)
    bounds = [bound for span in spans for bound in span]
    assert bounds == sorted(bounds)
    # A run that ends where the next starts may have shared that row with it.
    next_starts = [start for start, _ in spans[1:]] + [None]
    total = sum(
        max(row[start:end].sum() for end in {stop, stop + (stop == next_start)} if end > start)
        for row, (start, stop), next_start in zip(scores, spans, next_starts, strict=True)
    )
    assert total == pytest.approx(best_total(scores), abs=1e-5)


def test_rows_that_no_token_attends_to_belong_to_none():
    scores = np.full((2, 30), -1, np.float32)
    scores[0, 5:9] = scores[1, 20:23] = 1
    assert best_spans(scores) == [(5, 9), (20, 23)]


@pytest.mark.parametrize("listed", [None, [], [[7, 0]], [[0, 1], [25, 3]], "none", [[0]]])
def test_heads_that_the_checkpoint_lacks_give_way_to_the_upper_layers(listed):
    config = WhisperConfig(300, 64, 2, 2, 64, 2, 2, 64)
    assert alignment_heads(config, listed) == [(1, 0), (1, 1)]
    assert alignment_heads(config, [[1, 0], [0, 1]]) == [(0, 1), (1, 0)]


def assert_starts_agree(tiny, paths):
    model = WhisperForConditionalGeneration.from_pretrained(
        ModelFiles("openai/whisper-tiny").require("config.json").parent
    )
    close = []
    for path, transcript in zip(paths, tiny.transcribe(paths, language="en"), strict=True):
        with decode(path) as recording:
            inputs = WhisperFeatureExtractor()(
                recording.read(0, 480000),
                sampling_rate=16000,
                return_tensors="pt",
                return_attention_mask=True,
            )
        result = model.generate(
            **inputs, language="en", return_token_timestamps=True, return_dict_in_generate=True
        )
        if result["sequences"][0, 4:].tolist() != transcript.tokens:
            continue
        # It gives each token's end, and has no row for the first, so the second word's start means nothing.
        starts = result["token_timestamps"][0, 3:].tolist()
        pieces = [token.bytes for segment in transcript.segments for token in segment.logprobs]
        wanted = [start for start, piece in zip(starts, pieces, strict=False) if piece.startswith(b" ")]
        # It also counts a pause as part of the next word, so only words that follow another at once compare.
        close += [
            abs(word.start - start) <= 0.2
            for (before, word), start in zip(pairwise(transcript.words[1:]), wanted[2:], strict=True)
            if word.start - before.end < 0.1
        ]
    assert len(close) > 30
    assert np.mean(close) >= 0.95


def test_word_starts_are_transformers_on_the_probe_speech(tiny):
    assert_starts_agree(tiny, [RIVER.path, KEYS.path, TRAIN.path])


@needs_speech
@pytest.mark.slow
def test_word_starts_are_transformers_on_real_speech(tiny):
    assert_starts_agree(tiny, [row["audio"] for row in manifest("librispeech/clips32.jsonl")])
