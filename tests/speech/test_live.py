"""A live session on a scripted engine, which says a word for every half second that it is given."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes import InvalidRequestError
from stapes.speech.live.events import SpeechStarted, SpeechStopped, Update, UtteranceEnded
from stapes.speech.live.options import make_live_options
from stapes.speech.live.session import LiveSession
from tests.speech.scripted import Heard, assert_words_in_order, clock, counted


@pytest.fixture(scope="module")
def live(make):
    """Feeds a recording in frames, and checks what must hold for any session."""

    def live(script=Heard.words, audio=5, *, frame=1600, untimed=False, **options):
        recording = clock(audio) if isinstance(audio, int | float) else audio
        transcriber, engine = make(script, recording)
        marks = iter(recording.speech[0])
        engine.timed = not untimed

        async def main():
            session = await LiveSession.open(transcriber, make_live_options(**{"language": "en", **options}))
            events = []
            for start in range(0, recording.num_samples, frame):
                session.feed(recording.read(start, start + frame))
                events += [(session.seconds, event) async for event in session.catch_up()]
            events += [(session.seconds, event) async for event in session.flush()]
            return events, await session.take_transcript()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "stapes.audio.growing.speech_at_level", lambda frames, *_: [next(marks) for _ in frames]
            )
            events, transcript = asyncio.run(main())
        updates = [(now, event) for now, event in events if isinstance(event, Update)]
        assert "".join(update.text for _, update in updates).lstrip() == transcript.text
        assert [word for _, update in updates for word in update.words] == transcript.words
        assert_words_in_order(transcript, recording.duration)
        assert engine.open == 0
        delays = [now - word.end for now, update in updates for word in update.words]
        return SimpleNamespace(
            events=events, updates=updates, delays=delays, heard=engine.heard, **vars(transcript)
        )

    return live


@settings(max_examples=12)
@given(st.sampled_from([333, 1600, 16001, 200_000, 10**7]), st.integers(100, 3000), st.booleans())
def test_each_word_of_unbroken_speech_comes_once_whatever_the_frames(live, frame, chunk_ms, untimed):
    result = live(audio=45, frame=frame, chunk_ms=chunk_ms, untimed=untimed)
    assert (result.text, result.timed, result.warnings) == (counted((0, 45)), not untimed, [])


def test_words_come_soon_with_their_times_and_a_tail_after_them(live):
    result = live(audio=20)
    assert [word.start for segment in result.segments for word in segment.words] == pytest.approx(
        np.arange(0, 20, 0.5), abs=0.13
    )
    assert 0.4 <= np.median(result.delays) <= 1.1
    said = ""
    for now, update in result.updates[1:-1]:
        said += update.text
        assert counted((0, now + 0.5)).startswith(said + update.tail)
        assert update.tail


def test_each_pass_is_short_and_checks_the_last_one_as_its_draft(live):
    heard = live(audio=90).heard
    assert max(len(each.timeline) for each in heard) < 10 * 16000
    assert all(each.request.draft and each.request.forced for each in heard[4:])
    assert max(len(each.context) + len(each.request.forced) for each in heard) < 120


def test_pauses_end_utterances_and_long_ones_are_declared(live):
    speech = [(3, 6), (7, 9), (40, 42)]
    result = live(audio=clock(42, speech))
    assert result.text == counted(*speech)
    edges = [event.time for _, event in result.events if isinstance(event, SpeechStarted | SpeechStopped)]
    assert edges == pytest.approx([2.6, 6.4, 6.6, 9.4, 39.6, 42], abs=0.04)
    assert [now for now, event in result.events if isinstance(event, UtteranceEnded)] == pytest.approx(
        [6.7, 9.7, 42], abs=0.11
    )
    assert result.warnings == [
        "0.0 s to 2.6 s, 9.4 s to 39.6 s: loud sound was skipped, as no speech was detected in it"
    ]
    assert sum(each.timeline[-1] > 10 * 16000 > each.timeline[0] for each in result.heard) == 0


def test_without_the_filter_the_model_hears_every_sample(live):
    heard = live(audio=clock(30, [(20, 22)]), vad_filter=False).heard
    assert len(np.unique(np.concatenate([each.timeline for each in heard]))) == 30 * 16000


def test_a_word_that_changes_is_not_committed_until_it_settles(live):
    def script(heard):
        *sure, (_, start, stop) = heard.words() or [("", 0, 0)]
        is_over = heard.timeline[-1] >= 6 * 16000 - 1
        return heard.words() if is_over else [*sure, (" wrong", start, stop), (" too", stop, stop)]

    result = live(script, 6, chunk_ms=500)  # as long as a word, so that each pass hears another last one
    assert result.text == counted((0, 6))
    assert any("wrong" in update.tail for _, update in result.updates)


@pytest.mark.parametrize("fault", ["stops early", "loops"])
def test_a_model_that_goes_wrong_after_forced_words_loses_none(live, fault):
    def script(heard):
        if heard.request.forced and heard.start < 4:
            before = heard.words(lambda seconds: seconds < 4)
            if fault == "loops" and heard.timeline[-1] > 6 * 16000:
                return before + [(" la", before[-1][2], before[-1][2])] * 200
            return before
        return heard.words()

    assert live(script, 14).text == counted((0, 14))


def test_speech_that_never_gets_words_is_declared(live):
    result = live(lambda heard: [], 20)
    assert result.text == ""
    spans = [[float(word) for word in warning.split()[:4:3]] for warning in result.warnings]
    assert sum(stop - start for start, stop in spans) > 18


@pytest.mark.parametrize("untimed", [False, True])
@pytest.mark.parametrize("first", [0x4E00, 0x3041], ids=["han", "kana"])
def test_characters_that_span_tokens_come_whole(live, first, untimed):
    def script(heard):
        return [(chr(first + int(heard.timeline[(a + b) // 2]) // 8000), a, b) for _, a, b in heard.words()]

    result = live(script, clock(30, [(0, 14), (15, 30)]), language="zh", untimed=untimed)
    assert result.text == "".join(chr(first + n) for n in range(60) if not 28 <= n < 30)
    assert not any(set(update.tail) & {" ", "\ufffd"} for _, update in result.updates)


def test_hotwords_and_penalties_reach_every_pass(live):
    heard = live(audio=12, hotwords="Stapes", repetition_penalty=1.3, condition_on_previous_text=False).heard
    assert {(bool(each.request.boosts), each.request.sampling.repetition_penalty) for each in heard} == {
        (True, 1.3)
    }


@pytest.mark.parametrize("options", [{"channels": "separate"}, {"max_completion_tokens": 5}, {"chunk_ms": 1}])
def test_what_a_live_session_cannot_honour_is_refused(options):
    with pytest.raises(InvalidRequestError, match=next(iter(options))):
        make_live_options(**options)


@pytest.mark.parametrize("frame", [1600, 10**7])
def test_a_long_pause_within_an_utterance_is_not_decoded(live, frame):
    speech = [(0, 3), (15, 17), (40, 41)]
    result = live(audio=clock(50, speech), frame=frame, vad_silence_ms=20000)
    assert result.text == counted(*speech)
    edges = [event.time for _, event in result.events if isinstance(event, SpeechStarted | SpeechStopped)]
    assert edges == pytest.approx([0, 17.4, 39.6, 41.4], abs=0.04)
    assert not any((each.timeline == 9 * 16000).any() for each in result.heard)
    assert [round(gap.start) for gap in result.skipped] == [3, 17, 41]


@pytest.mark.parametrize("threshold", [0, 0.02, 0.35, 0.5, 0.8, 1])
def test_the_threshold_keeps_the_same_speech_in_files_and_live(live, run, threshold):
    levels = {(3, 4): 0.03, (7, 8): 0.4, (11, 12): 0.6, (15, 16): 0.9, (19, 20): 1.0}
    recording = clock(21, [])
    for span, level in levels.items():
        recording.speech |= clock(21, [span], level).speech
    expected = counted(*(span for span, level in levels.items() if level >= threshold))
    assert run(audio=recording, vad_threshold=threshold).text == expected
    assert live(audio=recording, vad_threshold=threshold).text == expected


@pytest.mark.parametrize(("murmur_start", "end"), [(2, 6), (2.2, 2)])
def test_only_unbroken_speech_goes_on_at_half_the_threshold(live, run, murmur_start, end):
    recording = clock(9, [(0, 2)])
    recording.speech |= clock(9, [(murmur_start, 6)], 0.45).speech
    options = {"audio": recording, "vad_threshold": 0.8, "vad_padding_ms": 0, "vad_silence_ms": 600}
    stops = [event.time for _, event in live(**options).events if isinstance(event, SpeechStopped)]
    assert stops == pytest.approx([end], abs=0.04)
    assert run(**options).skipped[0].start == pytest.approx(end, abs=0.04)
