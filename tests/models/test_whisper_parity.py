"""The exact mode gives transformers' tokens, on real weights and real speech."""

from functools import cache

import pytest
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

from stapes.audio.decode import decode
from stapes.models.files import ModelFiles
from tests.audio.media import samples_of
from tests.shared_speech import manifest, needs_speech
from tests.spoken import DOOR, KEYS


@cache
def reference(name):
    return WhisperForConditionalGeneration.from_pretrained(ModelFiles(name).require("config.json").parent)


def assert_parity(shared_llm, name, paths, safeguards=None, **options):
    clips = []
    for path in paths:
        with decode(path) as recording:
            clips.append(recording.read(0, 480000))
    llm, model = shared_llm(name, dtype="float32", fold="off"), reference(name)
    batched = llm.transcribe(clips, vad_filter=safeguards, fallback=safeguards, **options)
    alone = [llm.transcribe(clip, vad_filter=safeguards, fallback=safeguards, **options) for clip in clips]

    for clip, *results in zip(clips, batched, alone, strict=True):
        mel = WhisperFeatureExtractor()(clip, sampling_rate=16000, return_tensors="pt").input_features
        wanted = model.generate(
            mel, return_dict_in_generate=True, **{"task": "transcribe", **options}
        ).sequences[0]
        language = model.generation_config.lang_to_id[f"<|{results[0].language}|>"]
        assert [[language, *result.tokens] for result in results] == [[wanted[1], *wanted[4:].tolist()]] * 2


def test_on_the_probe_speech(shared_llm):
    assert_parity(shared_llm, "openai/whisper-tiny", [DOOR.path, KEYS.path])


@needs_speech
@pytest.mark.parametrize("size", ["tiny", pytest.param("base", marks=pytest.mark.slow)])
@pytest.mark.parametrize("count", [5, pytest.param(32, marks=pytest.mark.slow)])
def test_on_english(shared_llm, size, count):
    rows = manifest("librispeech/clips32.jsonl")[:count]
    assert_parity(shared_llm, f"openai/whisper-{size}", [row["audio"] for row in rows], language="en")


@needs_speech
@pytest.mark.parametrize("task", ["transcribe", "translate"])
@pytest.mark.slow
def test_with_the_language_detected(shared_llm, task):
    by_language = {row["language"]: row["audio"] for row in manifest("multilingual/manifest.jsonl")}
    paths = [by_language[code] for code in ("de", "es", "ja", "zh")]
    # These have long pauses and unsure text, and the reference neither skips nor retries.
    assert_parity(shared_llm, "openai/whisper-tiny", paths, safeguards=False, task=task)


@needs_speech
@pytest.mark.slow
def test_beam_search_finds_what_transformers_finds(shared_llm):
    name, paths = "openai/whisper-tiny", [row["audio"] for row in manifest("librispeech/other.jsonl")[:4]]
    llm, model = shared_llm(name, dtype="float32", fold="off"), reference(name)
    greedy, searched = (llm.transcribe(paths, language="en", beam_size=width) for width in (1, 4))
    for path, found in zip(paths, searched, strict=True):
        mel = WhisperFeatureExtractor()(
            samples_of(decode(path)), sampling_rate=16000, return_tensors="pt"
        ).input_features
        wanted = model.generate(
            mel,
            language="en",
            num_beams=4,
            early_stopping=True,
            renormalize_logits=True,
            return_dict_in_generate=True,
        )
        assert found.tokens == wanted.sequences[0, 4:].tolist()
    assert [result.tokens for result in greedy] != [result.tokens for result in searched]
