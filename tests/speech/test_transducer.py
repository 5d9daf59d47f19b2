"""A model of another kind gets every way of transcribing, through the real engine and server."""

import json
from dataclasses import replace

import numpy as np
import pytest

from stapes import InvalidRequestError, render
from stapes.speech.live import stability
from tests.server.running import post, serving_in_process
from tests.speech.checks import cues, final_answer
from tests.speech.transducer import ALPHABET, TransducerRecognizer, speak
from tests.spoken import wav_bytes

pytestmark = pytest.mark.xdist_group("recognizers")

SENTENCES = ["hotel echo lima india", ALPHABET, "golf alfa mike kilo delta lima", "papa oscar bravo charlie"]
# It is longer than a window, and has a pause that is kept, one that is skipped and another that is kept.
SAMPLES, WORDS = speak(0.5, SENTENCES[0], 1.2, SENTENCES[1], 5, SENTENCES[2], 1.2, SENTENCES[3], 0.5)
TEXT = " ".join(SENTENCES)
# A chunk may begin anywhere within one of the model's frames of 0.02 s.
TIME_ERROR = 0.021


@pytest.fixture(scope="module")
def llm(shared_llm, transducer):
    return shared_llm(transducer)


@pytest.fixture
def requests(monkeypatch):
    """The requests that reach the recognizer."""
    seen, recognize = [], TransducerRecognizer.recognize

    def record(self, request, on_partial=None):
        seen.append(request)
        return recognize(self, request, on_partial)

    monkeypatch.setattr(TransducerRecognizer, "recognize", record)
    return seen


def assert_right_words_and_times(transcript):
    assert (transcript.text, transcript.language, transcript.timed) == (TEXT, "en", True)
    found = np.array([(word.start, word.end) for word in transcript.words])
    assert found == pytest.approx(np.array([times for _, *times in WORDS]), abs=TIME_ERROR)
    assert [segment.text.strip() for segment in transcript.segments] == SENTENCES
    assert [warning for warning in transcript.warnings if "skipped" not in warning] == []


def test_a_file_is_cut_into_its_windows_and_words_keep_the_pauses_between_them(llm, requests):
    transcript = llm.transcribe(SAMPLES, language="en", temperature=0, seed=3, top_k=-1)
    assert_right_words_and_times(transcript)
    assert len(transcript.skipped) == 1
    assert len(requests) == 2


@pytest.mark.parametrize("name", ["srt", "vtt"])
def test_cues_begin_and_end_with_their_words(llm, name):
    remaining = list(WORDS)
    for start, end, text in cues(render(llm.transcribe(SAMPLES), name)):
        own, remaining = remaining[: len(text.split())], remaining[len(text.split()) :]
        assert text.split() == [word for word, *_ in own]
        assert (start / 1000, end / 1000) == pytest.approx((own[0][1], own[-1][2]), abs=TIME_ERROR)
    assert remaining == []


def test_live_text_is_committed_as_it_comes_and_passed_back_as_the_prefix(llm, requests):
    answers = list(llm.streaming_generate(SAMPLES, chunk_ms=500))
    assert_right_words_and_times(final_answer(answers)["transcript"])
    assert all(TEXT.startswith(answer["text"]) for answer in answers)
    delays = [a["audio_duration_ms"] / 1000 - word.end for a in answers for word in a["words"]]
    assert np.median(delays) < 1.2
    assert any(request.prefix and request.draft for request in requests)
    assert max(request.chunk.seconds for request in requests) < 9  # Committed audio was let go.


def test_a_model_that_never_guesses_ahead_has_its_words_committed_sooner(llm, monkeypatch):
    def mean_delay():
        answers = list(llm.streaming_generate(SAMPLES, chunk_ms=500))
        assert_right_words_and_times(final_answer(answers)["transcript"])
        return np.mean([a["audio_duration_ms"] / 1000 - word.end for a in answers for word in a["words"]])

    # Longer than a chunk, so that the difference cannot hide between two passes.
    monkeypatch.setattr(stability, "COMMITS", replace(stability.COMMITS, certain_seconds=0.8))
    recognizer, careful = llm._transcriber.recognizer, mean_delay()
    monkeypatch.setattr(recognizer, "capabilities", replace(recognizer.capabilities, guesses_ahead=False))
    assert mean_delay() < careful - 0.1


def test_the_server_gives_plain_replies_streams_and_subtitles(llm, transducer, tmp_path):
    audio, transcript = wav_bytes(SAMPLES), llm.transcribe(SAMPLES)
    with serving_in_process(tmp_path, transducer) as server:
        assert post(server, audio).json()["text"] == TEXT
        assert post(server, audio, response_format="srt").text == render(transcript, "srt")
        stream = post(server, audio, stream="true").text
        refusal = post(server, audio, prompt="Hello.")
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]
    deltas = [event["delta"] for event in events if event.get("delta")]
    assert ("".join(deltas), len(deltas)) == (TEXT, len(WORDS))
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "prompt")


def test_channels_are_told_apart(llm):
    left, _ = speak("hotel echo lima india", 2.4)
    right, _ = speak(2.4, "papa oscar bravo charlie")
    transcript = llm.transcribe(np.stack([left, right]), channels="separate")
    assert render(transcript, "text") == f"Channel 0: {SENTENCES[0]}\nChannel 1: {SENTENCES[3]}\n"


def test_speech_that_it_passes_over_is_decoded_again(llm, monkeypatch):
    recognize = TransducerRecognizer.recognize

    async def stop_early(self, request, on_partial=None):
        hypothesis = await recognize(self, request, on_partial)
        return hypothesis.part(0, 10)

    monkeypatch.setattr(TransducerRecognizer, "recognize", stop_early)
    transcript = llm.transcribe(speak(ALPHABET)[0])
    assert (transcript.text, transcript.warnings) == (ALPHABET, [])


def test_unsure_text_is_declared_and_not_retried_at_a_temperature(llm, monkeypatch):
    recognize, temperatures = TransducerRecognizer.recognize, []

    async def unsure(self, request, on_partial=None):
        temperatures.append(request.temperature)
        hypothesis = await recognize(self, request, on_partial)
        return replace(hypothesis, tokens=tuple(token._replace(logprob=-3) for token in hypothesis.tokens))

    monkeypatch.setattr(TransducerRecognizer, "recognize", unsure)
    [warning] = llm.transcribe(speak(ALPHABET)[0]).warnings
    assert "the model was unsure" in warning
    assert temperatures == [0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prompt", "Hello."),
        ("condition_on_previous_text", True),
        ("temperature", 0.5),
        ("repetition_penalty", 1.2),
        ("frequency_penalty", 0.5),
        ("presence_penalty", 0.5),
        ("beam_size", 2),
        ("task", "translate"),
        ("itn", False),
        ("language", "de"),
        ("languages", ["en", "de"]),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name_in_files_and_live(llm, name, value):
    with pytest.raises(InvalidRequestError) as in_file:
        llm.transcribe(SAMPLES, **{name: value})
    with pytest.raises(InvalidRequestError) as live:
        next(llm.streaming_generate(SAMPLES, **{name: value}))
    assert in_file.value.param == live.value.param == name


def test_it_generates_no_text(llm):
    with pytest.raises(InvalidRequestError) as refusal:
        llm.generate("Hello")
    assert refusal.value.param == "model"
