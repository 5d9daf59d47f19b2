"""WebSocket /v1/realtime, in OpenAI's dialect or, after a first update with `model` at its top, in vLLM's."""

import asyncio
import time
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, WebSocket

from stapes.audio.pcm import PcmReader
from stapes.errors import InvalidRequestError
from stapes.generation.messages import from_base64
from stapes.server.errors import UnknownModelError
from stapes.server.json_body import SMALL_FRAME, parse_frame
from stapes.server.protocol.realtime import LOGPROBS, RealtimeSettings, merged_options
from stapes.server.query import take_query
from stapes.server.realtime.connection import QUERY_OPTIONS, LiveConnection
from stapes.server.state import ServerState, state_of
from stapes.speech.formats import logprob_entries, summary
from stapes.speech.live.events import Event, SpeechStarted, SpeechStopped, Update, UtteranceEnded
from stapes.speech.transcript import Transcript
from stapes.utils import checks
from stapes.utils.threads import off_loop

_TEXT = "conversation.item.input_audio_transcription"
_SUMMARY_EXTRAS = {LOGPROBS: "logprobs", "words": "word", "segments": "segment", "srt": "srt", "vtt": "vtt"}


class _EventError(InvalidRequestError):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.code = code


router = APIRouter()


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    await RealtimeConnection(socket, state_of(socket)).run()


class RealtimeConnection(LiveConnection):
    subprotocols = ("realtime",)

    def __init__(self, socket: WebSocket, state: ServerState) -> None:
        super().__init__(socket, state.registry, state.budget, state.sessions)
        self._id = _new_id("sess")
        self._settings = RealtimeSettings()
        self._is_vllm: bool | None = False if "intent" in socket.query_params else None
        self._event_id: str | None = None  # of the client's event in hand
        self._item = _new_id("item")
        self._previous_item: str | None = None
        self._has_text = False  # whether the item has
        self._tail = ""
        self._item_start = 0.0
        self._idle_since_ms: int | None = 0  # in the audio; None while somebody speaks

    async def greet(self) -> None:
        query = take_query(self.socket, ("intent", "model", *QUERY_OPTIONS), "send it in a session.update")
        checks.one_of("transcription")("intent", query.pop("intent", "transcription"))
        await self._apply(self._settings.with_transcription(query))
        session = self._settings.described(self._id)
        await self._say("session.created", id=self._id, created=int(time.time()), session=session)

    async def on_frame(self, frame: str | bytes) -> None:
        self._event_id = None
        event = await self._parsed(frame)
        self._event_id = checks.text("event_id", event.pop("event_id", None) or "")[:512] or None
        match event.pop("type", None):
            case "input_audio_buffer.append":
                await self.feed(await _audio_of(event.get("audio")))
            case "input_audio_buffer.commit":
                await self._commit(is_final=checks.boolean("final", event.get("final", False)))
            case "input_audio_buffer.clear":
                await self.discard()
                self._begin_item(None)
                self._idle_since_ms = _ms(self.session.seconds)
                await self._say("input_audio_buffer.cleared")
            case "session.update" if self._is_vllm or (self._is_vllm is None and _is_vllms(event)):
                await self._update_as_vllm(event)
            case "session.update" | "transcription_session.update" as kind if not self._is_vllm:
                await self._apply(self._settings.updated(event.get("session")))
                self._is_vllm = False
                session = self._settings.described(self._id)
                await self._say(f"{kind}d", session=session, warnings=self._settings.warnings)
            case kind:
                raise _EventError("unknown_event", f"the event {checks.shown(kind)} is not supported", "type")

    async def _parsed(self, frame: str | bytes) -> dict[str, Any]:
        if isinstance(frame, bytes):
            raise _EventError("invalid_event", "events are JSON in text frames, with their audio in base64")
        try:
            event = await parse_frame(frame, self.limits)
        except InvalidRequestError as error:
            raise _EventError("invalid_json", str(error)) from None
        if not isinstance(event, dict):
            raise _EventError("invalid_event", "an event must be a JSON object")
        return event

    async def _update_as_vllm(self, event: dict[str, Any]) -> None:
        """Any option of a live session may stand beside `model`."""
        if not self._is_vllm:
            self._is_vllm, self.reader = True, PcmReader()
            self._settings = replace(self._settings, detection=None)
        fields = merged_options(self._settings.transcription, event)  # The first are from the query string.
        self.registry.get(fields.pop("model", None))
        await self.configure(await self.read_options(fields))

    async def _apply(self, settings: RealtimeSettings) -> None:
        self.registry.get(settings.transcription.get("model"))
        self.limits.check(
            "max_text_length",
            len(msgspec.json.encode(settings.transcription)),
            "the settings pass the limit of {} bytes",
        )
        options = await self.read_options(await asyncio.to_thread(settings.option_fields))
        if options.speech.spk and settings.detection:
            raise InvalidRequestError(
                "spk needs turn_detection to be null, as it goes by all of an item", "spk"
            )
        if settings.idle_timeout_ms and options.speech.speech_filter is None:
            raise InvalidRequestError("idle_timeout_ms needs vad_filter, to find silence", "idle_timeout_ms")
        self.model.transcriber.check(options.speech)
        if settings.detection and not self._settings.detection and self.has_audio:
            await self._commit(is_final=True)  # No turn's end would ever complete that item.
        await self.configure(options)
        if (settings.encoding, settings.rate) != (self.reader.encoding, self.reader.rate):
            self.session.feed(self.reader.drain())
            self.reader = PcmReader(settings.encoding, settings.rate)
        if settings.idle_timeout_ms != self._settings.idle_timeout_ms and self._idle_since_ms is not None:
            self._idle_since_ms = _ms(self.session.seconds)
        self._settings = settings

    async def _commit(self, *, is_final: bool) -> None:
        if self._is_vllm and not is_final:  # It asks for decoding to begin, which it does by itself.
            return
        if not self.has_audio:
            code = "invalid_audio" if self._is_vllm else "input_audio_buffer_commit_empty"
            raise _EventError(code, "there is no audio to commit")
        if not self._settings.detection:
            await self._say_committed()
            await self.flush()
            return await self._complete()
        item = self._item
        await self.flush()
        if item == self._item:  # No turn was open, but the client waits for an answer.
            await self._say_committed()
            await self._complete()

    async def conclude(self) -> None:
        if self.has_audio:
            await self._commit(is_final=True)

    async def on_event(self, event: Event) -> None:
        match event:
            case Update():
                await self._say_update(event)
            case SpeechStarted(seconds):
                await self._say_timeouts(_ms(seconds))
                self._idle_since_ms = None
                if self._settings.detection:
                    await self._say(
                        "input_audio_buffer.speech_started", item_id=self._item, audio_start_ms=_ms(seconds)
                    )
            case SpeechStopped(seconds):
                self._idle_since_ms = _ms(seconds)
                if self._settings.detection:
                    await self._say(
                        "input_audio_buffer.speech_stopped", item_id=self._item, audio_end_ms=_ms(seconds)
                    )
                    await self._say_committed()
            case UtteranceEnded() if self._settings.detection:
                await self._complete()

    async def on_caught_up(self) -> None:
        await self._say_timeouts(_ms(self.session.seconds))

    async def _say_timeouts(self, now_ms: int) -> None:
        """Sends one event for each full `idle_timeout_ms` of audio in which nobody has spoken."""
        timeout = self._settings.idle_timeout_ms
        while timeout and (start := self._idle_since_ms) is not None and start + timeout <= now_ms:
            self._idle_since_ms = start + timeout
            await self._say(
                "input_audio_buffer.timeout_triggered",
                item_id=self._item,
                audio_start_ms=start,
                audio_end_ms=start + timeout,
            )

    async def _say_update(self, update: Update) -> None:
        include, place = self._settings.include, {"item_id": self._item, "content_index": 0}
        if update.text:
            delta, self._has_text = update.text if self._has_text else update.text.lstrip(), True
            extras: dict[str, Any] = (
                {"logprobs": logprob_entries(update.logprobs)} if LOGPROBS in include else {}
            )
            if "words" in include:
                extras["words"] = [
                    {"word": w.word.strip(), "start": w.start, "end": w.end} for w in update.words
                ]
            if self._is_vllm:
                await self.send({"type": "transcription.delta", "delta": delta})
            else:
                await self._say(f"{_TEXT}.delta", **place, delta=delta, **extras)
        if "tail" in include and (update.text or update.tail != self._tail):
            self._tail = update.tail
            await self._say(
                f"{_TEXT}.tail", **place, tail=update.tail if self._has_text else update.tail.lstrip()
            )

    async def _say_committed(self) -> None:
        if not self._is_vllm:
            await self._say(
                "input_audio_buffer.committed", item_id=self._item, previous_item_id=self._previous_item
            )

    async def _complete(self) -> None:
        transcript = await self.take_transcript()
        extras = [_SUMMARY_EXTRAS[name] for name in self._settings.include if name in _SUMMARY_EXTRAS]
        body = await off_loop(len(transcript.text), partial(summary, transcript, extras))
        if self._is_vllm:
            await self.send({"type": "transcription.done", **body, "usage": _token_usage(transcript)})
        else:
            usage = {"type": "duration", "seconds": round(transcript.duration - self._item_start, 3)}
            place = {"item_id": self._item, "content_index": 0}
            await self._say(f"{_TEXT}.completed", **place, transcript=body.pop("text"), usage=usage, **body)
        self._begin_item(transcript)

    def _begin_item(self, completed: Transcript | None) -> None:
        self._previous_item = self._item if completed else self._previous_item
        self._item, self._has_text, self._tail = _new_id("item"), False, ""
        self._item_start = completed.duration if completed else self.session.seconds

    async def _say(self, kind: str, **fields: Any) -> None:
        await self.send({"type": kind, "event_id": _new_id("event"), **fields})

    def error_frame(self, error: Exception, body: dict[str, Any]) -> dict[str, Any]:
        code = "invalid_event" if body["code"] == 400 else "processing_error"
        if isinstance(error, UnknownModelError | _EventError):
            code = getattr(error, "code", "model_not_found")
        if self._is_vllm:
            return {"type": "error", "error": body["message"], "code": code}
        kind = "invalid_request_error" if body["code"] < 500 else "server_error"
        details = body | {"type": kind, "code": code, "event_id": self._event_id}
        return {"type": "error", "event_id": _new_id("event"), "error": details, "code": code}


def _is_vllms(update: dict[str, Any]) -> bool:
    return "model" in update and "session" not in update


async def _audio_of(encoded: Any) -> bytes:
    try:
        if not isinstance(encoded, str):
            raise InvalidRequestError("audio must be text in base64")
        decode = partial(from_base64, encoded, "audio")
        return decode() if len(encoded) < SMALL_FRAME else await asyncio.to_thread(decode)
    except InvalidRequestError as error:
        raise _EventError("invalid_audio", str(error), "audio") from None


def _ms(seconds: float) -> int:
    return round(seconds * 1000)


def _new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


def _token_usage(transcript: Transcript) -> dict[str, int]:
    given, generated = transcript.prompt_tokens, len(transcript.tokens)
    return {"prompt_tokens": given, "completion_tokens": generated, "total_tokens": given + generated}
