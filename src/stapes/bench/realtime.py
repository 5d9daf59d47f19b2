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

from stapes.bench.client import MAX_ERROR_CHARACTERS, Outcome, RequestFailedError, Target

_FRAME_SECONDS = 0.1  # of audio in each message
_TRANSCRIPTION = "conversation.item.input_audio_transcription"


async def run_session(http: aiohttp.ClientSession, target: Target, outcome: Outcome, request_id: str) -> None:
    """Stream one sample in real time, and record when its words arrive in `outcome`.

    The clock starts with the first sample. Each frame is sent when its last sample would have been spoken.
    """
    with wave.open(io.BytesIO(outcome.sample.data)) as file:
        rate, channels = file.getframerate(), file.getnchannels()
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, channels)
    url = f"{target.base_url}{target.endpoint}?intent=transcription"
    async with http.ws_connect(url, headers={"x-request-id": request_id}, max_msg_size=0) as socket:
        await _next_event(socket, "session.created")
        await socket.send_json({"type": "session.update", "session": _session_config(target, outcome, rate)})
        await _next_event(socket, "session.updated")
        outcome.start = time.perf_counter()
        sending = asyncio.create_task(
            _send_audio(socket, samples.mean(1).astype("<i2").tobytes(), rate, outcome)
        )
        try:
            await _receive_text(socket, outcome)
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)


def _session_config(target: Target, outcome: Outcome, rate: int) -> dict[str, Any]:
    fields = outcome.sample.clip.fields | target.fields
    audio_input = {
        "format": {"type": "audio/pcm", "rate": rate},
        "transcription": {name: value for name, value in fields.items() if value is not None},
        "turn_detection": None,
    }
    return {"type": "transcription", "audio": {"input": audio_input}, "include": ["words"]}


async def _send_audio(
    socket: aiohttp.ClientWebSocketResponse, pcm: bytes, rate: int, outcome: Outcome
) -> None:
    size = 2 * round(rate * _FRAME_SECONDS)
    for start in range(0, len(pcm), size):
        frame = pcm[start : start + size]
        await asyncio.sleep(outcome.start + (start + len(frame)) / 2 / rate - time.perf_counter())
        await socket.send_json(
            {"type": "input_audio_buffer.append", "audio": base64.b64encode(frame).decode()}
        )
    await socket.send_json({"type": "input_audio_buffer.commit"})


async def _receive_text(socket: aiohttp.ClientWebSocketResponse, outcome: Outcome) -> None:
    while True:
        event = await _next_event(socket, f"{_TRANSCRIPTION}.delta", f"{_TRANSCRIPTION}.completed")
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


async def _next_event(socket: aiohttp.ClientWebSocketResponse, *kinds: str) -> dict[str, Any]:
    async for message in socket:
        event: dict[str, Any] = json.loads(message.data)
        if event["type"] in ("error", f"{_TRANSCRIPTION}.failed"):
            raise RequestFailedError(
                f"the session failed: {json.dumps(event['error'])[:MAX_ERROR_CHARACTERS]}"
            )
        if event["type"] in kinds:
            return event
    raise RequestFailedError("the session broke off before its end")
