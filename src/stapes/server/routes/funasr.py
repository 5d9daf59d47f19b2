"""WebSocket /ws: FunASR's text commands, and frames of audio that are each answered with all text so far."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import APIRouter, WebSocket

from stapes.errors import InvalidRequestError, shown
from stapes.server.protocol.errors import ErrorInfo
from stapes.server.protocol.form import BOOLEANS
from stapes.server.protocol.funasr import (
    LiveResult,
    Sentence,
    parse_command,
    parse_options,
    parse_replacements,
)
from stapes.server.protocol.realtime import merge_options
from stapes.server.query import read_query
from stapes.server.realtime.websocket import QUERY_OPTIONS, WebSocketConnection
from stapes.server.state import ServerState, state_of
from stapes.speech.live.events import Event, SpeechStarted, Update, UtteranceEnded
from stapes.speech.transcript import Segment

router = APIRouter()


# FunASR's live server answers on any path, and its clients give none.
@router.websocket("/ws")
@router.websocket("/")
async def funasr(socket: WebSocket) -> None:
    await FunAsrConnection(socket, state_of(socket)).run()


class FunAsrConnection(WebSocketConnection):
    """A session in FunASR's protocol. It takes audio between START and STOP."""

    subprotocols = ("binary",)

    def __init__(self, socket: WebSocket, state: ServerState) -> None:
        super().__init__(socket, state.registry, state.budget, state.sessions)
        self._fields: dict[str, Any] = {}  # the options that the client has set
        self._replacements: dict[str, str] = {}
        self._is_started = False
        self._has_refused_audio = False  # Audio before START gets one error, and not one for each frame.
        self._start_seconds = 0.0  # the session's time at START, from which results count
        self._clear_result()

    def _clear_result(self) -> None:
        # Encoded once, as each is sent again with every result.
        self._sentences: list[msgspec.Raw] = []
        self._warnings: list[str] = []
        # Of the current utterance.
        self._committed_text = self._tail = ""
        self._partial_start = self._start_seconds

    async def on_open(self) -> None:
        await self._set_options(read_query(self.socket, QUERY_OPTIONS, "send it in an OPTIONS command"))

    async def on_frame(self, frame: str | bytes) -> None:
        if isinstance(frame, str):
            await self._run_command(*parse_command(frame))
        elif self._is_started:
            await self.feed(frame)
            await self._send_result(self._sentences, self._warnings, is_final=False)
        elif not self._has_refused_audio:
            self._has_refused_audio = True
            raise InvalidRequestError("audio is not heard before START")

    async def _run_command(self, name: str, argument: str) -> None:
        match name.upper():
            case "START":
                await self.finalize()
                self._is_started, self._start_seconds = True, self.session.seconds
                self._clear_result()
                await self.send({"event": "started"})
            case "STOP":
                await self.finalize()
                self._is_started = self._has_refused_audio = False
                await self.send({"event": "stopped"})
            case "COMMIT":
                if not self.has_audio:
                    raise InvalidRequestError("there is no audio to commit")
                await self.finalize()
            case "LANGUAGE":
                await self._set_options({"language": argument})
                await self.send({"event": "language_set", "language": argument or None})
            case "HOTWORDS":
                await self._set_options({"hotwords": argument})
                terms = [hotword.text for hotword in self.session.options.speech.hotwords]
                await self.send({"event": "hotwords_set", "hotwords": terms})
            case "SPK":
                await self._set_options({"spk": BOOLEANS.get(argument.lower(), argument)})
                await self.send({"event": "spk_set", "spk": self.session.options.speech.spk})
            case "POSTPROCESS_HOTWORDS":
                self._replacements = parse_replacements(argument)
                await self.send(
                    {"event": "postprocess_hotwords_set", "postprocess_hotwords": self._replacements}
                )
            case "OPTIONS":
                await self._set_options(parse_options(argument))
                await self.send({"event": "options_set"})
            case _:
                raise InvalidRequestError(f"the command {shown(name)} is not known")

    async def _set_options(self, fields: dict[str, Any]) -> None:
        merged = merge_options(self._fields, fields)
        model = merged.pop("model", None)
        await self.configure(await self.make_options(merged), model)
        self._fields = merged

    async def finalize(self) -> None:
        if self.has_audio:
            await self.flush()
            transcript = await self.take_transcript()
            sentences = [self._encode_sentence(segment) for segment in transcript.segments]
            await self._send_result(sentences, transcript.warnings, is_final=True)
            self._clear_result()

    async def on_event(self, event: Event) -> None:
        match event:
            case SpeechStarted(seconds):
                self._partial_start = seconds
            case Update(text=text, tail=tail):
                self._committed_text += text
                self._tail = tail
            case UtteranceEnded(transcript):
                self._sentences += map(self._encode_sentence, transcript.segments)
                self._warnings += transcript.warnings
                self._committed_text = self._tail = ""

    async def _send_result(
        self, sentences: list[msgspec.Raw], warnings: list[str], *, is_final: bool
    ) -> None:
        result: LiveResult = {
            "sentences": sentences,
            "partial": self._postprocess(self._committed_text + self._tail),
            "partial_start_ms": self._ms_since_start(self._partial_start),
            "is_final": is_final,
            "duration_ms": self._ms_since_start(self.session.seconds),
            "warnings": warnings,
        }
        await self.send(result)

    def _encode_sentence(self, segment: Segment) -> msgspec.Raw:
        sentence: Sentence = {
            "text": self._postprocess(segment.text),
            "start": self._ms_since_start(segment.start),
            "end": self._ms_since_start(segment.end),
        }
        if segment.speaker is not None:
            sentence["spk"] = segment.speaker
        return msgspec.Raw(msgspec.json.encode(sentence))

    def _ms_since_start(self, seconds: float) -> int:
        return round((seconds - self._start_seconds) * 1000)

    def _postprocess(self, text: str) -> str:
        """Applies the replacements in one pass, so that none is applied to another's result."""
        if self._replacements:
            pattern = "|".join(map(re.escape, self._replacements))
            text = re.sub(pattern, lambda match: self._replacements[match[0]], text)
        return text.strip()

    def error_frame(self, error: Exception, info: ErrorInfo) -> Mapping[str, object]:
        return {"event": "error", "error": info["message"]}
