"""A stand-in engine. The name of each uploaded file tells it how to answer."""

import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockServer(ThreadingHTTPServer):
    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []
        self.gate = threading.Barrier(1)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, json.dumps({"version": "mock"}))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        seen_before = any(upload(body) == upload(earlier) for earlier in self.server.bodies)
        self.server.bodies.append(body)
        self.server.gate.wait(timeout=10)
        name = re.search(rb'filename="(.*)\.wav"', body)[1].decode()
        if seen_before:
            self.answer(409, "a cache could have answered this")
        elif name == "refused":
            self.answer(500, json.dumps({"text": "refused"}))
        elif name == "error-body":
            self.answer(200, json.dumps({"error": {"message": "out of memory"}}))
        elif name == "error-event":
            self.answer(200, 'data: {"error": "out of memory"}\n\n')
        elif name != "hang-up":
            self.answer(200, json.dumps({"text": name}))

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


def upload(body):
    return body[body.index(b"RIFF") : body.rindex(b"\r\n--")]


if __name__ == "__main__":
    MockServer(int(sys.argv[-1])).serve_forever()
