"""Getting recordings and dictations into the page, and finding them there again."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.audio.media import encode, movie, tone
from tests.server.page.browsing import (
    button,
    correct,
    downloaded,
    drop,
    marked,
    texts,
    until,
    upload,
    wait_until_played,
    wait_until_saved,
)
from tests.server.running import MODEL, free_port, serving, serving_in_process, wait_for
from tests.server.stored import JOBS, look, store_job
from tests.spoken import DOOR, KEYS, RIVER, dialogue, long_speech, samples_of, wav_bytes, words

slow = pytest.mark.slow
PHONE = {"viewport": {"width": 360, "height": 720}, "is_mobile": True, "has_touch": True}


def entries(page):
    return page.locator("#entries .name")


def test_a_file_by_keyboard_with_speakers_playback_and_subtitles(jobs, visit, tmp_path):
    (tmp_path / "talk.wav").write_bytes(wav_bytes(dialogue()))
    page = visit(jobs)
    page.get_by_label("Tell speakers apart").press("Space")
    for _ in range(5):
        page.keyboard.press("Shift+Tab")
    with page.expect_file_chooser() as chooser:
        expect(button(page, "Choose files")).to_be_focused()
        page.keyboard.press("Enter")
    chooser.value.set_files(tmp_path / "talk.wav")
    expect(page.locator(".speaker")).to_have_text(["Speaker A", "Speaker B", "Speaker A"])
    page.reload()
    expect(texts(page)).to_have_count(3)
    assert words(texts(page).first.inner_text()) == words(RIVER.text)

    for key in ("F6", "Control+End", "Home", "Control+Enter"):
        page.keyboard.press(key)
    wait_until_played(page, 12)
    page.keyboard.press("Escape")
    assert page.evaluate("media.paused")
    name, subtitles = downloaded(page, "SubRip")
    assert (name, subtitles[:8], "Speaker B" in subtitles) == ("talk.srt", "1\n00:00:", True)


@slow
def test_a_long_file_shows_its_progress_outlives_a_reload_and_can_be_stopped(jobs, visit, stuck):
    stuck.after, page = 1, visit(jobs)
    upload(page, wav_bytes(long_speech(5)))
    for _ in range(2):
        expect(page.locator("#work-status")).to_have_text(
            re.compile(r"^[12]\d% done, .*(s|seconds|min) left$")
        )
        expect(texts(page).first).to_contain_text("river")
        page.reload()
    button(page, "Stop").click()
    expect(page.locator("#notices")).to_contain_text("was stopped")
    correct(page, 0, "river", "Rhine")
    assert all("Rhine" in downloaded(page, item)[1] for item in ("Text", "SubRip"))

    stuck.after = None
    button(page, "Transcribe again…").click()
    button(page, "Transcribe again").click()
    expect(entries(page)).to_have_text(["talk", "talk"])
    expect(page.locator("#transcript")).to_contain_text(re.compile("(river.*){5}"))
    assert page.questions == []


@slow
def test_dropped_files_queue_up_and_leave_the_transcript_alone_even_if_refused(start, visit, stuck, tmp_path):
    with start("--max-upload-bytes", "200K") as server:
        page = visit(server, store_job(tmp_path))
        before, door = texts(page).all_inner_texts(), DOOR.path.read_bytes()
        drop(
            page,
            {
                "large": bytes(300_000),
                "bad": b"not audio",
                "short": door[:50000],
                **dict.fromkeys("abcd", door),
            },
        )
        expect(entries(page)).to_have_text(["large", "d", "c", "b", "a", "short", "bad", "talk"])
        expect(page.locator("#entries li").nth(1)).to_contain_text("In the queue")
        stuck.after = None
        expect(page.locator("#entries progress:visible")).to_have_count(0)
        assert texts(page).all_inner_texts() == before
        for name, place, text in [
            ("large", "#notices", "--max-upload-bytes"),
            ("bad", "#notices", "cannot be decoded"),
            ("short", "#warnings", "cut short"),
            ("d", "#transcript", DOOR.text),
        ]:
            entries(page).get_by_text(name, exact=True).click()
            expect(page.locator(place)).to_contain_text(text)


@slow
def test_the_files_behind_one_that_was_cut_off_wait_for_the_server(jobs, visit):
    page, methods = visit(jobs), set()

    def fail_from_the_first_upload_on(route):
        methods.add(route.request.method)
        route.abort() if "POST" in methods else route.continue_()

    page.route("**/v1/**", fail_from_the_first_upload_on)
    drop(page, dict.fromkeys("abc", DOOR.path.read_bytes()))
    states = page.locator("#entries .muted")
    expect(states).to_have_text(["Waiting to upload", "Waiting to upload", "Failed"])
    page.unroute("**/v1/**")
    expect(states).to_have_text(["Failed", re.compile("0:02$"), re.compile("0:02$")])


@slow
def test_each_side_of_a_call_becomes_a_speaker(jobs, visit):
    door, keys = samples_of(DOOR), samples_of(KEYS)
    sides = np.stack([np.concatenate([door, 0 * keys]), np.concatenate([0 * door, keys])], 1)
    page = visit(jobs)
    page.get_by_label("Tell speakers apart").check()
    page.get_by_label("A call with a channel for each side").check()
    expect(page.get_by_label("Tell speakers apart")).not_to_be_checked()
    upload(page, wav_bytes(sides, channels=2), 'The "big" call, 100%.wav')
    expect(page.locator(".speaker")).to_have_text(["Channel 0", "Channel 1"])
    expect(entries(page)).to_have_text(['The "big" call, 100%'])
    page.get_by_role("link", name="New transcript").click()
    button(page, "Use the microphone").click()
    expect(page.locator("#live-tail")).not_to_be_empty()


@slow
def test_a_dictation_goes_on_beside_a_dropped_file_and_is_there_after_a_reload(jobs, visit):
    page = visit(jobs)
    button(page, "Use the microphone").press("Enter")
    expect(page.locator("#live-tail")).not_to_be_empty()
    drop(page, {"keys": KEYS.path.read_bytes()})
    expect(page.locator("#live-text")).to_contain_text("front door")
    expect(page.locator("#live-status")).to_have_text("Listening…")
    page.keyboard.press("Enter")
    wait_until_saved(page)
    page.reload()
    expect(entries(page)).to_have_text(["keys", "Dictation"])
    page.locator(".time").first.click()
    wait_until_played(page, 1)
    assert ("river" in downloaded(page, "SubRip")[1], page.questions) == (True, [])


@slow
def test_a_reload_in_the_middle_of_a_dictation_asks_first_and_keeps_what_was_said(jobs, visit):
    page = visit(jobs)
    button(page, "Use the microphone").click()
    expect(page.locator("#live-text")).to_contain_text("children")
    page.reload()
    expect(page.locator("#transcript")).to_contain_text("river")
    assert page.questions == ["beforeunload"]


@slow
def test_a_missing_or_wrong_key_is_named_beside_its_field_and_keys_share_nothing(start, visit):
    with start("--api-key", "k=(1)é", "other") as server:
        page = visit(server)
        field, message = page.get_by_label("Access key"), page.locator("#access #key-message")
        for key, text in ("", "needs an access key"), ("wrong", "not accepted"):
            field.fill(key)
            button(page, "Use the microphone").click()
            expect(message).to_contain_text(text)
            expect(field).to_be_focused()
            expect(field).to_have_attribute("aria-invalid", "true")
        upload(page, DOOR.path.read_bytes())
        expect(page.locator("#work-status")).to_have_text("Waiting to upload")
        field.fill("k=(1)é")
        field.press("Enter")
        expect(texts(page)).to_have_text(DOOR.text)
        page.reload()
        button(page, "Play").click()
        wait_until_played(page, 0.1)
        address = page.url
        page.get_by_role("link", name="New transcript").click()
        button(page, "Use the microphone").click()
        expect(page.locator("#live-text")).to_contain_text("river")
        button(page, "Stop").click()
        wait_until_saved(page)

        with page.expect_navigation():
            button(page, "Forget my key").click()
        expect(message).to_contain_text("needs an access key")
        field.fill("other")
        field.press("Enter")
        expect(page.locator("#no-entries")).to_be_visible()
        page.goto(address)
        expect(page.locator("#notices")).to_contain_text("no such recording")


@slow
def test_the_list_is_searched_renamed_and_deleted_from(jobs, visit, tmp_path):
    kept = store_job(tmp_path, [(None, "A quiet harbour.")], filename="sea.wav", retention=86400)
    page = visit(jobs, store_job(tmp_path))
    page.get_by_label("Title", exact=True).fill("Sunday walk")
    page.keyboard.press("Enter")
    expect(entries(page)).to_have_text(["Sunday walk", "sea"])
    page.get_by_label("Search recordings").fill("HARBOUR")
    expect(entries(page)).to_have_text(["sea"])
    entries(page).click()
    expect(page.locator("#notices")).to_contain_text("deletes the recording and its text on")
    button(page, "Dismiss").click()
    expect(page.locator("#notices")).to_be_empty()
    expect(page.locator("#entries")).to_contain_text("Kept until")
    assert marked(page, "current") == ["harbour"]

    page.get_by_label("Search recordings").fill("")
    for answer, left in ("Keep it", ["Sunday walk", "sea"]), ("Delete", ["sea"]):
        button(page, "Delete Sunday walk").press("Enter")
        button(page, answer).click()
        expect(entries(page)).to_have_text(left)
    assert [job["id"] for job in jobs.http.get(JOBS).json()["data"]] == [kept]
    jobs.http.delete(f"{JOBS}/{kept}")
    expect(page.locator("#notices")).to_contain_text("no longer on the server")
    assert downloaded(page, "Text") == ("sea.txt", "A quiet harbour.\n")


@slow
def test_the_model_and_the_language_come_from_lists(visit, tmp_path):
    with serving_in_process(tmp_path, MODEL, "--extra-models", "base", "--language", "de") as server:
        page = visit(server)
        expect(page.get_by_label("Model").locator("option")).to_have_text([MODEL, "base"])
        expect(page.get_by_label("Language").locator("option")).to_have_count(100)
        expect(page.get_by_label("Language")).to_have_value("de")
        page.get_by_label("Model").select_option("base")
        page.get_by_label("Language").select_option(label="English")
        page.reload()
        expect(page.get_by_label("Language")).to_have_value("en")
        upload(page, DOOR.path.read_bytes())
        expect(page.locator("#facts")).to_contain_text("English · base")


@slow
def test_arabic_turns_the_whole_layout_and_english_turns_it_back(jobs, visit, tmp_path):
    def lefts():
        parts = ("#library", "#title", "#download", ".margin", ".paragraph .text", "#undo", "#save-state")
        library, title, download, margin, text, undo, state = (
            page.locator(part).first.bounding_box()["x"] for part in parts
        )
        return {library < title, title < download, margin < text, undo < state}

    store_job(tmp_path)
    page = visit(
        jobs,
        store_job(
            tmp_path,
            [(0, "iPhone هو هاتفي الجديد."), (1, "Yes it is."), (0, "ذهبنا إلى النهر بعد الغداء.")],
            language="ar",
        ),
    )
    assert lefts() == {False}
    assert [each.get_attribute("dir") for each in texts(page).all()] == ["rtl", "ltr", "rtl"]
    entries(page).last.click()
    expect(texts(page)).to_have_count(4)
    assert lefts() == {True}


@slow
def test_a_video_shows_its_subtitles_as_they_are_corrected(jobs, visit, tmp_path):
    video = movie(("webm", "libvpx", "libopus", 48000), tone(26, 48000))
    page = visit(jobs, store_job(tmp_path, audio=video, filename="talk.webm"))
    expect(page.locator("video")).to_be_visible()
    correct(page, 0, "rover", "<river>")
    page.keyboard.press("Control+Enter")
    shown = "[...media.textTracks[0]?.activeCues ?? []].map(cue => cue.getCueAsHTML().textContent).join()"
    page.keyboard.press("Escape")
    until(page, f"{shown}.includes('<river>') && media.textTracks[0].mode == 'showing'")


@slow
@pytest.mark.parametrize("kind", [("aiff", "pcm_s16be"), ("mp3", "libmp3lame")])
def test_a_file_that_the_browser_cannot_play_or_seek_in_is_decoded_for_it(jobs, visit, tmp_path, kind):
    audio = encode(*kind, tone(40)).replace(b"Info", b"Xing", 1)  # which declares a varying bit rate
    page = visit(jobs, store_job(tmp_path, [(0, "a " * 7 + "b."), (1, "c " * 31 + "d.")], audio=audio))
    until(page, "media.src.startsWith('blob:')")
    page.locator(".time").nth(1).click()
    wait_until_played(page, 8.1)
    assert page.evaluate("media.currentTime < 20")


@slow
def test_the_player_has_the_track_that_the_text_is_from(jobs, visit):
    speech = samples_of(DOOR)
    dubbed = encode("webm", "libopus", tone(9), speech, tags=("ger", "eng"), default_track=0)
    page = visit(jobs)
    page.get_by_label("Language").select_option(label="English")
    upload(page, dubbed, "film.webm")
    expect(texts(page)).to_have_text([DOOR.text])
    expect(page.locator("#notices")).to_contain_text("audio track 2")
    for _ in range(2):
        until(page, f"Math.abs(media.duration - {len(speech) / 16000}) < 0.1")
        page.reload()
    button(page, "Play").click()
    wait_until_played(page, 0.1)
    page.click("#more")
    page.get_by_role("menuitem", name="Play the original file").click()
    until(page, "media.duration > 8")


@slow
def test_on_a_phone_in_the_dark_nothing_sticks_out(jobs, visit, tmp_path):
    def check_width():
        sticking_out = """[...document.querySelectorAll('button, input, select, .text')]
            .filter(node => node.checkVisibility()).map(node => [node.id, node.getBoundingClientRect()])
            .filter(([, box]) => box.left < 0 || box.right > 360).map(([id]) => id)"""
        assert page.evaluate(sticking_out) == []

    store_job(tmp_path, filename="long" * 40)
    page = visit(jobs, color_scheme="dark", **PHONE)
    colours = page.evaluate(
        "(style => [style.backgroundColor, style.color])(getComputedStyle(document.body))"
    )
    background, ink = (max(map(int, re.findall(r"\d+", colour))) for colour in colours)
    assert background < 50 and ink > 200
    for step in (
        button(page, "Recordings"),
        entries(page),
        *(button(page, name) for name in ("Find and replace", "Speakers")),
    ):
        check_width()
        step.tap()
    check_width()


@slow
def test_a_server_without_jobs_still_transcribes_files_and_the_microphone(server, visit):
    with server.with_flags() as jobless:
        page = visit(jobless)
        expect(page.locator("#storage")).to_contain_text("keeps no recordings")
        upload(page, DOOR.path.read_bytes())
        expect(page.locator("#work")).to_be_hidden()
        expect(page.locator("#facts")).to_contain_text("English")
        assert DOOR.text in downloaded(page, "SubRip")[1]
        page.get_by_role("link", name="New transcript").click()
        button(page, "Use the microphone").click()
        expect(page.locator("#live-text")).to_contain_text("children")
        button(page, "Stop").click()
        page.locator(".time").first.click()
        wait_until_played(page, 1)
        assert "river" in downloaded(page, "WebVTT")[1]
        page.reload()
        assert page.questions == ["beforeunload"]


@slow
def test_a_job_a_dictation_and_an_edit_all_outlive_a_killed_server(visit, tmp_path):
    flags = MODEL, "--data-dir", str(tmp_path), "--port", free_port()
    with serving(tmp_path, *flags) as server:
        editing, speaking, waiting = visit(server, id := store_job(tmp_path)), visit(server), visit(server)
        button(speaking, "Use the microphone").click()
        expect(speaking.locator("#live-text")).to_contain_text("children")
        upload(waiting, wav_bytes(long_speech(8)))
        expect(waiting.locator("#work-status")).to_contain_text(re.compile("Transcribing|done"))
        server.process.kill()
        server.process.wait()
    correct(editing, 0, "rover", "river")
    expect(editing.locator("#save-state")).to_have_text("Not saved yet")
    expect(speaking.locator("#notices")).to_contain_text("ended early")
    with serving(tmp_path, *flags) as server:
        wait_for(lambda: editing.wait_for_timeout(50) or look(server, id)["revision"])
        assert "the river" in downloaded(editing, "SubRip")[1]
        expect(speaking.locator("#transcript")).to_contain_text("river")
        wait_until_saved(waiting)
        assert downloaded(waiting, "Text")[1].count("river") == 8
