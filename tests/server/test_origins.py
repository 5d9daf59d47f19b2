"""Which web pages and host names get in, and what a page learns of a failure."""

import socket
from unittest.mock import MagicMock

import pytest
from starlette.testclient import TestClient
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from stapes.config.limits import Budget, RequestLimits
from stapes.config.server import Cors, ServerOptions
from stapes.server.app import create_app
from tests.server.running import every_route
from tests.spoken import DOOR

APP, STRANGER = "http://app.test", "http://stranger.test"
PROXY = {"allowed_hosts": ("speech.test",)}


def client_of(address="127.0.0.1", origins=(), **options):
    """An application without an engine, whose connections arrive at `address`."""
    cors = Cors(origins=origins, methods=["*"], headers=["*"], credentials=False) if origins else None
    app = create_app(MagicMock(budget=Budget(RequestLimits())), ServerOptions(cors=cors, **options))
    return TestClient(app, f"http://{address}:8000", raise_server_exceptions=False)


@pytest.fixture
def fresh_server(server):
    """A server logs each reason for a refusal only once."""
    with server.with_flags() as fresh:
        yield fresh


@pytest.mark.parametrize(
    ("headers", "remedy"),
    [
        ({"origin": STRANGER}, "--allowed-origins"),
        ({"origin": "null"}, "--allowed-origins"),
        ({"host": "rebound.test"}, "--allowed-hosts"),
    ],
)
def test_every_route_and_websocket_refuses_a_foreign_page(fresh_server, headers, remedy):
    server = fresh_server
    for route in [*every_route(), ("OPTIONS", "/asr")]:
        assert server.http.request(*route, headers=headers).status_code == 403, route
    refused = server.http.post("/asr", files={"file": DOOR.path.read_bytes()}, headers=headers)
    assert remedy in refused.json()["error"]["message"]
    assert remedy in server.log.read_text()

    url = server.http.base_url
    for path in ("/v1/realtime", "/v1/audio/dictation", "/ws", "/"):
        with (
            socket.create_connection((url.host, url.port)) as line,
            pytest.raises(InvalidStatus) as denial,
            connect(
                f"ws://{headers.get('host', url.host)}:{url.port}{path}",
                sock=line,
                origin=headers.get("origin"),
            ),
        ):
            pass
        assert denial.value.response.status_code == 403
        assert remedy.encode() in denial.value.response.body
    assert server.http.get("/health").status_code == 200  # By now, the server has logged all that it will.
    assert "handshake" not in server.log.read_text()


@pytest.mark.parametrize(
    ("options", "host", "origin", "is_admitted"),
    [
        ({}, "127.0.0.1:8000", None, True),
        ({}, "127.0.0.1:8000", "http://127.0.0.1:8000", True),
        ({}, "LocalHost:9000", "http://localhost:9000", True),  # through an SSH tunnel
        ({}, "[::1]:8000", "http://[::1]:8000", True),
        ({}, "host.docker.internal:8000", None, True),
        ({}, "localhost:8000", "http://localhost:3000", False),
        ({}, "localhost", "http://localhost:3000", False),
        ({}, "localhost:8000", "chrome-extension://localhost:8000", False),
        ({}, "localhost:8000", "", False),
        ({}, "rebound.test:8000", "http://rebound.test:8000", False),
        ({}, "localhost.rebound.test", None, False),
        ({}, "127.0.0.1.rebound.test", None, False),
        ({"address": "[::1]", "host": "::1"}, "rebound.test", None, False),
        ({"host": "workstation"}, "workstation:8000", None, True),
        ({"keys": ("k",)}, "speech.test", "https://speech.test", True),
        ({"keys": ("k",)}, "speech.test", STRANGER, False),
        ({"host": "0.0.0.0"}, "speech.test", None, True),
        ({"host": "0.0.0.0"}, "192.168.1.5:8000", "http://192.168.1.5:8000", True),
        ({"host": "0.0.0.0"}, "192.168.1.5:8000", "http://192.168.1.6:8000", False),
        ({"address": "10.0.0.5"}, "stapes-serve-svc:8000", None, True),  # under a Ray Serve config
        (PROXY, "speech.test:443", "https://speech.test", True),
        (PROXY, "127.0.0.1:8000", "https://speech.test", True),  # The proxy has rewritten Host.
        (PROXY, "speech.test", "https://speech.test:3000", False),
        (PROXY | {"keys": ("k",), "host": "0.0.0.0"}, "other.test", None, False),
        ({"allowed_hosts": ("speech.test:8443",)}, "speech.test", "https://speech.test:8443", True),
        ({"allowed_hosts": ("*.speech.test",)}, "eu.speech.test", None, True),
        ({"allowed_hosts": ("*",)}, "any.test", None, True),
        ({"allowed_hosts": ("*",)}, "any.test", STRANGER, False),
        ({"origins": [APP]}, "localhost", APP, True),
        ({"origins": [APP]}, "localhost", f"{APP}.stranger.test", False),
        ({"origins": ["null"]}, "localhost", "null", True),
        ({"origins": ["*"]}, "localhost", STRANGER, True),
        ({"origins": ["*"]}, "rebound.test", None, False),
    ],
)
def test_who_is_admitted(options, host, origin, is_admitted):
    headers = {"host": host} if origin is None else {"host": host, "origin": origin}
    assert client_of(**options).get("/health", headers=headers).status_code == (200 if is_admitted else 403)


@pytest.mark.parametrize(
    ("options", "headers", "status"),
    [
        ({}, {"sec-fetch-site": "same-origin"}, 200),
        ({}, {"sec-fetch-site": "same-site"}, 403),
        ({"keys": ("k",)}, {"x-forwarded-host": "speech.test, inner.test"}, 200),
        ({"keys": ("k",)}, {"x-forwarded-host": "other.test"}, 403),
        ({}, {"x-forwarded-host": "speech.test"}, 403),  # That name may have been rebound to the proxy.
    ],
)
def test_the_own_page_behind_a_proxy_that_rewrites_the_host(options, headers, status):
    reply = client_of(**options).get("/health", headers={"origin": "https://speech.test", **headers})
    assert reply.status_code == status


def test_refusals_cannot_fill_the_log(caplog):
    client = client_of()
    for number in range(40):
        client.get("/health", headers={"origin": f"http://{number // 2}.test"})
    assert len({record.getMessage() for record in caplog.records}) == len(caplog.records) == 16


def test_an_unexpected_error_carries_the_request_id_and_cors_headers(caplog):
    client = client_of(origins=[APP])
    client.app.get("/broken")(lambda: 1 / 0)
    reply = client.get("/broken", headers={"origin": APP, "x-request-id": "r-17"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "InternalServerError")
    assert (reply.headers["x-request-id"], reply.headers["access-control-allow-origin"]) == ("r-17", APP)
    assert [record.getMessage() for record in caplog.records] == ["Request r-17 failed unexpectedly"]
