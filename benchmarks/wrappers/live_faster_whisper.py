"""Live text from faster-whisper, in the usual way: decode a buffer again and again, and commit what two
hypotheses agree on. It speaks as much of OpenAI's realtime protocol as `stapes bench serve` uses."""

import asyncio
import base64
import re
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI, WebSocket, WebSocketDisconnect

from benchmarks.audio import SAMPLE_RATE
from benchmarks.engines.engine import HOST
from benchmarks.wrappers.faster_whisper_model import load_model
from benchmarks.wrappers.front_end import create_parser

_TEXT = "conversation.item.input_audio_transcription"
_CHUNK_SECONDS = 0.5  # of new audio between two decodes
# A shorter buffer costs the encoder no less, but it spares the decoder.
_MAX_BUFFER_SECONDS, _KEPT_SECONDS = 8, 3
_PROMPT_CHARACTERS = 150  # of committed text that has left the buffer
_OVERLAP_SECONDS = 0.1  # by which a word's times may move from one hypothesis to the next

Word = dict[str, Any]


class Loop:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.pcm = bytearray()
        self.decoded_seconds = 0.0
        self.committed: list[Word] = []
        self._start = 0.0
        self._tail: list[Word] = []

    @property
    def seconds(self) -> float:
        return len(self.pcm) / 2 / SAMPLE_RATE

    def decode(self, *, last: bool) -> list[Word]:
        self.decoded_seconds = self.seconds
        pcm = bytes(self.pcm[2 * round(self._start * SAMPLE_RATE) :])
        earlier = "".join(word["word"] for word in self.committed if word["end"] <= self._start)
        segments, _ = self._model.transcribe(
            np.frombuffer(pcm, "<i2") / np.float32(32768),
            language="en",
            beam_size=1,
            temperature=0,
            word_timestamps=True,
            initial_prompt=earlier[-_PROMPT_CHARACTERS:] or None,
        )
        reached = self.committed[-1]["end"] if self.committed else 0
        words = [
            {"word": word.word, "start": self._start + word.start, "end": self._start + word.end}
            for segment in segments
            for word in segment.words
            if self._start + (word.start + word.end) / 2 > reached - _OVERLAP_SECONDS
        ]
        repeated = (n for n in range(5, 0, -1) if _bare(words[:n]) == _bare(self.committed[-n:]))
        words = words[next(repeated, 0) :]
        agreed = (n for n in range(len(words), -1, -1) if _bare(words[:n]) == _bare(self._tail[:n]))
        count = len(words) if last else next(agreed)
        self.committed += words[:count]
        self._tail = words[count:]
        if self.committed and self.decoded_seconds - self._start > _MAX_BUFFER_SECONDS:
            latest = self.committed[-1]["end"] - _KEPT_SECONDS
            self._start = max([self._start, *(w["end"] for w in self.committed if w["end"] <= latest)])
        return words[:count]


def _bare(words: list[Word]) -> list[str]:
    return [re.sub(r"\W", "", word["word"]).lower() for word in words]


async def converse(socket: WebSocket, loop: Loop) -> None:
    async def take_audio() -> None:
        while (event := await socket.receive_json())["type"] == "input_audio_buffer.append":
            loop.pcm += base64.b64decode(event["audio"])

    await socket.send_json({"type": "session.created"})
    await socket.receive_json()
    await socket.send_json({"type": "session.updated"})
    taking, last = asyncio.create_task(take_audio()), False
    while not last:
        while not taking.done() and loop.seconds - loop.decoded_seconds < _CHUNK_SECONDS:
            await asyncio.sleep(0.01)
        if last := taking.done():
            taking.result()
        if words := await asyncio.to_thread(loop.decode, last=last):
            delta = "".join(word["word"] for word in words)
            await socket.send_json({"type": f"{_TEXT}.delta", "delta": delta, "words": words})
    text = "".join(word["word"] for word in loop.committed)
    await socket.send_json({"type": f"{_TEXT}.completed", "transcript": text})


def main() -> None:
    options = create_parser().parse_args()
    model = load_model(options.model, options.threads, options.replicas)
    app = FastAPI()

    @app.get("/health")
    @app.get("/version")
    def describe() -> dict[str, str]:
        return {"version": version("faster-whisper")}

    @app.websocket("/v1/realtime")
    async def realtime(socket: WebSocket) -> None:
        await socket.accept()
        with suppress(WebSocketDisconnect):
            await converse(socket, Loop(model))

    uvicorn.run(app, host=HOST, port=options.port, log_level="warning")


if __name__ == "__main__":
    main()
