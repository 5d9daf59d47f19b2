"""A client for the WebSocket protocols."""

import base64
import json
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.server.running import TIMEOUT_SECONDS
from tests.spoken import words


def pcm(samples, rate=16000):
    resampled = np.interp(np.arange(0, len(samples), 16000 / rate), np.arange(len(samples)), samples)
    return (resampled * 32767).astype("<i2").tobytes()


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


class Connection:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def speak(self, data, size=9001):
        for piece in pieces(data, size):
            self.send("input_audio_buffer.append", audio=base64.b64encode(piece).decode())

    def receive(self):
        return json.loads(self.socket.recv(TIMEOUT_SECONDS))

    def until(self, ending):
        events = [self.receive()]
        while not events[-1]["type"].endswith(ending):
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.receive())
        return events

    def update(self, include=(), **audio_input):
        audio_input = {"format": {"type": "audio/pcm", "rate": 16000}, "turn_detection": None} | audio_input
        self.send("session.update", session={"audio": {"input": audio_input}, "include": include})
        return self.until("session.updated")[-1]

    def commit(self):
        self.send("input_audio_buffer.commit")
        return self.until("completed")

    def ask(self, frame):
        self.socket.send(frame)
        return self.receive()


@pytest.fixture
def dial():
    """Opens connections, which are closed after the test."""
    with ExitStack() as stack:

        def dial(server, path="/v1/realtime", **options):
            url = str(server.http.base_url.copy_with(scheme="ws")) + path
            connection = Connection(stack.enter_context(connect(url, proxy=None, max_queue=None, **options)))
            if path.startswith("/v1/"):
                connection.greeting = connection.receive()
            return connection

        yield dial


def joined(events):
    return "".join(event.get("delta", "") for event in events)


def final_events(connection):
    """The words that a session still delivers, the error that ends it, and its close code."""
    events = []
    with suppress(ConnectionClosed):
        while True:
            events.append(connection.receive())
    return words(joined(events)), events[-1]["error"]["message"], connection.socket.close_code
