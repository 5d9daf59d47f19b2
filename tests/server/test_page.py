"""The page, in Chromium."""

import json
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.spoken import DOOR, RIVER, dialogue, long_speech, wav_bytes, words

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium; see docs/development.md")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    """Opens a server's page, and fails if that loads anything from elsewhere or a script fails."""
    (speech := tmp_path_factory.mktemp("microphone") / "speech.wav").write_bytes(wav_bytes(long_speech(1)))
    flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={speech}%noloop",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]

    @contextmanager
    def visit(server):
        with browser.new_context() as context:
            page, faults, base = context.new_page(), [], str(server.http.base_url)
            page.on("pageerror", faults.append)
            page.on("request", lambda sent: base in sent.url or faults.append(sent.url))
            page.on(
                "console", lambda said: "Content Security Policy" in said.text and faults.append(said.text)
            )
            page.goto(base)
            yield page
            assert faults == []

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser,
    ):
        yield visit


def upload(page, data, name="talk.wav"):
    page.set_input_files("#file", {"name": name, "mimeType": "audio/wav", "buffer": data})


def downloaded(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).press("Enter")
    return download.value.suggested_filename, download.value.path().read_text()


def seconds_played(page):
    return page.evaluate("player.paused ? null : player.currentTime")


def test_a_file_by_keyboard_with_speakers_playback_and_subtitles(server, visit, tmp_path):
    (tmp_path / "talk.wav").write_bytes(wav_bytes(dialogue()))
    with visit(server) as page:
        expect(page.locator("#model")).to_have_text("openai/whisper-tiny")
        page.get_by_label("Tell speakers apart").press("Space")
        for _ in range(4):
            page.keyboard.press("Shift+Tab")
        with page.expect_file_chooser() as chooser:
            expect(page.get_by_role("button", name="Choose a file")).to_be_focused()
            page.keyboard.press("Enter")
        chooser.value.set_files(tmp_path / "talk.wav")
        expect(page.locator(".speaker")).to_have_text(["Speaker A", "Speaker B", "Speaker A"])
        assert words(page.locator(".turn p").first.inner_text()) == words(RIVER.text)

        page.get_by_role("button", name="Please").click()
        assert seconds_played(page) > 12
        for key in ("Home", "ArrowRight", "Enter"):
            page.keyboard.press(key)
        expect(page.get_by_role("button", name="walked")).to_be_focused()
        assert seconds_played(page) < 5
        page.keyboard.press("Space")
        assert seconds_played(page) is None

        name, subtitles = downloaded(page, "SRT")
        assert (name, subtitles[:8], "Speaker B" in subtitles) == ("talk.srt", "1\n00:00:", True)
        assert downloaded(page, "WebVTT")[1].startswith("WEBVTT")


def test_the_microphone(server, visit):
    with visit(server) as page:
        page.get_by_role("button", name="Use the microphone").press("Enter")
        expect(page.locator(".tail")).not_to_be_empty()
        expect(page.locator("#transcript")).to_contain_text("front door")
        expect(page.locator("#status")).to_have_text("Listening…")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="children").click()
        assert seconds_played(page) > 1
        assert "river" in downloaded(page, "SRT")[1]


def test_errors_and_warnings_are_shown_and_a_dropped_file_is_taken(server, visit):
    with visit(server) as page:
        upload(page, b"not audio")
        expect(page.get_by_role("alert")).to_contain_text("cannot be decoded")
        dropped = page.evaluate_handle(
            "bytes => { const d = new DataTransfer(); "
            "d.items.add(new File([Uint8Array.from(bytes)], 'a')); return d }",
            list(DOOR.path.read_bytes()[:50000]),
        )
        page.dispatch_event("main", "drop", {"dataTransfer": dropped})
        expect(page.locator("#warnings")).to_contain_text("cut short")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_no_text_is_ever_taken_for_markup(server, visit):
    markup = '<img src=x onerror="document.title=1"><b>&amp;'
    word = {"word": markup, "start": 0, "end": 1}
    done = {
        "type": "transcript.text.done",
        "languages": [{"code": markup}],
        "warnings": [markup],
        "words": [word],
    }
    replies = [
        [{"delta": markup}, {"error": {"message": markup}}],
        [done | {"segments": [{"text": markup, "start": 0, "words": [word]}]}],
    ]

    def answer(route):
        route.fulfill(body="".join(f"data: {json.dumps(frame)}\n\n" for frame in replies.pop(0)))

    with visit(server) as page:
        page.route("**/transcriptions", answer)
        for places in (["#transcript", "#error"], [".word", "#warnings", "#status"]):
            upload(page, DOOR.path.read_bytes(), name=markup)
            for place in places:
                expect(page.locator(place)).to_contain_text(markup)
            assert page.locator("main img, main b").count() == 0


def test_the_page_is_open_but_its_requests_need_the_key(server, visit):
    with server.with_flags("--api-key", "k=(1)") as guarded, visit(guarded) as page:
        expect(page.get_by_label("Access key")).to_be_visible()
        upload(page, DOOR.path.read_bytes())
        expect(page.get_by_role("alert")).to_contain_text("access key")
        page.keyboard.type("k=(1)")
        upload(page, DOOR.path.read_bytes())
        expect(page.locator(".turn p")).to_have_text(DOOR.text)
        page.get_by_role("button", name="Use the microphone").click()
        expect(page.locator("#status")).to_have_text("Listening…")
