"""audio_url, against a mock on loopback and files of our own."""

import asyncio
import os
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from stapes import LLM, InvalidRequestError, SamplingParams
from stapes.config.engine_args import make_settings
from stapes.config.limits import RequestLimits
from stapes.generation.media_urls import MediaLoader, MediaUrl
from tests.spoken import DOOR

CLIP = DOOR.path.read_bytes()


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, route, rest = f"{self.path}/".split("/", 2)
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(route, 200))
        self.send_header("Location", unquote(rest[:-1]) or "/loop")
        if route == "huge":
            self.send_header("Content-Length", str(10**12))
        self.end_headers()
        with suppress(ConnectionError):
            if route == "clip":
                self.wfile.write(CLIP)
            while route in ("endless", "drip"):
                self.wfile.write(bytes(1 if route == "drip" else 65536))
                time.sleep(0.01)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def read(url, *, seconds=60, **settings):
    async def main():
        limits = RequestLimits(max_download_bytes=200_000, fetch_timeout=seconds)
        async with MediaLoader(make_settings(**settings), limits).open(MediaUrl(url)) as file:
            file.seek(0)
            return file.read()

    try:
        return asyncio.run(main())
    except InvalidRequestError as error:
        return str(error)


def fetch(url, **options):
    return read(url, allowed_media_domains=["127.0.0.1"], **options)


def test_nothing_is_fetched_by_default(mock):
    assert "--allowed-media-domains" in read(f"{mock.url}/clip")
    assert "--allowed-local-media-path" in read(DOOR.path.as_uri())
    assert mock.asked == []


def test_an_allowed_host_is_fetched_through_redirects(mock):
    assert fetch(f"{mock.url}/clip") == fetch(f"{mock.url}/to/%2Fclip") == CLIP


@pytest.mark.parametrize(
    "form", ["http://localhost:{}/clip", "http://127.0.0.1@localhost:{}/clip", "//localhost:{}/clip"]
)
def test_another_name_is_refused_directly_and_after_a_redirect(mock, form):
    other = form.format(mock.server_port)
    assert isinstance(fetch(other), str)
    assert "does not list 'localhost'" in fetch(f"{mock.url}/to/{other.replace('/', '%2F')}")
    assert "/clip" not in mock.asked


def test_a_redirect_cannot_lead_to_a_file(mock):
    url = f"{mock.url}/to/{DOOR.path.as_uri().replace('/', '%2F')}"
    assert "only over http" in fetch(url, allowed_local_media_path=DOOR.path.parent)


def test_redirects_can_be_turned_off(mock, monkeypatch):
    monkeypatch.setenv("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    assert "VLLM_MEDIA_URL_ALLOW_REDIRECTS" in fetch(f"{mock.url}/to/%2Fclip")


@pytest.mark.parametrize(
    ("route", "complaint"),
    [
        ("huge", "--max-download-bytes"),
        ("endless", "--max-download-bytes"),
        ("drip", "--fetch-timeout"),
        ("loop", "more than 5 times"),
        ("missing", "answered 404"),
    ],
)
def test_a_fetch_is_bounded(mock, route, complaint):
    assert complaint in fetch(f"{mock.url}/{route}", seconds=0.3 if route == "drip" else 60)


def test_files_are_read_only_inside_the_folder(tmp_path):
    (folder := tmp_path / "clips").mkdir()
    (tmp_path / "clips-private").write_bytes(b"private")
    (folder / "a b.wav").write_bytes(CLIP)
    (folder / "link").symlink_to(tmp_path / "clips-private")
    os.mkfifo(folder / "pipe")

    def local(rest):
        return read(folder.as_uri() + rest, allowed_local_media_path=folder)

    assert local("/a%20b.wav") == local("/../clips/a b.wav") == CLIP
    for outside in ("-private", "/link", "/../clips-private", "/%2e%2e/clips-private", "/../missing"):
        assert local(outside) == "the file address lies outside --allowed-local-media-path"
    for name, complaint in (
        ("pipe", "plain file"),
        ("", "directory"),
        ("b", "No such"),
        ("%00", "not valid"),
    ):
        assert complaint in local(f"/{name}")


def test_a_conversation_takes_both_kinds_of_address(saved, mock):
    allowed = {"allowed_media_domains": ["127.0.0.1"], "allowed_local_media_path": DOOR.path.parent}
    conversations = [
        [{"role": "user", "content": [{"audio_url": url}]}]
        for url in (f"{mock.url}/clip", DOOR.path.as_uri())
    ]
    with LLM(saved("qwen3-asr")[0], dtype="float32", **allowed) as llm:
        fetched, local = llm.chat(conversations, SamplingParams(temperature=0))
    assert fetched.outputs[0].token_ids == local.outputs[0].token_ids
    assert fetched.num_prompt_tokens > 30
