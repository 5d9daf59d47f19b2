"""WebSocket /v1/audio/dictation: a realtime session of one item, which is kept as a job."""

import asyncio

from fastapi import APIRouter, WebSocket

from stapes.audio.pcm import PcmReader
from stapes.errors import InvalidRequestError
from stapes.server.jobs.store import Submission
from stapes.server.jobs.tape import Tape
from stapes.server.protocol.jobs import JobRequest, stored_reply
from stapes.server.protocol.realtime import SessionConfig
from stapes.server.protocol.transcriptions import with_default_language
from stapes.server.request_context import owner_of
from stapes.server.routes.jobs import jobs_of
from stapes.server.routes.realtime import RealtimeConnection
from stapes.server.state import state_of
from stapes.speech.transcript import Transcript

router = APIRouter()


@router.websocket("/v1/audio/dictation")
async def dictation(socket: WebSocket) -> None:
    await DictationConnection(socket).run()


class DictationConnection(RealtimeConnection):
    def __init__(self, socket: WebSocket) -> None:
        super().__init__(socket, state_of(socket))
        self._dialect, self._config = "openai", SessionConfig(turn_detection=None)
        self._tape: Tape | None = None
        self._tape_reader = PcmReader()
        self._is_complete = False

    async def on_open(self) -> None:
        self._jobs = jobs_of(self.socket)
        await super().on_open()

    async def serve(self) -> None:
        try:
            await super().serve()
        finally:
            if self._tape:
                await asyncio.to_thread(self._tape.close)
                self._jobs.wake()

    async def _apply(self, config: SessionConfig) -> None:
        if self._tape:
            raise InvalidRequestError("a dictation's settings must come before its audio", "session")
        if config.turn_detection:
            raise InvalidRequestError(
                "a dictation is one item, so turn_detection must be null", "turn_detection"
            )
        await super()._apply(config)

    async def discard(self) -> None:
        raise InvalidRequestError("a dictation cannot be cleared; delete its job", "type")

    async def feed(self, data: bytes) -> None:
        if self._is_complete:
            raise InvalidRequestError("the dictation has been committed; open a new one", "audio")
        if not data:
            return
        if self._tape is None:
            self._tape = await self._jobs.call(lambda: Tape(self._jobs.store, self._submission()))
            self._tape_reader = PcmReader(self.reader.encoding, self.reader.rate)
            await self.send({"type": "dictation.created", "job_id": self._tape.job.id})
        tape = self._tape
        await self._jobs.call(lambda: tape.append(self._tape_reader.read(data)))
        await super().feed(data)

    def _submission(self) -> Submission:
        """Its form serves if the session is cut off, and the recording has to be transcribed as a file."""
        entry = self.registry.get(self._config.transcription.get("model"))
        fields = with_default_language(self._config.transcription, entry.language)
        form = {name: value for name, value in fields.items() if name in JobRequest.model_fields}
        params = JobRequest.parse(form | {"file": b""}).to_params()
        return Submission(
            owner=owner_of(self.socket),
            model=entry.full_name,
            model_name=entry.names[0],
            filename="Dictation.wav",
            priority=0,
            form=form | {"seed": params.options.sampling.seed},
            reply=stored_reply(params.reply),
        )

    async def take_transcript(self) -> Transcript:
        transcript = await super().take_transcript()
        if self._tape:
            self._is_complete = True
            await self._jobs.call(self._tape.close, transcript)
        return transcript
