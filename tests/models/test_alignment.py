import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from stapes.audio.decode import decode
from stapes.models.files import ModelFiles
from stapes.models.whisper.alignment import alignment_heads, best_path, median_of_seven
from stapes.models.whisper.config import WhisperConfig
from tests.shared_speech import manifest, needs_speech
from tests.spoken import KEYS, RIVER, TRAIN


@pytest.mark.parametrize("columns", [4, 7, 100])
def test_the_median_is_the_plain_one(columns):
    x = torch.randn(200, columns, generator=torch.Generator().manual_seed(0))
    x = F.pad(x, (3, 3), "reflect")
    assert torch.equal(median_of_seven(x), x.unfold(1, 7, 1).median(2).values)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (12, 80), (30, 20)])
def test_the_path_is_transformers(shape):
    scores = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    rows, columns = _dynamic_time_warping(-scores.astype(np.float64))
    assert best_path(scores) == columns[np.diff(rows, prepend=-1) > 0].tolist()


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
        close += [
            abs(word.start - start) <= 0.2 for word, start in zip(transcript.words, wanted, strict=True)
        ][2:]
    assert len(close) > 30
    assert np.mean(close) >= 0.95


def test_word_starts_are_transformers_on_the_probe_speech(tiny):
    assert_starts_agree(tiny, [RIVER.path, KEYS.path, TRAIN.path])


@needs_speech
@pytest.mark.slow
def test_word_starts_are_transformers_on_real_speech(tiny):
    assert_starts_agree(tiny, [row["audio"] for row in manifest("librispeech/clips32.jsonl")])
