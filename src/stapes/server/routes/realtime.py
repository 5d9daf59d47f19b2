"""WebSocket /v1/realtime, in OpenAI's dialect or, after a first update with `model` at its top, in vLLM's."""

import asyncio
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, WebSocket

from stapes.audio.pcm import PcmReader
from stapes.config.validation import Text, validate
from stapes.errors import InvalidRequestError, shown
from stapes.generation.messages import from_base64
from stapes.server.errors import UnknownModelError
from stapes.server.json_body import MAX_INLINE_FRAME_CHARS, parse_frame
from stapes.server.protocol import realtime as protocol
from stapes.server.protocol.errors import ErrorInfo
from stapes.server.protocol.realtime import LOGPROBS, SessionConfig, SessionUpdate, merge_options
from stapes.server.query import read_query
from stapes.server.realtime.websocket import QUERY_OPTIONS, WebSocketConnection
from stapes.server.state import ServerState, state_of
from stapes.speech.formats import logprob_entries, summary
from stapes.speech.live.events import Event, SpeechStarted, SpeechStopped, Update, UtteranceEnded
from stapes.speech.transcript import Transcript
from stapes.utils.threads import off_loop

# The extras of `speech.formats.summary`, by their names in the session's `include`.
_SUMMARY_EXTRAS = {LOGPROBS: "logprobs", "words": "word", "segments": "segment", "srt": "srt", "vtt": "vtt"}
# An error repeats the id of the client's event, so only this much of it is kept.
_MAX_EVENT_ID_CHARS = 512
# Enough random bytes that no two ids are the same.
_ID_BYTES = 12

router = APIRouter()


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    await RealtimeConnection(socket, state_of(socket)).run()


class _EventError(InvalidRequestError):
    """A refusal with one of the protocol's own error codes."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.code = code


class RealtimeConnection(WebSocketConnection):
    """A transcription session. An item is the audio of one turn, which a pause or a commit ends."""

    subprotocols = ("realtime",)

    def __init__(self, socket: WebSocket, state: ServerState) -> None:
        super().__init__(socket, state.registry, state.budget, state.sessions)
        self._session_id = _new_id("sess")
        self._config = SessionConfig()
        # Only OpenAI's clients send an intent. Otherwise the first update decides.
        self._dialect: Literal["openai", "vllm"] | None = (
            "openai" if "intent" in socket.query_params else None
        )
        self._client_event_id: str | None = None  # of the event that is being handled
        self._item_id = _new_id("item")
        self._previous_item_id: str | None = None
        self._item_has_text = False
        self._item_start = 0.0  # in seconds of audio
        self._tail = ""  # as last sent
        self._idle_since_ms: int | None = 0  # in the audio; None while somebody speaks

    @property
    def _is_vllm(self) -> bool:
        return self._dialect == "vllm"

    async def on_open(self) -> None:
        query = read_query(self.socket, ("intent", *QUERY_OPTIONS), "send it in a session.update")
        validate(Literal["transcription"], "intent", query.pop("intent", "transcription"))
        await self._apply(self._config.with_transcription(query))
        session = self._config.info(self._session_id)
        await self._emit(
            {
                "type": "session.created",
                "id": self._session_id,
                "created": int(time.time()),
                "session": session,
            }
        )

    async def on_frame(self, frame: str | bytes) -> None:
        self._client_event_id = None
        event = await self._parse_event(frame)
        if event_id := event.pop("event_id", None):
            self._client_event_id = validate(Text, "event_id", event_id)[:_MAX_EVENT_ID_CHARS]
        match event.pop("type", None):
            case "input_audio_buffer.append":
                await self.feed(await _decode_audio(event.get("audio")))
            case "input_audio_buffer.commit":
                await self._commit(is_final=validate(bool, "final", event.get("final", False)))
            case "input_audio_buffer.clear":
                await self.discard()
                self._begin_item(self.session.seconds)
                self._idle_since_ms = _ms(self.session.seconds)
                await self._emit({"type": "input_audio_buffer.cleared"})
            case "session.update" if self._is_vllm or (self._dialect is None and _is_vllm_update(event)):
                await self._update_vllm_session(event)
            case "session.update":
                await self._update_session(event, "session.updated")
            case "transcription_session.update" if not self._is_vllm:
                await self._update_session(event, "transcription_session.updated")
            case kind:
                raise _EventError("unknown_event", f"the event {shown(kind)} is not supported", "type")

    async def _parse_event(self, frame: str | bytes) -> dict[str, Any]:
        if isinstance(frame, bytes):
            raise _EventError("invalid_event", "events are JSON in text frames, with their audio in base64")
        try:
            event = await parse_frame(frame, self.limits)
        except InvalidRequestError as error:
            raise _EventError("invalid_json", str(error)) from None
        if not isinstance(event, dict):
            raise _EventError("invalid_event", "an event must be a JSON object")
        return event

    async def _update_session(
        self, event: dict[str, Any], reply_type: Literal["session.updated", "transcription_session.updated"]
    ) -> None:
        # On a thread, as the session may have a great many keys.
        update = await asyncio.to_thread(SessionUpdate.parse, event.get("session"))
        await self._apply(self._config.updated(update))
        self._dialect = "openai"
        session = self._config.info(self._session_id)
        await self._emit({"type": reply_type, "session": session, "warnings": update.warnings()})

    async def _update_vllm_session(self, event: dict[str, Any]) -> None:
        """Applies vLLM's flat update. Any option of a live session may stand beside `model`."""
        if not self._is_vllm:
            self._dialect, self.reader = "vllm", PcmReader()
            self._config = replace(self._config, turn_detection=None)
        fields = merge_options(self._config.transcription, event)  # The first are from the query string.
        model = fields.pop("model", None)
        await self.configure(await self.make_options(fields), model)

    async def _apply(self, config: SessionConfig) -> None:
        """Checks a new configuration as a whole, and only then changes the session."""
        self.registry.get(model := config.transcription.get("model"))
        size = len(msgspec.json.encode(config.transcription))
        self.limits.check("max_text_length", size, "the settings pass the limit of {} bytes")
        options = await self.make_options(await asyncio.to_thread(config.live_fields))
        if options.speech.spk and config.turn_detection:
            message = "spk needs turn_detection to be null, as it goes by all of an item"
            raise InvalidRequestError(message, "spk")
        if config.idle_timeout_ms and options.speech.speech_filter is None:
            raise InvalidRequestError("idle_timeout_ms needs vad_filter, to find silence", "idle_timeout_ms")
        await self.check(options, model)

        if config.turn_detection and not self._config.turn_detection and self.has_audio:
            await self._commit(is_final=True)  # No turn's end would ever complete that item.
        await self.configure(options, model)
        if (config.encoding, config.rate) != (self.reader.encoding, self.reader.rate):
            self.session.feed(self.reader.drain())
            self.reader = PcmReader(config.encoding, config.rate)
        if config.idle_timeout_ms != self._config.idle_timeout_ms and self._idle_since_ms is not None:
            self._idle_since_ms = _ms(self.session.seconds)
        self._config = config

    async def _commit(self, *, is_final: bool) -> None:
        """Ends the current item at the client's request, and sends its transcript."""
        if self._is_vllm and not is_final:  # It asks for decoding to begin, which happens by itself here.
            return
        if not self.has_audio:
            code = "invalid_audio" if self._is_vllm else "input_audio_buffer_commit_empty"
            raise _EventError(code, "there is no audio to commit")
        if not self._config.turn_detection:
            await self._emit_committed()
            await self.flush()
            return await self._complete_item()
        item_id = self._item_id
        await self.flush()
        if item_id == self._item_id:  # No turn was open, but the client waits for an answer.
            await self._emit_committed()
            await self._complete_item()

    async def finalize(self) -> None:
        if self.has_audio:
            await self._commit(is_final=True)

    async def on_event(self, event: Event) -> None:
        match event:
            case Update():
                await self._emit_update(event)
            case SpeechStarted(seconds):
                await self._emit_timeouts(_ms(seconds))
                self._idle_since_ms = None
                if self._config.turn_detection:
                    await self._emit(
                        {
                            "type": "input_audio_buffer.speech_started",
                            "item_id": self._item_id,
                            "audio_start_ms": _ms(seconds),
                        }
                    )
            case SpeechStopped(seconds):
                self._idle_since_ms = _ms(seconds)
                if self._config.turn_detection:
                    await self._emit(
                        {
                            "type": "input_audio_buffer.speech_stopped",
                            "item_id": self._item_id,
                            "audio_end_ms": _ms(seconds),
                        }
                    )
                    await self._emit_committed()
            case UtteranceEnded() if self._config.turn_detection:
                await self._complete_item()

    async def on_caught_up(self) -> None:
        await self._emit_timeouts(_ms(self.session.seconds))

    async def _emit_timeouts(self, now_ms: int) -> None:
        """Sends one event for each full `idle_timeout_ms` of audio in which nobody has spoken."""
        timeout = self._config.idle_timeout_ms
        while timeout and (start := self._idle_since_ms) is not None and start + timeout <= now_ms:
            self._idle_since_ms = start + timeout
            await self._emit(
                {
                    "type": "input_audio_buffer.timeout_triggered",
                    "item_id": self._item_id,
                    "audio_start_ms": start,
                    "audio_end_ms": start + timeout,
                }
            )

    async def _emit_update(self, update: Update) -> None:
        """Sends the text that has become final and, if the client asked for it, the tail that follows."""
        include = self._config.include
        if update.text:
            text = self._without_leading_space(update.text)
            self._item_has_text = True
            if self._is_vllm:
                await self.send({"type": "transcription.delta", "delta": text})
            else:
                await self._emit(self._delta_event(text, update, include))
        if "tail" in include and (update.text or update.tail != self._tail):
            self._tail = update.tail
            await self._emit(
                {
                    "type": "conversation.item.input_audio_transcription.tail",
                    "item_id": self._item_id,
                    "content_index": 0,
                    "tail": self._without_leading_space(update.tail),
                }
            )

    def _without_leading_space(self, text: str) -> str:
        """Strips the space before an item's first word. Later pieces keep theirs, so that they join."""
        return text if self._item_has_text else text.lstrip()

    def _delta_event(self, text: str, update: Update, include: tuple[str, ...]) -> protocol.TranscriptDelta:
        event: protocol.TranscriptDelta = {
            "type": "conversation.item.input_audio_transcription.delta",
            "item_id": self._item_id,
            "content_index": 0,
            "delta": text,
        }
        if LOGPROBS in include:
            event["logprobs"] = logprob_entries(update.logprobs)
        if "words" in include:
            event["words"] = [
                {"word": word.word.strip(), "start": word.start, "end": word.end} for word in update.words
            ]
        return event

    async def _emit_committed(self) -> None:
        if not self._is_vllm:
            await self._emit(
                {
                    "type": "input_audio_buffer.committed",
                    "item_id": self._item_id,
                    "previous_item_id": self._previous_item_id,
                }
            )

    async def _complete_item(self) -> None:
        """Sends the item's whole transcript, and begins the next item."""
        transcript = await self.take_transcript()
        extras = [_SUMMARY_EXTRAS[name] for name in self._config.include if name in _SUMMARY_EXTRAS]
        body = await off_loop(len(transcript.text), partial(summary, transcript, extras))
        if self._is_vllm:
            await self.send({"type": "transcription.done", **body, "usage": _token_usage(transcript)})
        else:
            completed: protocol.TranscriptCompleted = {
                "type": "conversation.item.input_audio_transcription.completed",
                "item_id": self._item_id,
                "content_index": 0,
                "transcript": body.pop("text"),
                "usage": {"type": "duration", "seconds": round(transcript.duration - self._item_start, 3)},
            }
            await self._emit(completed, **body)
        self._previous_item_id = self._item_id
        self._begin_item(transcript.duration)

    def _begin_item(self, start: float) -> None:
        self._item_id, self._item_start = _new_id("item"), start
        self._item_has_text, self._tail = False, ""

    async def _emit(self, event: protocol.ServerEvent, /, **more: object) -> None:
        """Sends one of OpenAI's events, with a new id."""
        await self.send({"type": event["type"], "event_id": _new_id("event"), **event, **more})

    def error_frame(self, error: Exception, info: ErrorInfo) -> Mapping[str, object]:
        if isinstance(error, _EventError):
            code = error.code
        elif isinstance(error, UnknownModelError):
            code = "model_not_found"
        else:
            code = "invalid_event" if info["code"] == 400 else "processing_error"
        if self._is_vllm:
            return {"type": "error", "error": info["message"], "code": code}
        kind = "invalid_request_error" if info["code"] < 500 else "server_error"
        details = {**info, "type": kind, "code": code, "event_id": self._client_event_id}
        return {"type": "error", "event_id": _new_id("event"), "error": details, "code": code}


def _is_vllm_update(event: dict[str, Any]) -> bool:
    return "model" in event and "session" not in event


async def _decode_audio(encoded: object) -> bytes:
    if not isinstance(encoded, str):
        raise _EventError("invalid_audio", "audio must be text in base64", "audio")
    try:
        decode = partial(from_base64, encoded, "audio")
        return decode() if len(encoded) < MAX_INLINE_FRAME_CHARS else await asyncio.to_thread(decode)
    except InvalidRequestError as error:
        raise _EventError("invalid_audio", str(error), "audio") from None


def _ms(seconds: float) -> int:
    return round(seconds * 1000)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(_ID_BYTES)}"


def _token_usage(transcript: Transcript) -> dict[str, int]:
    prompt_tokens, completion_tokens = transcript.prompt_tokens, len(transcript.tokens)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
