"""The part that the wrappers share: the same web stack and audio decoder as Stapes uses."""

import argparse
import io
import queue
from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import FastAPI, File, Form
from numpy.typing import NDArray

from benchmarks.audio import decode_audio
from benchmarks.engines.engine import HOST

Transcriber = Callable[[NDArray[np.float32], str], str]  # samples and a language code to text


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", help="folder of the converted model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--replicas", type=int, required=True, help="clips transcribed at once")
    parser.add_argument("--threads", type=int, required=True, help="threads for each of them")
    return parser


def serve(transcribers: Sequence[Transcriber], version: dict[str, str], port: int) -> None:
    """Each transcriber handles one request at a time; other requests wait for a free one."""
    idle: queue.SimpleQueue[Transcriber] = queue.SimpleQueue()
    for transcriber in transcribers:
        idle.put(transcriber)
    app = FastAPI()

    @app.get("/health")
    @app.get("/version")
    def describe() -> dict[str, str]:
        return version

    @app.post("/v1/audio/transcriptions")
    def transcribe(file: Annotated[bytes, File()], language: Annotated[str, Form()]) -> dict[str, str]:
        transcriber = idle.get()
        try:
            return {"text": transcriber(decode_audio(io.BytesIO(file)), language)}
        finally:
            idle.put(transcriber)

    uvicorn.run(app, host=HOST, port=port, log_level="warning")
