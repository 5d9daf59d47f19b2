"""Every word once, in order and at its time, whatever the decoder leaves out."""

import asyncio
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes.audio.chunking import AudioChunk, cut_at_pauses
from stapes.models.interfaces import PromptContext
from stapes.speech.options import make_options
from stapes.speech.recognizers.base import Group, Language
from stapes.speech.transcript_builder import TranscriptBuilder
from stapes.speech.transcription.bulk import BulkTranscriber
from stapes.speech.window import WindowTask, decode_window
from tests.audio.media import marked
from tests.speech.scripted import Heard, clock, counted, name_of, transcribe

both_ways = pytest.mark.parametrize("streamed", [False, True])


@pytest.mark.parametrize("seconds", [30, 30 + 1 / 16000, 35, 400])
def test_every_sample_is_heard_once_and_text_comes_in_order(run, seconds):
    result = run(audio=seconds)
    assert np.array_equal(
        np.concatenate([heard.timeline for heard in result.heard]), np.arange(round(seconds * 16000))
    )
    assert (result.text, result.warnings, result.skipped) == (counted((0, seconds)), [], [])
    assert (len(result.heard) == 1) == (seconds == 30)


@both_ways
@pytest.mark.parametrize("task", ["transcribe", "translate"])
def test_an_early_stop_is_continued(run, streamed, task):
    result = run(
        lambda heard: heard.words(lambda at: at < heard.start + 21), 29, streamed=streamed, task=task
    )
    assert (result.text, result.warnings) == (counted((0, 29)), [])
    assert [round(heard.start) for heard in result.heard] == [0, 21]
    assert result.words[-1].start == pytest.approx(28.5, abs=0.01)


@both_ways
def test_running_out_of_tokens_is_continued(run, streamed):
    result = run(audio=29, streamed=streamed, engine={"max_model_len": 40})
    assert (result.text, result.warnings, result.finish_reason) == (counted((0, 29)), [], "stop")


@pytest.mark.parametrize("passed_over", [(0, 6), (10, 16)])
def test_a_sentence_that_is_passed_over_is_recovered(run, passed_over):
    def script(heard):
        if len(heard.timeline) < 24 * 16000:
            return heard.words()
        words = heard.words(lambda at: not passed_over[0] < at < passed_over[1])
        return [(words[0][0], 0, words[0][2]), *words[1:]]  # Alignment always begins at the start.

    result = run(script, 25)
    assert (result.text, result.warnings) == (counted((0, 25)), [])


def test_speech_that_was_passed_over_is_heard_again_with_no_pause_folded(run):
    result = run(
        lambda heard: heard.words(lambda at: at < heard.start + 11), 19, engine={"constant_layers": 1}
    )
    assert [(heard.fold, heard.request.prompt[0].pauses is None) for heard in result.heard] == [
        (True, False),
        (True, True),
    ]


def test_a_loop_in_speech_that_was_passed_over_is_retried_without_folding(run):
    def script(heard):
        if heard.start and heard.fold:
            return " wooden" * 60
        return heard.words(lambda at: at < heard.start + 11)

    result = run(script, 19)
    assert (result.text, result.warnings) == (counted((0, 19)), [])
    assert [heard.fold for heard in result.heard] == [True, True, False]


@pytest.mark.parametrize(("task", "is_kept"), [("translate", True), ("transcribe", False)])
def test_an_unsure_sentence_for_a_gap_is_kept_only_in_a_translation(run, task, is_kept):
    result = run(
        lambda heard: " Who??? Me???" if heard.start else heard.words(lambda at: at < 11), 14, task=task
    )
    assert result.text.endswith("Who??? Me???") == is_kept
    assert ("unsure of its words" if is_kept else "words may be missing") in result.warnings[0]


@both_ways
def test_speech_that_never_gets_words_is_declared(run, streamed):
    result = run(lambda heard: heard.words(lambda at: at < 21), 29, streamed=streamed)
    assert result.text == counted((0, 21))
    [warning] = result.warnings
    assert re.match(r"(20.9|21.[01]) s to 29.0 s: there is more speech than text", warning)


@pytest.mark.parametrize(
    ("detector", "answer", "accepted"),
    [(1.0, " Mumble, mumble?", True), (1.0, " Mumble? Mumble?", False), (0.8, " Mumble, mumble?", False)],
)
def test_a_gap_needs_surer_text_the_less_clear_its_speech_is(run, detector, answer, accepted):
    recording = clock(23)
    recording.speech[0, 20 * 16000 // 512 :] = round(255 * detector)
    result = run(lambda heard: answer if heard.start else heard.words(lambda at: at < 21), recording)
    assert result.text == counted((0, 21)) + (answer if accepted else "")
    assert (len(result.heard), len(result.warnings)) == (2, 0 if accepted else 1)


def test_a_gap_needs_surer_text_if_the_model_doubts_that_it_is_speech(run):
    def script(heard):
        return " Mumble, mumble?" if heard.start else heard.words(lambda at: at < 21)

    result = run(script, 23, engine={"no_speech": 0.25})
    assert (result.text, len(result.warnings)) == (counted((0, 21)), 1)


def test_a_number_that_is_said_digit_by_digit_is_not_heard_again(run):
    def script(heard):
        if heard.start:
            return " 00"
        return [*heard.words(lambda at: at < 5), (" 500", 80000, 86000)]

    result = run(script, 7.5)
    assert (result.text, result.warnings) == (f"{counted((0, 5))} 500", [])


@pytest.mark.parametrize("answer", ["", " Bye."])
def test_a_window_that_gives_next_to_nothing_is_heard_in_halves(run, answer):
    result = run(lambda heard: answer if len(heard.timeline) > 20 * 16000 else heard.words(), 29)
    assert (result.text, result.warnings) == (counted((0, 29)), [])


def test_halves_must_be_convincing_too(run):
    result = run(lambda heard: " Bye." if len(heard.timeline) > 20 * 16000 else " Mumble? Mumble?", 29)
    assert (result.text, len(result.warnings)) == ("Bye.", 1)


def test_a_word_that_a_splice_cuts_in_two_comes_once(run):
    def script(heard):
        if not heard.start:
            return heard.words(lambda at: at < 21)
        first, *others = heard.words()
        return [(name_of(41), 0, 800), (first[0], 800, first[2]), *others]

    assert run(script, 29).text == counted((0, 29))


def test_speech_that_a_prompt_hides_is_heard_without_it(run):
    result = run(lambda heard: heard.words(lambda at: at < 21 or not heard.context), 29, prompt="Unrelated.")
    assert result.text == counted((0, 29))
    assert ["without the prompt" in warning for warning in result.warnings] == [True]


def test_a_gap_behind_streamed_text_is_declared(run):
    result = run(lambda heard: heard.words(lambda at: not 10 < at < 16), 25, streamed=True)
    assert result.text == counted((0, 10), (16, 25))
    [warning] = result.warnings
    assert re.match(r"9.[4-7] s to 1[67].\d s: there is more speech than text", warning)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 29 * 16000)), min_size=1), st.booleans())
def test_any_times_at_all_end_in_bounded_work(run, words, streamed):
    def script(heard):
        starts = sorted(min(start, len(heard.timeline)) for _, start in words)
        return [
            (" " + "ab?"[length % 3] * length, start, start)
            for (length, _), start in zip(words, starts, strict=True)
        ]

    assert len(run(script, 29, streamed=streamed).heard) < 120


def test_the_callers_token_limit_is_declared_and_not_continued(run):
    result = run(max_completion_tokens=6)
    assert (result.text, result.finish_reason, len(result.heard)) == (counted((0, 1)), "length", 1)
    assert result.warnings == ["0.0 s to 5.0 s: the text was cut off at max_completion_tokens (6)"]


def test_long_pauses_are_skipped_visibly_and_times_stay_on_the_original_timeline(run):
    speech = [(4, 8), (13, 16), (100, 140)]
    result = run(audio=clock(150, speech))
    assert result.text == counted(*speech)
    assert [time for gap in result.skipped for time in (gap.start, gap.end)] == pytest.approx(
        [0, 3.6, 8.4, 12.6, 16.4, 99.6, 140.4, 150], abs=0.02
    )
    assert result.warnings == [
        "0.0 s to 3.6 s, 8.4 s to 12.6 s, 16.4 s to 99.6 s and 1 more (101 s in all): "
        "loud sound was skipped, as no speech was detected in it"
    ]
    assert [time for s in result.segments[:2] for time in (s.start, s.end)] == pytest.approx(
        [4, 8, 13, 16], abs=0.1
    )
    assert result.segments[-1].end == pytest.approx(140, abs=0.01)


def test_a_pause_that_alignment_gave_to_a_word_is_taken_off_it(run):
    def script(heard):
        words = heard.words()
        return [
            (text, before[2], stop)
            for before, (text, _, stop) in zip([(0, 0, 0), *words], words, strict=False)
        ]

    result = run(script, clock(20, [(1.5, 3), (4.5, 8), (13, 16)]))
    assert [s.start for s in result.segments] == pytest.approx([1.5, 4.5, 13], abs=0.12)


def test_the_filter_can_be_turned_off(run):
    result = run(lambda _: "Faint words.", clock(10, []), vad_filter=False)
    assert (result.text, len(result.heard[0].timeline)) == ("Faint words.", 160000)
    assert result.warnings == ["0.0 s to 10.0 s: no speech was detected here, so the words may be invented"]


def test_zeros_give_nothing_even_then(run):
    result = run(lambda _: "Thank you.", marked(np.zeros(80000, np.float32), []), vad_filter=False)
    assert (result.text, result.heard, len(result.skipped)) == ("", [], 1)


@both_ways
def test_characters_stay_whole_and_chinese_windows_join_without_a_space(run, streamed):
    result = run(
        lambda _: "你好,世界".encode()[:-1],
        clock(70, []),
        streamed=streamed,
        language="zh-CN",
        vad_filter=False,
    )
    assert result.text == "你好,世" * 3
    assert [word.word for word in result.words] == ["你", "好,", "世"] * 3


def test_stored_window_results_give_the_same_transcript_without_the_audio(make):
    def script(heard):
        return heard.words(lambda at: at < heard.start + 12)  # So each window has several pieces.

    transcriber, _ = make(script, recording := clock(50))
    options, speech, english = make_options(language="en"), AudioChunk.whole(recording), Language("en")
    builder = TranscriptBuilder(options, speech, english)
    for index, chunk in enumerate(cut_at_pauses(speech, 30 * 16000)):
        task = WindowTask(
            index=index,
            chunk=chunk,
            options=options,
            context=PromptContext(),
            language=english,
            group=Group(),
        )
        stored = pickle.dumps(asyncio.run(decode_window(transcriber.recognizer, task)))
        assert b"stapes.audio" not in stored
        builder.add_window(pickle.loads(stored))
    assert builder.build("en") == asyncio.run(transcriber.transcribe(recording, options))
    assert builder.build("en").text == counted((0, 50))


def test_the_values_between_steps_are_immutable(make, monkeypatch):
    """A frozen dataclass can be hashed only if nothing in it is a list, a dict or an unfrozen dataclass."""
    values = []

    def record(owner, name):
        function = getattr(owner, name)

        async def recording_call(request, *rest):
            result = await function(request, *rest)
            values.extend([request, result])
            return result

        monkeypatch.setattr(owner, name, recording_call)

    transcriber, engine = make(Heard.words, recording := clock(40))
    record(transcriber, "run_window")
    record(transcriber.recognizer, "recognize")
    options = make_options(prompt="Notes:", hotwords="Stapes", condition_on_previous_text=True)
    deltas, _ = transcribe(transcriber, recording, options, streamed=True)
    values += [*deltas, *(heard.request for heard in engine.heard)]
    names = {"WindowTask", "WindowResult", "RecognizeRequest", "Hypothesis", "GenerateRequest", "Delta"}
    assert {type(value).__name__ for value in set(values)} == names
    assert all(value.__dataclass_params__.frozen for value in values)


def test_closing_a_stream_stops_every_window(make):
    transcriber, engine = make(Heard.words, recording := clock(500))

    async def leave_early():
        stream = transcriber.stream(recording, make_options(language="en"))
        await anext(stream)
        running = engine.open
        await stream.aclose()
        return running

    assert asyncio.run(leave_early()) == len(engine.heard) == 8
    assert engine.open == 0


@pytest.mark.parametrize(("seconds", "together"), [(5, 4), (400, 1)])
def test_short_recordings_are_taken_in_together_and_long_ones_in_turn(make, seconds, together):
    transcriber, engine = make(Heard.words, clock(seconds))
    opened, opened_at_first_progress = [], []
    bulk = BulkTranscriber(transcriber, lambda *_: opened_at_first_progress.append(len(opened)))
    generate = engine.generate

    async def slowly(request):
        while len(opened) < together:
            await asyncio.sleep(0.001)
        if not opened_at_first_progress:
            await asyncio.sleep(0.2)  # Time for one recording too many to be opened.
        async for output in generate(request):
            yield output

    async def read():
        opened.append(clock(seconds))
        return opened[-1]

    async def all_four():
        return await asyncio.gather(*(bulk.transcribe(read, make_options(language="en")) for _ in range(4)))

    engine.generate = slowly
    assert [result.text for result in asyncio.run(all_four())] == [counted((0, seconds))] * 4
    assert opened_at_first_progress[0] == together


@pytest.mark.parametrize("vad_filter", [True, False])
def test_a_quiet_end_after_the_token_limit_is_heard_or_declared(run, vad_filter):
    def script(heard):
        return [] if heard.start else [*heard.words(), (" " + "abcdefghijklmnopqrstuvwxyz" * 3, 64000, 64001)]

    result = run(script, clock(5.5, [(0, 4)]), vad_filter=vad_filter, engine={"max_model_len": 60})
    assert result.text == counted((0, 4))
    start = result.skipped[-1].start if vad_filter else result.heard[-1].start
    assert start == pytest.approx(4, abs=0.2)


def test_many_long_recordings_hold_only_so_many_windows_at_once(make):
    max_open = 0

    def script(heard):
        nonlocal max_open
        max_open = max(max_open, engine.open)
        return heard.words()

    async def all_at_once():
        options = make_options(language="en")
        return await asyncio.gather(*(transcriber.transcribe(recording, options) for _ in range(6)))

    transcriber, engine = make(script, recording := clock(70))
    engine.info = replace(engine.info, max_num_seqs=2)
    assert {transcript.text for transcript in asyncio.run(all_at_once())} == {counted((0, 70))}
    assert max_open == 4
