"""WebSocket /ws: FunASR's text commands, and frames of audio that are each answered with all text so far."""

import re
from typing import Any

import msgspec
from fastapi import APIRouter, WebSocket

from stapes.errors import InvalidRequestError
from stapes.server.protocol.realtime import merged_options
from stapes.server.query import take_query
from stapes.server.realtime.connection import QUERY_OPTIONS, LiveConnection
from stapes.server.state import ServerState, state_of
from stapes.speech.live.events import Event, SpeechStarted, Update, UtteranceEnded
from stapes.speech.transcript import Segment
from stapes.utils import checks

_LONGEST_COMMAND = 1 << 16
_MOST_REPLACEMENTS, _LONGEST_REPLACEMENT = 256, 100
_SWITCH = {"true": True, "1": True, "false": False, "0": False}


router = APIRouter()


# FunASR's live server answers on any path, and its clients give none.
@router.websocket("/ws")
@router.websocket("/")
async def funasr(socket: WebSocket) -> None:
    await FunAsrConnection(socket, state_of(socket)).run()


class FunAsrConnection(LiveConnection):
    subprotocols = ("binary",)

    def __init__(self, socket: WebSocket, state: ServerState) -> None:
        super().__init__(socket, state.registry, state.budget, state.sessions)
        self._fields: dict[str, Any] = {}
        self._replacements: dict[str, str] = {}
        self._is_started = self._has_complained = False
        self._begin(0)

    def _begin(self, origin: float) -> None:
        self._origin = self._partial_start = origin
        # Written once, as each is sent again with every answer.
        self._sentences: list[msgspec.Raw] = []
        self._fixed = self._tail = ""
        self._warnings: list[str] = []

    async def greet(self) -> None:
        await self._set(**take_query(self.socket, QUERY_OPTIONS, "send it in an OPTIONS command"))

    async def on_frame(self, frame: str | bytes) -> None:
        if isinstance(frame, str):
            return await self._obey(frame.strip())
        if self._is_started:
            await self.feed(frame)
            await self._send_result(self._sentences, self._warnings, is_final=False)
        elif not self._has_complained:
            self._has_complained = True
            raise InvalidRequestError("audio is not heard before START")

    async def _obey(self, command: str) -> None:
        if len(command) > _LONGEST_COMMAND:
            raise InvalidRequestError(f"a command may have {_LONGEST_COMMAND} characters")
        name, _, value = command.partition(":")
        match name.upper(), value.strip():
            case "START", _:
                await self.conclude()
                self._is_started = True
                self._begin(self.session.seconds)
                await self.send({"event": "started"})
            case "STOP", _:
                await self.conclude()
                self._is_started = self._has_complained = False
                await self.send({"event": "stopped"})
            case "COMMIT", _:
                if not self.has_audio:
                    raise InvalidRequestError("there is no audio to commit")
                await self.conclude()
            case "LANGUAGE", language:
                await self._set(language=language)
                await self.send({"event": "language_set", "language": language or None})
            case "HOTWORDS", terms:
                await self._set(hotwords=terms)
                await self.send({"event": "hotwords_set", "hotwords": self.session.options.speech.hotwords})
            case "SPK", switch:
                await self._set(spk=_SWITCH.get(switch.lower(), switch))
                await self.send({"event": "spk_set", "spk": self.session.options.speech.spk})
            case "POSTPROCESS_HOTWORDS", pairs:
                self._replacements = _replacements(pairs)
                await self.send(
                    {"event": "postprocess_hotwords_set", "postprocess_hotwords": self._replacements}
                )
            case "OPTIONS", options:
                await self._set(**_options(options))
                await self.send({"event": "options_set"})
            case _:
                raise InvalidRequestError(f"the command {checks.shown(name)} is not known")

    async def _set(self, /, **fields: Any) -> None:
        merged = merged_options(self._fields, fields)
        await self.configure(await self.read_options(merged))
        self._fields = merged

    async def conclude(self) -> None:
        if self.has_audio:
            await self.flush()
            transcript = await self.take_transcript()
            await self._send_result(
                [*map(self._sentence, transcript.segments)], transcript.warnings, is_final=True
            )
            self._begin(self._origin)

    async def on_event(self, event: Event) -> None:
        match event:
            case SpeechStarted(seconds):
                self._partial_start = seconds
            case Update(text=text, tail=tail):
                self._fixed, self._tail = self._fixed + text, tail
            case UtteranceEnded(transcript):
                self._sentences += map(self._sentence, transcript.segments)
                self._warnings += transcript.warnings
                self._fixed = self._tail = ""

    async def _send_result(
        self, sentences: list[msgspec.Raw], warnings: list[str], *, is_final: bool
    ) -> None:
        await self.send(
            {
                "sentences": sentences,
                "partial": self._replaced(self._fixed + self._tail),
                "partial_start_ms": self._ms(self._partial_start),
                "is_final": is_final,
                "duration_ms": self._ms(self.session.seconds),
                "warnings": warnings,
            }
        )

    def _sentence(self, segment: Segment) -> msgspec.Raw:
        sentence = {
            "text": self._replaced(segment.text),
            "start": self._ms(segment.start),
            "end": self._ms(segment.end),
        }
        return msgspec.Raw(
            msgspec.json.encode(sentence | ({} if segment.speaker is None else {"spk": segment.speaker}))
        )

    def _ms(self, seconds: float) -> int:
        return round((seconds - self._origin) * 1000)

    def _replaced(self, text: str) -> str:
        """In one pass, so that no replacement is replaced in its turn."""
        if self._replacements:
            wrong = "|".join(map(re.escape, self._replacements))
            text = re.sub(wrong, lambda found: self._replacements[found[0]], text)
        return text.strip()

    def error_frame(self, error: Exception, body: dict[str, Any]) -> dict[str, Any]:
        return {"event": "error", "error": body["message"]}


def _replacements(text: str) -> dict[str, str]:
    text = text.removeprefix("\N{BYTE ORDER MARK}")  # from a file that Notepad saved
    pairs = [
        [part.strip() for part in pair.split("=>")] for pair in re.split("[,\r\n]", text) if pair.strip()
    ]
    if len(pairs) > _MOST_REPLACEMENTS or not all(
        len(p) == 2 and p[0] and len(p[1]) <= _LONGEST_REPLACEMENT for p in pairs
    ):
        raise InvalidRequestError(
            f"POSTPROCESS_HOTWORDS takes up to {_MOST_REPLACEMENTS} pairs like wrong=>right, "
            f"with commas between, and up to {_LONGEST_REPLACEMENT} characters on the right"
        )
    return {pair[0]: pair[1] for pair in sorted(pairs, key=lambda pair: -len(pair[0]))}


def _options(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError):
        raise InvalidRequestError("OPTIONS takes a JSON object") from None
