"""A transcript as a reply: whole, or as a stream that both OpenAI's and vLLM's clients can read."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from fastapi.responses import JSONResponse, Response

from stapes.server.form import FUNASR_FORMAT, SpeechForm
from stapes.server.request_ids import request_id
from stapes.speech.formats import logprob_entries, render, summary, turns, warnings_for
from stapes.speech.transcript import Delta, Transcript

# Proxies refuse long headers.
_WARNINGS_HEADER_BYTES = 2000
_TEXT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


def whole_reply(transcript: Transcript, form: SpeechForm, seconds_taken: float) -> Response:
    if form.response_format == FUNASR_FORMAT:
        speed = {"processing_time": seconds_taken, "rtf": seconds_taken / transcript.duration}
        return JSONResponse({**summary(transcript, form.extras), "duration": transcript.duration, **speed})
    body = render(transcript, form.response_format, form.extras)
    if form.response_format not in _TEXT_TYPES:
        return Response(body, media_type="application/json")
    warnings = warnings_for(transcript, form.response_format)
    headers = {"X-Stapes-Warnings": _header_json(warnings)} if warnings else None
    return Response(body, headers=headers, media_type=_TEXT_TYPES[form.response_format])


def _header_json(warnings: list[str]) -> str:
    shown = len(warnings)
    while len(json.dumps(warnings[:shown])) > _WARNINGS_HEADER_BYTES:
        shown //= 2
    rest = (
        [f"{len(warnings) - shown} more; response_format=json lists them all"]
        if shown < len(warnings)
        else []
    )
    return json.dumps(warnings[:shown] + rest)


async def event_frames(
    events: AsyncIterator[Delta | Transcript], form: SpeechForm, model: str
) -> AsyncGenerator[dict[str, Any]]:
    noun = "translation" if form.options.task == "translate" else "transcription"
    head = {
        "id": f"{form.options.task}-{request_id.get()}",
        "object": f"{noun}.chunk",
        "created": int(time.time()),
        "model": model,
    }

    def delta_frame(delta: Delta, **ending: Any) -> dict[str, Any]:
        body: dict[str, Any] = {"type": "transcript.text.delta", "delta": delta.text}
        if "logprobs" in form.extras:
            body["logprobs"] = logprob_entries(delta.logprobs)
        choice = {"index": 0, "delta": {"content": delta.text}, **ending}
        usage = {"usage": _usage(delta)} if form.continuous_usage else {}
        return {**head, **body, "choices": [choice], **usage}

    async for event in events:
        if isinstance(event, Delta):
            yield delta_frame(event)
            continue
        for turn in turns(event) if form.response_format == "diarized_json" else ():
            yield {**head, **turn, "choices": []}
        end = Delta("", [], event.prompt_tokens, len(event.tokens))
        yield delta_frame(end, finish_reason=event.finish_reason, stop_reason=None)
        yield {
            **head,
            "type": "transcript.text.done",
            **summary(event, form.extras),
            "choices": [],
            "usage": _usage(end),
        }


def _usage(counts: Delta) -> dict[str, Any]:
    return {
        "type": "tokens",
        "input_tokens": counts.prompt_tokens,
        "prompt_tokens": counts.prompt_tokens,
        "output_tokens": counts.output_tokens,
        "completion_tokens": counts.output_tokens,
        "total_tokens": counts.prompt_tokens + counts.output_tokens,
    }
