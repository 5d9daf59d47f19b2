"""The one live session that every protocol and command is an adapter over."""

import sys
import time
from collections.abc import AsyncGenerator
from typing import Self

from stapes.audio.growing import GrowingRecording
from stapes.audio.recording import FRAME_SAMPLES, SAMPLE_RATE, Samples
from stapes.speech.diarization import with_speakers
from stapes.speech.live.committed_text import Record
from stapes.speech.live.endpointing import Endpoints
from stapes.speech.live.events import Event, SpeechStarted, SpeechStopped, Update, UtteranceEnded
from stapes.speech.live.options import LiveOptions
from stapes.speech.live.utterance import SURE_LANGUAGE, Utterance
from stapes.speech.prompt_context import Context
from stapes.speech.segments import seconds
from stapes.speech.transcriber import Transcriber
from stapes.speech.transcript import Skipped, Transcript, describe_skipped

# No reading is longer, however much audio waits.
_LONGEST_READING = 24 * SAMPLE_RATE
_SHORTEST_FOR_LANGUAGE = _NOTABLE_SKIP = 2 * SAMPLE_RATE
# A longer pause is not read even within an utterance, as the model would invent words for it.
_LONGEST_PAUSE_READ = 2 * SAMPLE_RATE


class LiveSession:
    """`feed` may be called at any time. The other methods must take turns."""

    def __init__(self, transcriber: Transcriber, options: LiveOptions, context: Context) -> None:
        self._transcriber = transcriber
        self._group = transcriber.new_group()
        self.options = options
        self._audio = GrowingRecording()
        self._endpoints = Endpoints(self._audio, options.endpoints)
        self._record = Record(context)
        self._utterance: Utterance | None = None
        self._resumes_until: int | None = None  # while the utterance is in such a pause
        self._voices_from = 0.0
        self._language: str | None = None  # once an utterance has left no doubt of it
        self._ended: list[Transcript] = []
        self._skipped: list[Skipped] = []
        self._reading_since: float | None = None
        self._last_reading = 0.0
        self.is_ending = False  # set while a flush waits its turn, to spare it a reading of the same audio

    @classmethod
    async def open(cls, transcriber: Transcriber, options: LiveOptions) -> Self:
        return cls(transcriber, options, await transcriber.context_for(options.decoding))

    @property
    def seconds(self) -> float:
        return seconds(self._audio.num_samples)

    @property
    def held_seconds(self) -> float:
        """Of audio that may still have to be read."""
        return seconds(self._audio.num_samples - self._needed_from)

    @property
    def reading_seconds(self) -> float:
        """How long its readings take at present. 0 while nobody speaks."""
        under_way = time.monotonic() - self._reading_since if self._reading_since else 0
        return max(self._last_reading, under_way) if self._utterance else 0

    @property
    def _skips(self) -> bool:
        return self.options.speech.speech_filter is not None

    @property
    def _needed_from(self) -> int:
        if self._utterance and not self._resumes_until:
            return self._utterance.start
        return self._endpoints.earliest_start if self._skips else self._endpoints.floor

    def feed(self, samples: Samples) -> None:
        self._audio.append(samples, archive=self.options.speech.spk)
        self._transcriber.tally.audio_seconds += len(samples) / SAMPLE_RATE

    def catch_up(self) -> AsyncGenerator[Event]:
        """Whatever is due. Under load a reading takes longer, and the next then takes in more audio."""
        return self._advance(to_the_end=False)

    def flush(self) -> AsyncGenerator[Event]:
        """All that has been fed, ending any utterance in hand. The session can go on afterwards."""
        return self._advance(to_the_end=True)

    def discard(self) -> None:
        """Forget the utterance in hand, and those that have not been taken."""
        self._audio.rate()
        if self._utterance:
            self._record.end_utterance(self._utterance.job, 0)
        self._utterance, self._ended, self._skipped = None, [], []
        self._resumes_until = None
        self._record.forget_earlier()
        self._break_at(self._audio.num_samples)

    async def configure(self, options: LiveOptions) -> None:
        """From the next utterance on."""
        self._record.context = await self._transcriber.context_for(options.decoding)
        if not self.options.speech.spk:
            self._voices_from = self.seconds
        self.options, self._endpoints.keep, self._language = options, options.endpoints, None

    async def _advance(self, *, to_the_end: bool) -> AsyncGenerator[Event]:
        while True:
            self._audio.rate()
            self._audio.forget(self._needed_from)
            limit = self._audio.num_samples if to_the_end else self._audio.rated_frames * FRAME_SAMPLES
            utterance = self._utterance
            if utterance is None:
                if not (begun := self._begin(limit)):
                    break
                yield SpeechStarted(seconds(begun.start))
            elif self._resumes_until:
                if self._resume(utterance, min(limit, self._resumes_until)):
                    continue
                if not (to_the_end or limit >= self._resumes_until):
                    break
                yield SpeechStopped(seconds(utterance.start))
                yield self._end(utterance, utterance.start)
            else:
                horizon = min(
                    limit, utterance.start + min(_LONGEST_READING, self._transcriber.window_samples)
                )
                pause = self._endpoints.find_end(horizon, _LONGEST_PAUSE_READ if self._skips else sys.maxsize)
                stop = pause or (limit if to_the_end and horizon == limit else None)
                is_due = (horizon - utterance.heard) * 1000 >= self.options.chunk_ms * SAMPLE_RATE
                if pause and (deadline := self._endpoints.resumes_until):
                    yield await utterance.finish(pause)
                    self._endpoints.restart(utterance.start)
                    self._resumes_until = deadline
                elif stop is not None:
                    yield SpeechStopped(seconds(stop))
                    yield await utterance.finish(stop)
                    yield self._end(utterance, stop)
                elif horizon < limit or (is_due and not self.is_ending):
                    yield await self._read(utterance, horizon)
                else:
                    break
        if to_the_end:
            self._skip_to(limit)
            self._break_at(limit)
        self._audio.forget(self._needed_from)

    def _begin(self, limit: int) -> Utterance | None:
        endpoints, speech = self._endpoints, self.options.decoding
        start = endpoints.find_start(limit) if self._skips else endpoints.floor
        if start is not None and start < limit:
            self._skip_to(start)
            job = self._transcriber.new_job(speech, self._group)
            job.language = job.language or self._language
            self._utterance = Utterance(job, self._record, self._audio, start)
        return self._utterance

    def _resume(self, utterance: Utterance, limit: int) -> bool:
        if (start := self._endpoints.find_start(limit)) is not None:
            self._skip_to(start)
            utterance.begin_again(start)
            self._resumes_until = None
        return start is not None

    def _break_at(self, position: int) -> None:
        self._endpoints.restart(position)
        self._audio.detect_afresh()

    async def _read(self, utterance: Utterance, stop: int) -> Update:
        self._reading_since = start = time.monotonic()
        update = await utterance.read(stop)
        self._last_reading, self._reading_since = time.monotonic() - start, None
        return update

    def _end(self, utterance: Utterance, stop: int) -> UtteranceEnded:
        job, length = utterance.job, stop - utterance.began
        self._ended.append(transcript := self._record.end_utterance(job, stop))
        if transcript.text and job.language_probability >= SURE_LANGUAGE and length >= _SHORTEST_FOR_LANGUAGE:
            self._language = job.language
        self._utterance = self._resumes_until = None
        self._endpoints.restart(max(stop, utterance.start))
        return UtteranceEnded(transcript)

    def _skip_to(self, position: int) -> None:
        if position - self._endpoints.floor >= _NOTABLE_SKIP:
            self._skipped.append(
                Skipped(start=seconds(self._endpoints.floor), end=seconds(position), channel=None)
            )

    async def take_transcript(self) -> Transcript:
        """The utterances that have ended since the last call, with speakers if they were asked for."""
        parts, skipped, speech = self._ended, self._skipped, self.options.decoding
        self._ended, self._skipped = [], []
        skipped = sorted(
            [*skipped, *(gap for part in parts for gap in part.skipped)], key=lambda gap: gap.start
        )
        transcript = Transcript(
            text="".join(part.text for part in parts).lstrip(),
            language=next((part.language for part in reversed(parts) if part.text), None),
            duration=seconds(self._endpoints.floor),
            task=speech.task,
            segments=[segment for part in parts for segment in part.segments],
            timed=all(part.timed for part in parts),
            skipped=skipped,
            tokens=[token for part in parts for token in part.tokens],
            prompt_tokens=sum(part.prompt_tokens for part in parts),
            warnings=[
                *self._record.context.take_warnings(),
                *describe_skipped(skipped),
                *(warning for part in parts for warning in part.warnings),
            ],
            finish_reason="stop",
        )
        if not (speech.spk and (recording := self._audio.archived())):
            return transcript
        if any(word.end < self._voices_from for word in transcript.words[:1]):
            transcript.warnings.append(
                f"spk was off until {self._voices_from:.1f} s, so earlier speakers are guesses"
            )
        return await with_speakers(transcript, recording, self._transcriber.engine, speech.num_speakers)

    def close(self) -> None:
        self._audio.close()
