"""From a batch's task to its row, on this machine or in a worker of a cluster."""

import asyncio
import logging

from stapes.audio.containers.source import open_file
from stapes.audio.decoder_pool import DecoderPool
from stapes.audio.recording import Recording
from stapes.cluster.fingerprints import Fingerprint, fingerprint_of
from stapes.cluster.rows import Row, make_row
from stapes.cluster.tasks import Task
from stapes.errors import StapesError
from stapes.speech.options import make_options
from stapes.speech.transcription.bulk import BulkTranscriber
from stapes.speech.transcription.transcriber import OnProgress, Transcriber

log = logging.getLogger(__name__)

# While a decoder reads one file, the next is hashed.
_OPENERS_PER_DECODER = 2


class TaskRunner:
    """Takes any number of tasks at once, and opens their files as the engine needs more audio."""

    def __init__(
        self, transcriber: Transcriber, decoders: DecoderPool, on_progress: OnProgress | None = None
    ) -> None:
        self._transcriber, self._decoders = transcriber, decoders
        self._bulk = BulkTranscriber(transcriber, on_progress, _OPENERS_PER_DECODER * decoders.size)

    async def run(self, task: Task) -> Row:
        """Return the task's row, with its error if it fails."""
        path = task.path or ""
        fingerprint: Fingerprint | None = None

        async def open_recording() -> Recording:
            nonlocal fingerprint
            # Taken before decoding, so that an old text is never stored as that of a newer recording.
            fingerprint = await asyncio.to_thread(fingerprint_of, path)
            with await asyncio.to_thread(open_file, path) as file:
                separate = options.channels == "separate"
                return await self._decoders.decode(file, separate=separate, track=options.track)

        try:
            self._transcriber.check(options := make_options(**task.options))
            transcript = await self._bulk.transcribe(open_recording, options)
            return make_row(task, transcript, fingerprint)
        except Exception as error:
            if not isinstance(error, StapesError):
                log.exception("A recording failed unexpectedly")
            return make_row(task, str(error) or repr(error))
