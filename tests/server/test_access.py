"""Keys, TLS, CORS and logs, and the other flags that need a server of their own."""

import asyncio
import re
import shutil
import ssl
import subprocess

import httpx
import openai
import pytest

from stapes.cli.main import main
from stapes.server.middleware.auth import AuthenticationMiddleware
from stapes.server.routes.page import PAGE_FILES
from tests.server.realtime_client import pcm
from tests.server.running import MODEL, every_route, post, serving_in_process
from tests.spoken import DOOR, KEYS, samples_of

KEY, OTHER_KEY, ORIGIN = "sk-first-4711", "sk-second-0815", "http://app.test"
BEARER = {"authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--api-key", KEY, OTHER_KEY, "--allowed-origins", f'["{ORIGIN}"]', "--root-path", "/speech"]
    folder = tmp_path_factory.mktemp("access")
    with serving_in_process(folder, "tiny", "--language", "German", *flags) as running:
        yield running


def test_only_the_probes_the_description_the_page_and_the_route_for_tickets_are_open(server):
    routes = [*every_route(), ("POST", "/health"), ("OPTIONS", "/asr"), ("GET", "/health/../v1/models")]
    assert len(routes) > 12
    opened = {route for route in routes if server.http.request(*route).status_code != 401}
    paths = ["/health", "/version", "/metrics", "/openapi.json", "/v1/audio/upload", *PAGE_FILES]
    assert opened == {("HEAD", "/health"), *(("GET", path) for path in paths)}


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (f"Bearer {KEY}", 200),
        (f"bearer {OTHER_KEY}", 200),
        (f"Bearer {KEY[:-1]}", 401),
        (f"Basic {KEY}", 401),
        ("Bearer", 401),
        ("Bearer caf\xe9".encode("latin-1"), 401),
    ],
)
def test_a_key_must_match(server, header, status):
    assert server.http.get("/v1/models", headers={"authorization": header}).status_code == status


def test_a_websocket_needs_a_key_too():
    async def connect(headers):
        async def send(message):
            sent.append(message["type"])

        async def app(scope, receive, send):
            await send({"type": "websocket.accept"})

        await AuthenticationMiddleware(app, [KEY])(
            {"type": "websocket", "path": "/health", "headers": headers}, None, send
        )

    sent = []
    asyncio.run(connect([]))
    asyncio.run(connect([(b"authorization", f"Bearer {KEY}".encode())]))
    assert sent == ["websocket.close", "websocket.accept"]


def test_the_log_holds_no_key_text_or_name(server):
    with pytest.raises(openai.AuthenticationError):
        server.audio.transcriptions.create(model=MODEL, file=DOOR.path)
    client = server.client.with_options(api_key=KEY)
    file = ("Zanzibar.wav", DOOR.path.read_bytes())
    assert (
        "door"
        in client.audio.transcriptions.create(model=MODEL, file=file, language="en", prompt="Zanzibar").text
    )
    with pytest.raises(openai.BadRequestError):
        client.audio.transcriptions.create(model=MODEL, file=b"Zanzibar", language="Zanzibar")
    headers = {"authorization": f"Bearer {KEY}", "content-type": "multipart/form-data; boundary=b"}
    assert server.http.post(f"/asr?key={KEY}", content=b"Zanzibar", headers=headers).status_code == 400
    assert not re.search("sk-|door|Zanzibar|boundary", server.log.read_text())


def test_cors_lets_in_only_the_listed_origins(server):
    def preflight(origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        return server.http.options("/v1/audio/transcriptions", headers={"origin": origin, **asked})

    assert preflight(ORIGIN).headers["access-control-allow-origin"] == ORIGIN
    assert "access-control-allow-origin" not in preflight("http://other.test").headers
    refused = server.http.get("/v1/models", headers={"origin": ORIGIN})
    assert (refused.json(), refused.headers["access-control-allow-origin"]) == (
        {"error": "Unauthorized"},
        ORIGIN,
    )


def test_a_server_with_a_short_name_answers_to_both(server):
    models = server.client.with_options(api_key=KEY).models
    assert [(models.retrieve(name).id, models.retrieve(name).language) for name in ("tiny", MODEL)] == [
        ("tiny", "German"),
        (MODEL, "German"),
    ]


@pytest.mark.parametrize(
    ("route", "fields", "expected"),
    [
        ("/v1/audio/transcriptions", {}, "de"),
        ("/v1/audio/translations", {}, "de"),
        ("/asr", {"language": ""}, "de"),
        ("/asr", {"language": "nl"}, "nl"),
        ("/asr", {"language": "auto"}, "en"),
        ("/asr", {"languages": "fr,en"}, "en"),
    ],
)
def test_the_default_language_gives_way_to_a_requests(server, route, fields, expected):
    fields = {"max_completion_tokens": 8, "fallback": False, **fields}
    reply = server.http.post(route, files={"file": DOOR.path.read_bytes()}, data=fields, headers=BEARER)
    assert reply.json()["languages"] == [{"code": expected}]


def test_the_default_language_holds_in_every_live_protocol(server, dial):
    english = pcm(samples_of(DOOR))
    line = dial(server, additional_headers=BEARER)
    for transcription, expected in (({"fallback": False}, "de"), ({"language": "auto"}, "en")):
        line.update(transcription=transcription)
        line.speak(english)
        assert line.commit()[-1]["languages"] == [{"code": expected}]

    line = dial(server, additional_headers=BEARER)
    line.send("session.update", model=MODEL, fallback=False)
    line.speak(english)
    line.send("input_audio_buffer.commit", final=True)
    assert line.until("done")[-1]["languages"] == [{"code": "de"}]

    def funasr_sentences(query):
        line = dial(server, f"/ws{query}", additional_headers=BEARER)
        for frame in ('OPTIONS:{"fallback": false}', "START", pcm(samples_of(KEYS))):
            line.ask(frame)
        return line.ask("STOP")["sentences"]

    assert funasr_sentences("") == funasr_sentences("?language=de") != funasr_sentences("?language=auto")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_and_a_key_from_vllms_variable(tiny_server, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    request += " -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    flags = ["--ssl-keyfile", key, "--ssl-certfile", certificate]
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with tiny_server.with_flags(*flags) as server:
        assert server.http.base_url.scheme == "https"
        trusting = ssl.create_default_context(cafile=certificate)
        with httpx.Client(base_url=server.http.base_url, verify=trusting, timeout=120) as server.http:
            assert post(server).status_code == 401
            server.http.headers["authorization"] = f"Bearer {KEY}"
            assert post(server).json()["text"] == DOOR.text


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--api-key", ""], "cannot be empty"),
        (["--ssl-certfile", ""], "--ssl-certfile cannot be empty"),
        (["--allowed-origins", "app.test"], "a scheme and a host"),
        (["--allowed-hosts", "https://a.test"], "names like"),
        (["--port", "0", "--language", "Klingon"], "--language: "),
        (["--ssl-keyfile", "a.pem"], "--ssl-keyfile needs --ssl-certfile"),
        (["--allowed-media-domains", "https://a.test"], "without scheme"),
        (["--allowed-local-media-path", "no-such-folder"], "must be a folder"),
        (["--max-json-bytes", "0"], "--max-json-bytes must be above 0"),
        (["--stall-timeout", "nan"], "--stall-timeout must be above 0"),
    ],
)
def test_flags_that_make_no_sense_stop_the_start(capsys, flags, complaint):
    assert main(["serve", MODEL, *flags]) == 1
    assert complaint in capsys.readouterr().err
