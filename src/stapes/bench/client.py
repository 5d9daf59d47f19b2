"""One request to a server, and the times at which its text came."""

import base64
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from stapes.bench.samples import Sample

BACKENDS = {
    "openai-audio": "/v1/audio/transcriptions",
    "openai-chat": "/v1/chat/completions",
    "openai-realtime": "/v1/realtime",
}
_INSTRUCTION = "Transcribe the audio."
# Less than uvicorn's 5, or a request could be sent on a connection that the server is just closing.
_KEEP_ALIVE_SECONDS = 3
_CONNECT_TIMEOUT_SECONDS = 60  # Long enough for a server that is slow to accept under load.
_MIN_HIDDEN_KEY_LENGTH = 4  # Hiding a shorter key would garble the message.
MAX_ERROR_CHARACTERS = 300  # of a server's reply, as quoted in an error
_STREAM_FIELDS = ("stream", "stream_include_usage", "stream_continuous_usage_stats")


class RequestFailedError(Exception):
    """The server reported an error, or its reply was incomplete."""


@dataclass(frozen=True, kw_only=True)
class Target:
    """The server under test, and what is sent to it with every request."""

    base_url: str
    backend: str = "openai-audio"
    endpoint: str = BACKENDS["openai-audio"]
    stream: bool = True
    fields: dict[str, Any] = field(default_factory=dict)  # sent with every request; None takes one out
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    verify: bool = True

    @property
    def gives_transcripts(self) -> bool:
        translates = self.endpoint.endswith("translations") or self.fields.get("task") == "translate"
        return not translates and self.fields.get("response_format") not in ("srt", "vtt")

    def without_key(self, text: str) -> str:
        """Hide the API key in an error message. Some servers quote the key that they refuse."""
        key = self.headers.get("authorization", "").rpartition(" ")[2]
        return text.replace(key, "(hidden)") if len(key) >= _MIN_HIDDEN_KEY_LENGTH else text

    def session(self) -> aiohttp.ClientSession:
        """Open a client session. Requests have no time limit, since the last of many waits for all others."""
        return aiohttp.ClientSession(
            headers=self.headers,
            connector=aiohttp.TCPConnector(limit=0, ssl=self.verify, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS),
        )


@dataclass
class Outcome:
    """The times, text and token counts of one request. The client fills it in as the reply arrives."""

    sample: Sample
    start: float
    queued: float = 0.0  # seconds before the start, waiting for a free client
    events: list[float] = field(default_factory=list)  # seconds from the start to each frame with a token
    text: str = ""  # empty on failure, so that the error rate counts every word as dropped
    input_tokens: int | None = None  # as the server counted them
    output_tokens: int | None = None
    error: str = ""
    # Of a live session: from each word's end to its delta, and from the audio's end to the final text.
    word_delays: list[float] = field(default_factory=list)
    final_delay: float | None = None

    @property
    def ttft(self) -> float:
        return self.events[0] if self.events else 0.0

    @property
    def latency(self) -> float:
        return self.events[-1] if self.events else 0.0


async def post_request(
    http: aiohttp.ClientSession, target: Target, outcome: Outcome, request_id: str
) -> None:
    """Send one HTTP request, and record its reply in `outcome`."""
    make_body = _transcription_form if target.backend == "openai-audio" else _chat_body
    body = make_body(target, outcome.sample)
    url, outcome.start = target.base_url + target.endpoint, time.perf_counter()
    async with http.post(
        url, data=body, headers={"x-request-id": request_id}, allow_redirects=False
    ) as reply:
        if reply.status != 200:
            raise RequestFailedError(await describe_http_error(reply))
        # Some servers send a stream under another type.
        first = await reply.content.readany()
        if reply.content_type == "text/event-stream" or first.startswith((b"data:", b"event:")):
            await _read_stream(_lines(first, reply), outcome)
        else:
            _read_reply((first + await reply.content.read()).decode(), reply.content_type, outcome)


async def describe_http_error(reply: aiohttp.ClientResponse) -> str:
    return f"HTTP {reply.status} {(await reply.text(errors='replace'))[:MAX_ERROR_CHARACTERS]}"


def _transcription_form(target: Target, sample: Sample) -> aiohttp.FormData:
    streaming = dict.fromkeys(_STREAM_FIELDS, True) if target.stream else {}
    fields = sample.clip.fields | streaming | target.fields
    form = aiohttp.FormData(quote_fields=False)
    form.add_field("file", sample.data, filename=sample.name.encode("ascii", "replace").decode())
    for name, given in fields.items():
        if given is None:
            continue
        for value in given if isinstance(given, list) else [given]:
            form.add_field(name, value if isinstance(value, str) else json.dumps(value))
    return form


def _chat_body(target: Target, sample: Sample) -> aiohttp.JsonPayload:
    audio = {"data": base64.b64encode(sample.data).decode(), "format": sample.name.rpartition(".")[2].lower()}
    content = [
        {"type": "text", "text": sample.clip.prompt or _INSTRUCTION},
        {"type": "input_audio", "input_audio": audio},
    ]
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if target.stream else {}
    fields = {"messages": [{"role": "user", "content": content}], **streaming, **target.fields}
    return aiohttp.JsonPayload({name: value for name, value in fields.items() if value is not None})


def _read_reply(body: str, content_type: str, outcome: Outcome) -> None:
    outcome.events = [time.perf_counter() - outcome.start]
    if content_type == "text/plain":
        outcome.text = body
        return
    reply = _check_frame(json.loads(body), outcome)
    text = reply["text"] if "text" in reply else reply["choices"][0]["message"]["content"]
    outcome.text += text


async def _read_stream(lines: AsyncIterator[str], outcome: Outcome) -> None:
    """Read server-sent events in vLLM's format or OpenAI's.

    Status 200 proves nothing, as a server can fail after it has sent its headers.
    """
    ended, event = False, ""
    async for line in lines:
        name, _, data = (part.strip() for part in line.partition(":"))
        if name == "event":
            event = data
        elif not line:  # An empty line ends an event.
            event = ""
        if name != "data":
            continue
        if event == "error":
            raise RequestFailedError(f"HTTP 200 with an error: {data[:MAX_ERROR_CHARACTERS]}")
        now = time.perf_counter() - outcome.start
        if data == "[DONE]":
            ended = True
            continue
        frame = _check_frame(json.loads(data), outcome)
        if choices := frame.get("choices"):
            if "progress" in frame and not (frame.get("delta") or choices[0].get("finish_reason")):
                continue  # It holds no token.
            outcome.events.append(now)
            outcome.text += choices[0]["delta"].get("content") or ""
            if choices[0].get("finish_reason") in ("error", "abort"):
                raise RequestFailedError(f"the stream ended with finish_reason {choices[0]['finish_reason']}")
        elif frame.get("type") == "transcript.text.delta":
            outcome.events.append(now)
            outcome.text += frame["delta"]
        elif frame.get("type") == "transcript.text.done":
            ended, outcome.text = True, outcome.text or frame["text"]
            outcome.events = outcome.events or [now]
    if not (ended and outcome.events):
        raise RequestFailedError(
            "the stream had no text frame" if ended else "the stream broke off before its end"
        )


async def _lines(unfinished: bytes, reply: aiohttp.ClientResponse) -> AsyncIterator[str]:
    """Yield the reply's lines, starting with `unfinished`. aiohttp's own reader refuses long ones."""
    while True:
        *lines, unfinished = unfinished.split(b"\n")
        for line in lines:
            yield line.decode().strip()
        if not (chunk := await reply.content.readany()):
            yield unfinished.decode().strip()
            return
        unfinished += chunk


def _check_frame(frame: dict[str, Any], outcome: Outcome) -> dict[str, Any]:
    """Raise if a frame reports an error, and otherwise record its usage."""
    if frame.get("error") or "error" in (frame.get("type"), frame.get("object")):
        error = json.dumps(frame.get("error") or frame)
        raise RequestFailedError(f"HTTP 200 with an error: {error[:MAX_ERROR_CHARACTERS]}")
    usage = frame.get("usage") or {}
    if (given := usage.get("prompt_tokens", usage.get("input_tokens"))) is not None:
        outcome.input_tokens = int(given)
    if (generated := usage.get("completion_tokens", usage.get("output_tokens"))) is not None:
        outcome.output_tokens = int(generated)
    return frame
