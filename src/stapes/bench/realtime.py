"""One live session in OpenAI's dialect, fed at speaking pace, and the times at which its words came."""

import asyncio
import base64
import io
import json
import time
import wave
from typing import Any

import aiohttp
import numpy as np

from stapes.bench.client import Outcome, RequestFailedError, Target

_FRAME_SECONDS = 0.1
_TEXT = "conversation.item.input_audio_transcription"


async def converse(http: aiohttp.ClientSession, target: Target, outcome: Outcome, request_id: str) -> None:
    """The clock starts with the first sample. A frame is sent when its last sample has been spoken."""
    with wave.open(io.BytesIO(outcome.sample.data)) as file:
        rate, channels = file.getframerate(), file.getnchannels()
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, channels)
    url = f"{target.base_url}{target.endpoint}?intent=transcription"
    async with http.ws_connect(url, headers={"x-request-id": request_id}, max_msg_size=0) as socket:
        await _until(socket, "session.created")
        await socket.send_json({"type": "session.update", "session": _session(target, outcome, rate)})
        await _until(socket, "session.updated")
        outcome.start = time.perf_counter()
        speaking = asyncio.create_task(_speak(socket, samples.mean(1).astype("<i2").tobytes(), rate, outcome))
        try:
            await _listen(socket, outcome)
        finally:
            speaking.cancel()
            await asyncio.gather(speaking, return_exceptions=True)


def _session(target: Target, outcome: Outcome, rate: int) -> dict[str, Any]:
    fields = outcome.sample.clip.fields | target.fields
    heard = {
        "format": {"type": "audio/pcm", "rate": rate},
        "transcription": {name: value for name, value in fields.items() if value is not None},
        "turn_detection": None,
    }
    return {"type": "transcription", "audio": {"input": heard}, "include": ["words"]}


async def _speak(socket: aiohttp.ClientWebSocketResponse, pcm: bytes, rate: int, outcome: Outcome) -> None:
    size = 2 * round(rate * _FRAME_SECONDS)
    for start in range(0, len(pcm), size):
        frame = pcm[start : start + size]
        await asyncio.sleep(outcome.start + (start + len(frame)) / 2 / rate - time.perf_counter())
        await socket.send_json(
            {"type": "input_audio_buffer.append", "audio": base64.b64encode(frame).decode()}
        )
    await socket.send_json({"type": "input_audio_buffer.commit"})


async def _listen(socket: aiohttp.ClientWebSocketResponse, outcome: Outcome) -> None:
    while True:
        event = await _until(socket, f"{_TEXT}.delta", f"{_TEXT}.completed")
        now = time.perf_counter() - outcome.start
        if event["type"].endswith("completed"):
            if outcome.events and outcome.text != event["transcript"]:
                raise RequestFailedError("the deltas do not join to the final text")
            outcome.text, outcome.final_delay = event["transcript"], now - outcome.sample.seconds
            outcome.events = outcome.events or [now]
            return
        outcome.events.append(now)
        outcome.text += event["delta"]
        outcome.word_delays += [now - word["end"] for word in event.get("words", ())]


async def _until(socket: aiohttp.ClientWebSocketResponse, *kinds: str) -> dict[str, Any]:
    async for message in socket:
        event: dict[str, Any] = json.loads(message.data)
        if event["type"] in ("error", f"{_TEXT}.failed"):
            raise RequestFailedError(f"the session failed: {json.dumps(event['error'])[:300]}")
        if event["type"] in kinds:
            return event
    raise RequestFailedError("the session broke off before its end")
