"""A recording's language changes where the model has good evidence, and nowhere else."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from stapes.speech.language_changes import suggested_languages
from stapes.speech.options import make_options
from stapes.speech.recognizers.base import Capabilities, Hypothesis, Language, NoPrompt, Token
from stapes.speech.transcription.transcriber import Transcriber
from tests.speech.scripted import clock, transcribe

SURE = {"en": {"en": 0.98, "de": 0.001, "nl": 0.019}, "de": {"en": 0.001, "de": 0.98, "nl": 0.019}}
ACCENTED = {"en": 0.2, "de": 0.1, "nl": 0.7}


class Polyglot:
    """It hears `turns` of (start, stop, scores), and writes the language in use for each second of them."""

    capabilities = Capabilities(max_window_samples=30 * 16000, language_detection=True, skips_sentences=True)
    max_concurrency = full_batch_size = 8

    def __init__(self, turns, in_context=None, delays=(), unsure_in=()):
        self._unsure_in = unsure_in
        self._turns, self._in_context, self._delays = turns, in_context or turns, list(delays)
        self.passes = 0

    def validate(self, options):
        return []

    def prompt_builder(self, options):
        return NoPrompt()

    def can_fold(self, chunk):
        return False

    def _scores(self, chunk, turns):
        def overlap(turn):
            return sum(max(min(b / 16000, turn[1]) - max(a / 16000, turn[0]), 0) for a, b in chunk.spans)

        return max(turns, key=overlap)[2]

    async def detect_language(self, chunk, candidates, group):
        self.passes += 1
        return self._scores(chunk, self._turns)

    async def recognize(self, request, on_partial=None):
        self.passes += 1
        for _ in range(self._delays.pop() if self._delays else 0):
            await asyncio.sleep(0)
        chunk, scores = request.chunk, self._scores(request.chunk, self._in_context)
        code = request.language.code or max(scores, key=scores.get)
        starts = np.flatnonzero(chunk.is_speech)[::50] * 160
        logprob = -2 if code in self._unsure_in else -0.1
        tokens = []
        for index, at in enumerate(starts.tolist()):
            text = f" {code}{chr(97 + index % 26)}{chr(97 + index // 26)}"
            tokens.append(Token(at, text.encode(), logprob, (at, min(at + 1600, chunk.num_samples))))
        return Hypothesis.for_request(
            request,
            tokens,
            language=request.language if request.language.code else Language(code, scores[code]),
            span_languages=tuple(
                self._scores(chunk.part(*span), self._in_context) for span in request.language_spans
            ),
        )


def run(turns, *, streamed=False, options=None, **settings):
    recording = clock(turns[-1][1], [turn[:2] for turn in turns])
    model = Polyglot(turns, **settings)
    _, transcript = transcribe(
        Transcriber(model, None), recording, make_options(**options or {}), streamed=streamed
    )
    assert all(
        word.word[1:3] == segment.language for segment in transcript.segments for word in segment.words
    )
    return transcript, model.passes


def sentences(*languages):
    """Sentences of 5 s, one every 6 s."""
    return [(6 * index, 6 * index + 5, SURE[code]) for index, code in enumerate(languages)]


def language_of_each_sentence(transcript, count):
    found = [{w.word[1:3] for w in transcript.words if (w.start + 0.5) // 6 == i} for i in range(count)]
    return [" ".join(codes) for codes in found]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "spoken", ["en de de", "de en de de", "en " * 7 + "de " * 9 + "en", "en de " * 6 + "de"]
)
def test_each_sentence_is_in_its_own_language_and_the_main_one_comes_first(spoken, streamed):
    transcript, _ = run(sentences(*spoken.split()), streamed=streamed)
    assert language_of_each_sentence(transcript, len(spoken.split())) == spoken.split()
    assert (transcript.language, transcript.languages, transcript.warnings) == ("de", ["de", "en"], [])


@pytest.mark.parametrize(("seconds", "languages"), [(1.5, ["en"]), (3, ["en", "de"])])
def test_after_a_strong_accent_a_change_needs_more_speech(seconds, languages):
    accented = {"en": 0.2, "de": 0.15, "nl": 0.65}
    transcript, _ = run([(0, 5, accented), (6, 6 + seconds, SURE["de"])], unsure_in=["nl"])
    assert transcript.languages == languages


def test_a_given_language_holds_throughout():
    transcript, passes = run(sentences("en", "de", "de"), options={"language": "en"})
    assert (transcript.languages, passes) == (["en"], 1)


def test_one_language_costs_one_pass_for_each_window():
    transcript, passes = run(sentences(*["de"] * 20))
    assert transcript.languages == ["de"]
    assert passes == len({segment.seek for segment in transcript.segments}) > 3


@pytest.mark.parametrize("index", [1, 3, slice(4, 15)])
def test_an_accent_is_no_evidence(index):
    turns = sentences(*["en"] * 15)
    for each in np.atleast_1d(np.arange(15)[index]):
        turns[each] = (*turns[each][:2], ACCENTED)
    assert run(turns)[0].languages == ["en"]


@pytest.mark.parametrize(
    ("probability", "unsure_in", "wanted"),
    [(0.6, ["nl"], "en"), (0.6, [], "nl"), (0.6, ["nl", "en"], "nl"), (0.8, ["nl"], "nl")],
)
def test_doubtful_text_in_a_guessed_language_is_tried_in_the_next(probability, unsure_in, wanted):
    scores = {"nl": probability, "en": 1 - probability}
    assert run([(0, 5, scores)], unsure_in=unsure_in)[0].languages == [wanted]


def test_a_change_must_hold_when_the_audio_is_heard_alone():
    transcript, _ = run(sentences("en", "en", "en"), in_context=sentences("en", "en", "de"))
    assert transcript.languages == ["en"]


def test_the_order_in_which_windows_end_changes_nothing():
    turns = sentences(*["en"] * 5, *["de"] * 5, *["en"] * 10)
    turns[10:] = [(start, stop, {"en": 0.3, "de": 0.2, "nl": 0.5}) for start, stop, _ in turns[10:]]
    assert run(turns, delays=[0, 20, 40, 60, 80])[0] == run(turns, delays=[80, 60, 40, 20, 0])[0]


def test_a_stretch_with_no_clear_favourite_keeps_the_language_before_it():
    unclear, not_english = {"en": 0.2, "de": 0.35, "nl": 0.45}, {"en": 0.01, "de": 0.45, "nl": 0.4}
    assert suggested_languages([unclear, SURE["de"], unclear], "en") == ["en", "de", "de"]
    assert suggested_languages([not_english], "en") == ["de"]


@pytest.mark.parametrize(("alone", "languages"), [(0.9, ["en", "nl"]), (0.6, ["en"])])
def test_a_sentence_that_fails_in_the_current_language_is_tried_in_its_own(alone, languages):
    class Skipping(Polyglot):
        async def recognize(self, request, on_partial=None):
            found = await super().recognize(request)
            if request.chunk.spans[0][0] == 0:
                return replace(found, tokens=tuple(t for t in found.tokens if t.span[0] < 11.5 * 16000))
            return found if found.language.code == "nl" else replace(found, tokens=())

    turns = [*sentences("en", "en"), (12, 15, {"nl": alone, "en": 1 - alone})]
    transcriber = Transcriber(Skipping(turns), None)
    _, transcript = transcribe(transcriber, clock(15, [t[:2] for t in turns]), make_options(), streamed=False)
    assert (transcript.languages, bool(transcript.warnings)) == (languages, languages == ["en"])
