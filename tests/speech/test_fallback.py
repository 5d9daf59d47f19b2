"""Doubtful text is decoded again, noise gives none, and whatever doubt remains is declared."""

import pytest

from tests.speech.scripted import clock, counted

GOOD = "One way or another, the cat gets fed by six."
DOUBTFUL = {
    "loops": "One way " + "way " * 200,
    "is unsure": "One way ??????",
    "runs on": " ".join(map(str, range(300))),
}


def attempts(result):
    return [(heard.fold, heard.temperature) for heard in result.heard]


def test_good_text_is_decoded_once_and_folded(run):
    result = run(lambda _: f" {GOOD} ")
    assert (result.text, result.warnings, attempts(result)) == (GOOD, [], [(True, 0)])


@pytest.mark.parametrize("fault", DOUBTFUL)
def test_a_doubtful_folded_window_is_decoded_again_in_full(run, fault):
    result = run(lambda heard: DOUBTFUL[fault] if heard.fold else GOOD)
    assert (result.text, result.warnings, attempts(result)) == (GOOD, [], [(True, 0), (False, 0)])


@pytest.mark.parametrize("fault", ["loops", "is unsure"])
def test_then_at_higher_temperatures_with_a_fixed_seed_and_no_beams(run, fault):
    result = run(
        lambda heard: GOOD if heard.temperature > 0.3 else DOUBTFUL[fault], beam_size=3, temperature=0
    )
    assert (result.text, result.warnings, result.segments[0].temperature) == (GOOD, [], 0.4)
    requests = [heard.request for heard in result.heard]
    assert [(r.sampling.temperature, r.beams, r.sampling.seed) for r in requests] == [
        (0, 3, 0),
        (0, 3, 0),
        (0.2, 1, 0),
        (0.4, 1, 0),
    ]
    assert len({request.seed_key for request in requests}) == 4
    assert result.stats.fallbacks == 3


@pytest.mark.parametrize(
    ("fold", "fallback", "keys"),
    [(False, True, [0, 0, 0]), (True, True, [None, None, 0, 0]), (False, False, [None])],
)
def test_the_attempts_that_can_share_an_encoding_have_the_same_key(run, fold, fallback, keys):
    result = run(lambda _: DOUBTFUL["is unsure"], 2, fallback=fallback, engine={"fold": fold})
    assert [heard.request.retry_key for heard in result.heard] == keys


@pytest.mark.parametrize("fault", ["loops", "is unsure"])
def test_a_stream_holds_back_the_doubtful_tail_and_goes_on_from_what_it_sent(run, fault):
    result = run(lambda heard: DOUBTFUL[fault] if heard.fold else GOOD, streamed=True)
    assert result.text == GOOD
    assert 0 < len(result.heard[1].request.forced) <= len("One way ")


@pytest.mark.parametrize(("fallback", "count"), [(True, 4), (False, 2)])
def test_the_likeliest_unsure_text_is_kept_and_declared(run, fallback, count):
    result = run(lambda heard: "One way ??????" if heard.fold else "One way ????", 2, fallback=fallback)
    assert (result.text, len(result.heard)) == ("One way ????", count)
    assert result.warnings == ["0.0 s to 2.0 s: the model was unsure of its words"]


@pytest.mark.parametrize("streamed", [False, True])
def test_an_endless_loop_is_cut_declared_and_not_passed_on(run, streamed):
    def script(heard):
        return [(" It is so.", 0, 0)] * 99 if heard.start == 0 else heard.words()

    result = run(script, clock(90, [(0, 3), (30, 90)]), streamed=streamed, condition_on_previous_text=True)
    assert result.text.count("It is so.") == 1
    assert result.text.endswith(counted((31, 90)))
    assert any("repeated itself" in warning for warning in result.warnings)
    assert len(result.heard) < 25
    assert not any(b"It is" in heard.context for heard in result.heard)


def test_speech_after_a_loop_is_transcribed_without_fallback_too(run):
    def script(heard):
        return (
            heard.words() if heard.start else [(" It is so.", 0, 32000), *[(" It is so.", 32000, 32000)] * 99]
        )

    result = run(script, 25, fallback=False)
    assert result.text == "It is so. " + counted((result.heard[-1].start, 25))
    assert result.heard[-1].start < 2.5


def test_the_rest_of_a_window_of_speech_is_never_taken_for_noise(run):
    recording = clock(20, probability=0.9)
    recording.speech[0, :30] = 255
    result = run(audio=recording, engine={"no_speech": 0.9, "max_model_len": 40})
    assert (result.text, result.skipped) == (counted((0, 20)), [])


def test_words_with_no_time_to_be_said_in_are_declared(run):
    result = run(lambda heard: [*heard.words(), (" " + counted((9, 15)), 80000, 80000)])
    assert ["faster than speech" in warning for warning in result.warnings] == [True]


def test_text_for_a_gap_that_recites_its_context_is_decoded_again_without_it(run):
    def script(heard):
        if heard.start == 0:
            return heard.words(lambda seconds: seconds < 6)
        recital = [(" " + counted((0, 6)), 0, 0)] if heard.context else []
        return recital + heard.words()

    result = run(script, 10, prompt=counted((0, 6)))
    assert result.text == counted((0, 10))


def test_a_retry_that_was_streamed_is_not_given_up_for_an_earlier_one(run):
    result = run(
        lambda heard: "?? One" if heard.fold and not heard.temperature else "Two ways ????????",
        2,
        streamed=True,
    )
    assert result.text == "Two ways ????????"


def test_a_loop_that_ends_is_told_by_its_haste(run):
    result = run(lambda heard: [(" It is so.", 0, 900)] * 9 if heard.temperature == 0 else heard.words(), 25)
    assert (result.text, result.warnings) == (counted((0, 25)), [])


def test_what_was_really_said_again_and_again_is_kept(run):
    result = run(lambda _: " Please hold the line." * 5, 15)
    assert (result.text.count("Please hold the line."), len(result.heard)) == (5, 1)
    assert result.warnings == ["0.0 s to 15.0 s: the text repeats itself; check that the speaker did"]


def test_a_loop_that_the_prompt_causes_ends_without_it_and_says_so(run):
    result = run(lambda heard: DOUBTFUL["loops"] if heard.context else GOOD, prompt="way way")
    assert result.text == GOOD
    assert "without the prompt" in result.warnings[0]


@pytest.mark.parametrize("options", [{}, {"language": None}, {"hotwords": "Stapes", "language": None}])
def test_silence_never_reaches_the_model(run, options):
    result = run(lambda _: GOOD, clock(40, []), **options)
    assert (result.text, result.segments, result.duration, result.heard) == ("", [], 40, [])
    assert result.language == options.get("language", "en")
    assert result.warnings == ["0.0 s to 40.0 s: skipped, as no speech was detected there"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("detector", "no_speech", "text", "kept"),
    [
        (0.6, 0.9, "Thank you.", False),
        (0.6, 0.1, "Thank ???", False),
        (0.6, 0.1, "Thank you.", True),
        (1.0, 0.9, "Thank you.", True),
    ],
)
def test_text_is_dropped_only_if_both_detector_and_model_doubt_it(
    run, streamed, detector, no_speech, text, kept
):
    result = run(
        lambda _: text, clock(1, probability=detector), streamed=streamed, engine={"no_speech": no_speech}
    )
    assert (result.text, len(result.skipped), len(result.warnings)) == ((text, 0, 0) if kept else ("", 1, 1))


@pytest.mark.parametrize(
    ("detector", "no_speech", "text", "kept"),
    [
        (0.9, 1e-10, "?Thank you.", False),  # The first token is a guess, which the mean hides.
        (0.9, 1e-10, "?Thank you, Anna.", True),
        (0.6, 1e-10, "?Thank you, Anna.", False),
        (0.6, 1e-10, "...", False),
        (0.6, 1e-10, "Thank you.", True),
        (0.6, 1e-10, "?Thank you for the flowers.", True),
        (1.0, 1e-10, "?Thank you.", True),
        (0.6, 0.1, "?Thank you.", True),
    ],
)
def test_a_model_that_never_reports_silence_is_judged_by_its_first_token(
    run, detector, no_speech, text, kept
):
    result = run(lambda _: text, clock(1, probability=detector), engine={"no_speech": no_speech})
    assert (result.text, len(result.skipped)) == ((text, 0) if kept else ("", 1))


def test_noise_has_no_language(run):
    result = run(lambda _: "???", clock(3, probability=0.6), language=None, hotwords="Stapes")
    assert (result.text, result.language) == ("", None)
