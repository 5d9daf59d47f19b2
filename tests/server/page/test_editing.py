"""Correcting a transcript. The nth word of each lasts from n to n + 0.5 seconds."""

import json

import pytest
from playwright.sync_api import expect

from tests.server.page.browsing import (
    button,
    correct,
    downloaded,
    marked,
    select,
    texts,
    until,
    wait_until_played,
    wait_until_saved,
)
from tests.server.running import free_port
from tests.server.stored import JOBS, TALK, look, result, store_job, timed_words

slow = pytest.mark.slow
TEXTS = [text.replace("~", "") for _, text in TALK]


@pytest.fixture
def id(tmp_path):
    return store_job(tmp_path)


@pytest.fixture
def page(jobs, visit, id):
    return visit(jobs, id)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def saved_lines(page, server, id):
    wait_until_saved(page)
    return result(server, id, response_format="text").text.splitlines()


def test_doubtful_words_are_corrected_while_listening_and_reach_every_download(jobs, page, id):
    before = timed_words(jobs, id)
    assert marked(page, "doubtful") == ["rover", "font"]
    press(page, "F8", "Control+Shift+Comma", "Control+Shift+Comma", "Escape")
    wait_until_played(page, 5)
    page.keyboard.type("river")
    assert page.evaluate("[media.paused, media.playbackRate]") == [False, 0.5]
    assert marked(page, "doubtful") == ["font"]
    press(page, "Escape", "F8")
    until(page, "[...CSS.highlights.get('spoken')].join() == 'font'")
    page.keyboard.type("front")
    for item in ("SubRip", "WebVTT", "Table", "Text", "Text with times", "Words with times"):
        text = downloaded(page, item)[1]
        assert ("river" in text, "front" in text, "font" in text) == (True, True, False), item
    assert json.loads(text)["words"][5]["start"] == 5
    before[5], before[12] = ("river", 5, 5.5), ("front", 12, 12.5)
    assert timed_words(jobs, id) == before
    page.reload()
    expect(page.locator("#doubts")).to_have_text("0 doubtful")
    assert page.questions == []


@slow
def test_a_doubtful_word_is_accepted_and_a_recording_reopens_where_it_was_left(page):
    press(page, "F8", "F9")
    assert (marked(page, "doubtful"), page.evaluate("String(getSelection())")) == (["font"], "font")
    wait_until_saved(page)
    until(page, "media.readyState")
    page.reload()
    expect(page.locator("#position")).to_have_text("0:12")
    assert marked(page, "doubtful") == ["font"]


@slow
def test_new_words_take_the_times_of_what_they_replace(jobs, visit, tmp_path):
    page = visit(jobs, id := store_job(tmp_path))
    cases = [
        ("a b c", "a c", [("a", 0, 0.5), ("c", 2, 2.5)]),
        ("a b c", "a xx yy c", [("a", 0, 0.5), ("xx", 1, 1.25), ("yy", 1.25, 1.5), ("c", 2, 2.5)]),
        ("a b c", "a bc", [("a", 0, 0.5), ("bc", 1, 2.5)]),
        ("a b", "a x b y", [("a", 0, 0.5), ("x", 0.5, 0.9), ("b", 1, 1.5), ("y", 1.5, 1.9)]),
        ("a b", "x « A » , b ?", [("x", 0, 0), ("« A » ,", 0, 0.5), ("b ?", 1, 1.5)]),
        ("no no now", "oh no now", [("oh", 0, 0.5), ("no", 1, 1.5), ("now", 2, 2.5)]),
        (
            "我们|去|河边。",
            "我们去海边。",
            [("我们", 0, 0.5), ("去", 1, 1.5), ("海", 2, 2.167), ("边。", 2.167, 2.5)],
        ),
        ("a", " ", []),
        ("好。|5|年", "对。5年", [("对。", 0, 0.5), ("5", 1, 1.5), ("年", 2, 2.5)]),
        ("好,|OK。」|5", "对,OK。」5", [("对,", 0, 0.5), ("OK。」", 1, 1.5), ("5", 2, 2.5)]),
    ]
    retime = """async ([old, text]) => {
        const { retimed } = await import('./page/editor/timing.js');
        const words = old.split(/(?= )|\\|/).map((word, n) => ({ word, start: n, end: n + 0.5 }));
        const timed = retimed(words, text, { start: 0, end: 9 });
        return timed.map(({ word, start, end }) => [word.trim(), start, end]);
    }"""
    for old, new, wanted in cases:
        assert [tuple(word) for word in page.evaluate(retime, [old, new])] == wanted, new

    select(page, 2, "Yes, I did.")
    press(page, "Backspace")
    wait_until_saved(page)
    page.keyboard.insert_text("No,\nI did.")
    wait_until_saved(page)
    assert timed_words(jobs, id)[18:21] == [("No,", 18, 18.5), ("I", 19, 19.5), ("did.", 20, 20.5)]


@slow
def test_words_that_are_cut_and_pasted_to_the_next_speaker_keep_their_times(jobs, page, id):
    def move(source, words, target, key):
        select(page, source, words)
        press(page, "Control+x")
        texts(page).nth(target).click()
        press(page, key, "Control+v")

    before = timed_words(jobs, id)
    move(1, "The rover is cold.", 2, "Home")
    page.keyboard.type(" ")
    move(1, "Did you", 0, "End")
    press(page, *["ArrowLeft"] * len("Did you"), "Space")
    correct(page, 2, "rover", "river")
    assert saved_lines(page, jobs, id)[:3] == [
        f"Speaker A: {TEXTS[0]} Did you",
        "Speaker B: close the font door?",
        "Speaker C: The river is cold. Yes, I did.",
    ]
    assert [word[1:] for word in timed_words(jobs, id)] == [word[1:] for word in before]
    move(0, "We ", 3, "Home")  # This passes other words, so its time no longer fits.
    wait_until_saved(page)
    assert timed_words(jobs, id)[20] == ("We", 20.6, 21)
    select(page, 2, "The")
    press(page, "ArrowLeft", "Enter", "ArrowLeft")
    page.keyboard.type("So.")  # It has a new paragraph, before the words that were moved.
    wait_until_saved(page)
    assert timed_words(jobs, id)[13:15] == [("So.", 14, 14), ("The", 14, 14.5)]


@slow
def test_an_input_method_is_not_disturbed(jobs, visit, tmp_path):
    page = visit(jobs, id := store_job(tmp_path, [(None, "我们|去|~河|边。")], language="zh"))
    press(page, "F8")
    keyboard = page.context.new_cdp_session(page)
    for text in ("h", "ha", "hai"):
        keyboard.send(
            "Input.imeSetComposition", {"text": text, "selectionStart": len(text), "selectionEnd": len(text)}
        )
        wait_until_saved(page)
    keyboard.send("Input.insertText", {"text": "海"})
    assert saved_lines(page, jobs, id) == ["我们去海边。"]
    assert timed_words(jobs, id)[2] == ("海", 2, 2.5)


@slow
def test_speakers_are_reassigned_renamed_and_merged_and_all_of_it_is_undone(jobs, page, id):
    original, times = saved_lines(page, jobs, id), timed_words(jobs, id)
    select(page, 1, "The rover")
    press(page, "ArrowLeft", "Enter", "Shift+Tab", "Enter", "Enter")
    expect(page.locator(".speaker")).to_have_text([f"Speaker {letter}" for letter in "ABACA"])
    button(page, "Speakers").click()
    page.keyboard.type("Ann")
    page.get_by_label("Merge Speaker C into").select_option(label="Ann")
    button(page, "Merge").click()
    button(page, "Done").click()
    page.locator(".speaker").last.click()
    page.get_by_role("menuitem", name="New speaker").click()
    page.keyboard.type("Cy\n")
    assert saved_lines(page, jobs, id) == [
        f"Ann: {TEXTS[0]}",
        "Speaker B: Did you close the font door?",
        "Ann: The rover is cold. Yes, I did.",
        f"Cy: {TEXTS[3]}",
    ]
    select(page, 3, "Yes")
    press(page, "ArrowLeft", "Backspace")
    expect(texts(page).nth(2)).to_have_text("The rover is cold. Yes, I did.")
    edited = saved_lines(page, jobs, id)
    assert timed_words(jobs, id) == times

    press(page, *["Control+z"] * 7)
    expect(texts(page)).to_have_text(TEXTS)
    assert saved_lines(page, jobs, id) == original
    press(page, *["Control+Shift+z"] * 7)
    assert saved_lines(page, jobs, id) == edited


@slow
def test_speakers_are_added_to_a_transcript_without(jobs, visit, tmp_path):
    page = visit(jobs, id := store_job(tmp_path, [(None, "Hello there.")]))
    button(page, "Speakers").click()
    button(page, "Add speakers").click()
    page.keyboard.type("Ann\n")
    assert saved_lines(page, jobs, id) == ["Ann: Hello there."]


@slow
def test_find_and_replace(jobs, page, id):
    press(page, "Control+f")
    count, find = page.locator("#find-count"), page.get_by_label("Find", exact=True)
    for text, option, wanted in [
        (".", None, "1 of 4"),
        ("the", None, "1 of 4"),
        ("the", "Whole words", "1 of 3"),
        ("the", "Match case", "1 of 2"),
        ("(", None, "No matches"),
    ]:
        find.fill("")
        if option:
            page.get_by_label(option).check()
        find.fill(text)
        expect(count).to_have_text(wanted)
    find.fill("rover")
    page.get_by_label("Replace with").fill("$& rover")
    press(page, "Enter")
    expect(count).to_have_text("2 of 2")
    expect(texts(page).first).to_contain_text("the $& rover after")
    button(page, "Undo").click()
    page.get_by_label("Replace with").fill("river")
    button(page, "Replace all").click()
    wait_until_saved(page)
    assert [word for word in timed_words(jobs, id) if word[0] in ("river", "rover")] == [
        ("river", 5, 5.5),
        ("river", 15, 15.5),
    ]
    button(page, "Undo").click()
    expect(texts(page)).to_have_text(TEXTS)


@slow
def test_a_second_tab_merges_its_edits_and_asks_where_they_clash(jobs, visit, page, id):
    other = visit(jobs, id)
    other.route("**/jobs?*", lambda route: None)  # so that it hears of nothing until it saves

    def correct_in_both(mine, theirs):
        correct(page, *mine)
        wait_until_saved(page)
        correct(other, *theirs)

    correct_in_both((0, "rover", "river"), (1, "font", "front"))
    wait_until_saved(other)
    expect(texts(other).first).to_contain_text("river")
    for old, mine, theirs, answer, wanted in (
        ("Yes", "No", "Oh", "Take theirs", "No"),
        ("did", "do", "can", "Keep mine", "can"),
    ):
        page.evaluate("dispatchEvent(new Event('focus'))")
        expect(texts(page)).to_have_text(texts(other).all_inner_texts())
        correct_in_both((2, old, mine), (2, old, theirs))
        expect(other.get_by_role("alert").filter(has_text="another tab")).to_be_visible()
        assert mine in result(jobs, id, response_format="text").text.splitlines()[2]
        button(other, answer).click()
        assert wanted in saved_lines(other, jobs, id)[2]
    first, second, third, _ = saved_lines(other, jobs, id)
    assert ("river" in first, "front" in second, third) == (True, True, "Speaker C: No, I can.")


@slow
def test_a_save_whose_answer_is_lost_is_neither_doubled_nor_taken_for_a_clash(jobs, page, id):
    def lose_answer(route):
        route.fetch()
        route.abort()

    page.route("**/paragraphs", lose_answer, times=1)
    select(page, 0, "after")
    press(page, "ArrowLeft", "Enter")
    expect(page.locator("#save-state")).to_have_text("Not saved yet")
    page.keyboard.type("soon ")
    assert saved_lines(page, jobs, id)[0] == "Speaker A: We walked down to the rover soon after lunch."
    assert look(jobs, id)["revision"] == 2


@slow
def test_a_change_of_spaces_alone_is_sent_again_if_its_save_fails(jobs, visit, tmp_path):
    page = visit(jobs, id := store_job(tmp_path, [(None, "ไป|แล้ว|กลับ")], language="th"))
    page.route("**/paragraphs", lambda route: route.abort(), times=1)
    select(page, 0, "กลับ")
    press(page, "ArrowLeft", "Space")
    expect(page.locator("#save-state")).to_have_text("Not saved yet")
    assert saved_lines(page, jobs, id) == ["ไปแล้ว กลับ"]


@slow
def test_a_title_that_is_being_typed_outlives_a_reload(jobs, page, id):
    page.get_by_label("Title", exact=True).fill("Sunday walk")
    page.reload()
    expect(page.get_by_label("Title", exact=True)).to_have_value("Sunday walk")


@slow
def test_edits_wait_for_a_server_that_restarts_even_if_another_recording_is_opened(
    start, visit, id, tmp_path
):
    store_job(tmp_path, filename="other.wav")
    with start(port=(port := int(free_port()))) as server:
        page = visit(server, id)
        correct(page, 0, "rover", "river")
        wait_until_saved(page)
    correct(page, 1, "font", "front")
    expect(page.locator("#offline")).to_be_visible()
    expect(page.locator("#save-state")).to_have_text("Not saved yet")
    assert "front door" in downloaded(page, "Text")[1]
    assert page.evaluate("!dispatchEvent(new Event('beforeunload', { cancelable: true }))")
    page.locator("#entries a").first.click()
    expect(page.locator("#entries a").last).to_contain_text("Not saved")
    with start(port=port) as server:
        expect(page.locator("#entries a").last).not_to_contain_text("Not saved")
        page.go_back()
        page.reload()
        expect(texts(page).nth(1)).to_contain_text("front door")
        expect(texts(page).first).to_contain_text("river")
        page.locator(".time").nth(1).click()
        wait_until_played(page, 8)


def test_no_text_is_ever_taken_for_markup(jobs, visit, tmp_path):
    markup = '<img/src=x/onerror="document.title=1"><b>&amp;'
    page = visit(jobs, id := store_job(tmp_path, [(0, f"Say {markup} twice.")], filename=f"{markup}.wav"))
    correct(page, 0, "twice", markup)
    page.locator(".speaker").click()
    page.get_by_role("menuitem", name="Rename").click()
    page.keyboard.type(f"{markup}\n")
    wait_until_saved(page)
    text = jobs.http.get(f"{JOBS}/{id}/paragraphs").json() | {"warnings": [markup], "languages": [markup]}
    page.route("**/paragraphs", lambda route: route.fulfill(json=text))
    page.reload()
    page.locator(".speaker").click()
    press(page, "Escape")
    button(page, f"Delete {markup}").press("Enter")
    for place in (
        "#entries",
        "#transcript .text",
        ".speaker",
        "#menu",
        "#warnings",
        "#facts",
        "#delete-name",
    ):
        expect(page.locator(place)).to_contain_text(markup)
    assert page.locator("img:not(.brand img), b").count() == 0


@slow
def test_three_hours_keep_few_elements_and_are_searched_and_edited_to_their_end(jobs, visit, tmp_path):
    turns = [(n % 3, f"This is turn {n} of a very long and ~slow talk.") for n in range(1000)]
    page = visit(jobs, id := store_job(tmp_path, turns))
    times = [word[1:] for word in timed_words(jobs, id)]
    assert times[-1][1] > 3 * 3600
    correct(page, 0, "This", "Here")
    for share in (0.3, 0.7, 1):
        page.evaluate("share => { scroller.scrollTop = share * scroller.scrollHeight }", share)
        expect(texts(page).last).to_contain_text(f"turn {min(round(10 * share), 9)}")
        assert page.locator("#transcript *").count() < 400
    page.keyboard.type("by")  # The cursor is still in the first paragraph.
    press(page, "Control+End")
    page.keyboard.type(" Bye.")
    expect(texts(page).last).to_be_in_viewport()
    press(page, "Control+f")
    page.keyboard.type("turn 500 ")
    expect(texts(page).filter(has_text="turn 500 ")).to_be_in_viewport()
    page.get_by_label("Find", exact=True).fill("slow")
    page.get_by_label("Replace with").fill("lively")
    button(page, "Replace all").click()
    wait_until_saved(page)
    saved = timed_words(jobs, id)
    assert (saved[0][0], saved[-1][0], [word for word, *_ in saved].count("lively")) == (
        "Hereby",
        "Bye.",
        1000,
    )
    assert [word[1:] for word in saved[:-1]] == times
    assert page.locator("#transcript *").count() < 400
