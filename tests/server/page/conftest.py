"""Chromium, for the tests of the page."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.spoken import long_speech, wav_bytes

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs Chromium; see docs/development.md")
    (speech := tmp_path_factory.mktemp("microphone") / "speech.wav").write_bytes(wav_bytes(long_speech(1)))
    flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={speech}%noloop",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser,
    ):
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a server's page, and fails if that loads anything from elsewhere or a script fails.

    The page's `questions` lists each time that it has asked before being left.
    """
    contexts, faults = [], []

    def visit(server, id=None, **options):
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(60_000)
        page, base = context.new_page(), str(server.http.base_url)
        page.questions = []
        page.on("dialog", lambda dialog: page.questions.append(dialog.type) or dialog.accept())
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("request", lambda sent: base in sent.url or faults.append(sent.url))
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.goto(f"{base}#{id}" if id else base)
        page.wait_for_selector(
            "#tools" if id else "#model option, #access:not([hidden])", state="visible" if id else "attached"
        )
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []
