"""From an uploaded file to its transcript, for the routes and for jobs."""

import io
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from stapes.audio.decoder_pool import DecoderPool
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.config.limits import TRANSCRIPT_BYTES_PER_SECOND, Share
from stapes.errors import InvalidRequestError, shown
from stapes.server.protocol.transcriptions import TranscriptionParams
from stapes.speech.options import TranscriptionOptions
from stapes.speech.speakers.known import known_voice, with_names
from stapes.speech.speakers.voices import Vectors
from stapes.speech.transcript import Delta, Transcript
from stapes.speech.transcription.journal import Journal
from stapes.speech.transcription.transcriber import OnProgress, Transcriber
from stapes.utils.priority import priority_of
from stapes.utils.threads import close_quickly


@dataclass(frozen=True)
class Upload:
    """A decoded recording, with all that was asked of its transcription."""

    recording: Recording
    transcriber: Transcriber
    options: TranscriptionOptions
    voices: dict[str, Vectors]  # of the known speakers, by name

    async def transcribe(
        self, on_progress: OnProgress | None = None, journal: Journal | None = None
    ) -> Transcript:
        transcript = await self.transcriber.transcribe(self.recording, self.options, on_progress, journal)
        return await self._with_names(transcript)

    async def stream(self, on_progress: OnProgress) -> AsyncGenerator[Delta | Transcript]:
        async with aclosing(self.transcriber.stream(self.recording, self.options, on_progress)) as outputs:
            async for output in outputs:
                yield await self._with_names(output) if isinstance(output, Transcript) else output

    async def _with_names(self, transcript: Transcript) -> Transcript:
        if not self.voices:
            return transcript
        models = self.transcriber.speakers.at_priority(
            priority_of(transcript.duration, self.options.priority)
        )
        return await with_names(transcript, self.recording, models, self.voices)


@asynccontextmanager
async def open_upload(
    params: TranscriptionParams, transcriber: Transcriber, decoders: DecoderPool, share: Share
) -> AsyncIterator[Upload]:
    """Decodes the file and closes it, and takes the transcript's memory from `share`."""
    options = params.options
    voices = await _embed_known_speakers(transcriber, decoders, params.known_speakers)
    separate = options.channels == "separate"
    decoding = decoders.decode(
        params.file, separate=separate, track=options.track, raw=params.raw, priority=options.priority
    )
    with await decoding as recording:
        close_quickly(params.file)  # It may be gigabytes, and its transcript hours away.
        stored_seconds = recording.num_stored / SAMPLE_RATE  # A gap in the timeline yields no text.
        share.take(round(TRANSCRIPT_BYTES_PER_SECOND * stored_seconds * recording.channels))
        yield Upload(recording, transcriber, options, voices)


async def _embed_known_speakers(
    transcriber: Transcriber, decoders: DecoderPool, references: dict[str, bytes]
) -> dict[str, Vectors]:
    voices = {}
    if references:
        await transcriber.speakers.load()
    for name, data in references.items():
        try:
            with await decoders.decode(io.BytesIO(data)) as recording:
                voices[name] = await known_voice(recording, transcriber.speakers)
        except InvalidRequestError as error:
            message = f"the reference for {shown(name)} cannot be used: {error}"
            raise InvalidRequestError(message, "known_speaker_references[]") from None
    return voices
