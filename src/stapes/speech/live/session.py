"""The live session: audio goes in, and events come out. Every live protocol and command adapts this one."""

import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from typing import Self

from stapes.audio.growing import GrowingRecording
from stapes.audio.recording import FRAME_SAMPLES, SAMPLE_RATE, Samples
from stapes.speech.live.committed_text import CommittedText
from stapes.speech.live.endpointing import Endpointer
from stapes.speech.live.events import Event, SpeechStarted, SpeechStopped, Update, UtteranceEnded
from stapes.speech.live.options import LiveOptions
from stapes.speech.live.stability import COMMITS
from stapes.speech.live.utterance import Utterance
from stapes.speech.recognizers.base import Language, PromptBuilder
from stapes.speech.skipped import warn_of_skipped
from stapes.speech.speakers.diarization import with_speakers
from stapes.speech.terms.replacements import Corrections, corrected
from stapes.speech.transcript import Skipped, Transcript, languages_of, to_seconds
from stapes.speech.transcription.transcriber import Transcriber
from stapes.utils.priority import LIVE, priority_of


@dataclass(frozen=True)
class SessionPolicy:
    """Lengths of audio, in samples."""

    # No pass hears more, however much audio waits. Longer passes catch up sooner, and give text less often.
    max_pass: int = 24 * SAMPLE_RATE
    # A longer pause is not decoded even within an utterance, as the model would invent words for it.
    max_pause: int = 2 * SAMPLE_RATE
    min_reported_skip: int = 2 * SAMPLE_RATE  # a file's default `vad_silence_ms`
    # A shorter utterance is too little evidence to fix the language of those that follow.
    min_for_language: int = 2 * SAMPLE_RATE


SESSION = SessionPolicy()


class LiveSession:
    """Transcribes one stream of audio, utterance by utterance. Make one with `open`.

    `feed` may be called at any time, but no two of the other methods may overlap.
    """

    def __init__(
        self,
        transcriber: Transcriber,
        options: LiveOptions,
        prompt_builder: PromptBuilder,
        warnings: list[str],
    ) -> None:
        self._transcriber = transcriber
        self._group = transcriber.new_group(LIVE)
        self.options = options
        self._option_warnings = warnings  # until a transcript has taken them
        self._audio = GrowingRecording()
        self._endpointer = Endpointer(self._audio, options.endpoints)
        self._committed_text = CommittedText(prompt_builder)
        self._utterance: Utterance | None = None
        # Set while the utterance is in a pause that is not decoded: speech before this belongs to it still.
        self._resume_deadline: int | None = None
        self._speakers_since = 0.0  # the time from which audio has been kept to tell speakers apart
        self._language: str | None = None  # the latest of which an utterance left no doubt
        self._ended: list[Transcript] = []
        self._skipped: list[Skipped] = []
        self._pass_started: float | None = None  # on the monotonic clock
        self._last_pass_seconds = 0.0
        self.is_ending = False  # set while a flush is waiting, to spare it a pass over the same audio

    @classmethod
    async def open(cls, transcriber: Transcriber, options: LiveOptions) -> Self:
        """Start a session, or raise InvalidRequestError if the model cannot honour the options."""
        return cls(transcriber, options, *await _prepare(transcriber, options))

    @property
    def seconds(self) -> float:
        """The audio that has been fed."""
        return to_seconds(self._audio.num_samples)

    @property
    def held_seconds(self) -> float:
        """The audio that may still have to be decoded."""
        return to_seconds(self._audio.num_samples - self._needed_from)

    @property
    def pass_seconds(self) -> float:
        """How long a pass of the model takes at present. It is 0 while nobody speaks."""
        if self._utterance is None:
            return 0
        under_way = time.monotonic() - self._pass_started if self._pass_started else 0
        return max(self._last_pass_seconds, under_way)

    @property
    def _skips_silence(self) -> bool:
        return self.options.speech.speech_filter is not None

    @property
    def _needed_from(self) -> int:
        """The first sample that a later pass may hear."""
        if self._utterance and not self._resume_deadline:
            return self._utterance.start
        return self._endpointer.earliest_start if self._skips_silence else self._endpointer.floor

    def feed(self, samples: Samples) -> None:
        """Add 16 kHz audio. Nothing is decoded until `catch_up` or `flush`."""
        self._audio.append(samples, archive=self.options.speech.spk)
        self._transcriber.count_audio(len(samples) / SAMPLE_RATE)

    def catch_up(self) -> AsyncGenerator[Event]:
        """Decode whatever is due. Under load a pass takes longer, and the next then takes in more audio."""
        return self._advance(flushing=False)

    def flush(self) -> AsyncGenerator[Event]:
        """Decode all that has been fed, and end any utterance. The session can go on afterwards."""
        return self._advance(flushing=True)

    def discard(self) -> None:
        """Forget the utterance in progress, and those that no transcript has taken."""
        self._audio.run_vad()
        self._utterance = self._resume_deadline = None
        self._ended, self._skipped = [], []
        self._committed_text.forget_earlier_text()
        self._break_at(self._audio.num_samples)

    async def configure(self, options: LiveOptions, transcriber: Transcriber | None = None) -> None:
        """Change the options, and perhaps the model, from the next utterance on."""
        transcriber = transcriber or self._transcriber
        prompt_builder, self._option_warnings = await _prepare(transcriber, options)
        if transcriber is not self._transcriber:
            self._transcriber, self._group = transcriber, transcriber.new_group(LIVE)
            self._committed_text.forget_earlier_text()  # Its tokens were the other model's.
        self._committed_text.set_prompt_builder(prompt_builder)
        self._endpointer.set_filter(options.endpoints)
        if not self.options.speech.spk:
            self._speakers_since = self.seconds
        self.options, self._language = options, None

    async def take_transcript(self) -> Transcript:
        """Return the utterances that have ended since the last call, with speakers if they were asked for."""
        utterances, options = self._ended, self.options.speech
        skipped = [*self._skipped, *(gap for each in utterances for gap in each.skipped)]
        skipped.sort(key=lambda gap: gap.start)
        segments = [segment for each in utterances for segment in each.segments]
        warnings = [
            *self._option_warnings,
            *warn_of_skipped(self._audio, 0, skipped, has_text=bool(segments)),
        ]
        warnings += [warning for each in utterances for warning in each.warnings]
        self._ended, self._skipped, self._option_warnings = [], [], []
        transcript = Transcript(
            text="".join(each.text for each in utterances).lstrip(),
            language=next(iter(languages_of(segments)), None),
            duration=to_seconds(self._endpointer.floor),
            task=options.task,
            segments=segments,
            timed=all(each.timed for each in utterances),
            skipped=skipped,
            tokens=[token for each in utterances for token in each.tokens],
            prompt_tokens=sum(each.prompt_tokens for each in utterances),
            warnings=warnings,
            finish_reason="stop",
        )
        if not (options.spk and (recording := self._audio.archived())):
            return transcript
        if (words := transcript.words) and words[0].end < self._speakers_since:
            warning = f"spk was off until {self._speakers_since:.1f} s, so earlier speakers are guesses"
            transcript = replace(transcript, warnings=[*warnings, warning])
        speakers = self._transcriber.speakers.at_priority(priority_of(recording.duration))
        return await with_speakers(transcript, recording, speakers, options)

    def close(self) -> None:
        self._audio.close()

    async def _advance(self, *, flushing: bool) -> AsyncGenerator[Event]:
        """Step through the audio. The session is between utterances, in a pause within one, or in speech."""
        late_pause = None  # one that arrived while a pass waited for its turn
        while True:
            limit = self._heard_samples(flushing=flushing)
            self._audio.discard_before(self._needed_from)
            utterance = self._utterance
            if utterance is None:
                if not (utterance := self._begin_utterance(limit)):
                    break
                yield SpeechStarted(to_seconds(utterance.start))
            elif self._resume_deadline:
                if self._resume(utterance, min(limit, self._resume_deadline)):
                    continue
                if not flushing and limit < self._resume_deadline:
                    break
                if (held := utterance.corrected(Update(), ended=True)).text:
                    yield held
                yield SpeechStopped(to_seconds(utterance.start))
                yield self._end_utterance(utterance, utterance.start)
            else:
                horizon = self._horizon(utterance, limit)
                pause, late_pause = late_pause or self._find_pause(horizon), None
                is_due = (horizon - utterance.decoded_to) * 1000 >= self.options.chunk_ms * SAMPLE_RATE
                if pause and (deadline := self._endpointer.resume_deadline):
                    yield utterance.corrected(await utterance.finish(pause))
                    self._endpointer.restart(utterance.start)
                    self._resume_deadline = deadline
                elif pause or (flushing and horizon == limit):
                    stop = pause or limit
                    yield SpeechStopped(to_seconds(stop))
                    yield utterance.corrected(await utterance.finish(stop), ended=True)
                    yield self._end_utterance(utterance, stop)
                elif horizon < limit or (is_due and not self.is_ending):
                    update, late_pause = await self._timed_pass(utterance, flushing=flushing)
                    if update is not None:
                        yield utterance.corrected(update)
                else:
                    break
        if flushing:
            self._skip_to(limit)
            self._break_at(limit)
        self._audio.discard_before(self._needed_from)

    def _heard_samples(self, *, flushing: bool) -> int:
        """Run the speech detector on what has been fed, and return how far the audio can be decoded."""
        self._audio.run_vad()
        return self._audio.num_samples if flushing else self._audio.vad_frames * FRAME_SAMPLES

    def _horizon(self, utterance: Utterance, limit: int) -> int:
        window_samples = self._transcriber.recognizer.capabilities.max_window_samples
        return min(limit, utterance.start + min(SESSION.max_pass, window_samples))

    def _find_pause(self, horizon: int) -> int | None:
        return self._endpointer.find_end(horizon, SESSION.max_pause if self._skips_silence else None)

    def _begin_utterance(self, limit: int) -> Utterance | None:
        start = self._endpointer.find_start(limit) if self._skips_silence else self._endpointer.floor
        if start is None or start >= limit:
            return None
        self._skip_to(start)
        options = self.options.decoding
        self._utterance = Utterance(
            self._transcriber,
            self._audio,
            self._committed_text,
            options=options,
            language=Language(self._transcriber.given_language(options).code or self._language),
            group=self._group,
            start=start,
            corrections=Corrections(options.replacements),
        )
        return self._utterance

    def _resume(self, utterance: Utterance, limit: int) -> bool:
        """Go on with a paused utterance if speech begins before `limit`, and say whether it does."""
        start = self._endpointer.find_start(limit)
        if start is None:
            return False
        self._skip_to(start)
        utterance.restart(start)
        self._resume_deadline = None
        return True

    async def _timed_pass(self, utterance: Utterance, *, flushing: bool) -> tuple[Update | None, int | None]:
        """Wait for a turn, and make a pass over all audio up to then, or else return the pause in it."""
        self._pass_started = started = time.monotonic()
        async with self._transcriber.live_turn():
            horizon = self._horizon(utterance, self._heard_samples(flushing=flushing))
            pause = self._find_pause(horizon)
            update = None if pause else await utterance.advance(horizon)
        self._last_pass_seconds, self._pass_started = time.monotonic() - started, None
        return update, pause

    def _end_utterance(self, utterance: Utterance, stop: int) -> UtteranceEnded:
        transcript = corrected(utterance.transcript(stop), utterance.corrections)
        self._ended.append(transcript)
        is_sure = utterance.language.probability >= COMMITS.sure_language
        if transcript.text and is_sure and stop - utterance.began >= SESSION.min_for_language:
            self._language = utterance.language.code
        self._utterance = self._resume_deadline = None
        self._endpointer.restart(max(stop, utterance.start))
        return UtteranceEnded(transcript)

    def _skip_to(self, position: int) -> None:
        """Report the audio between the last speech and `position` as skipped, unless it is brief."""
        if position - self._endpointer.floor >= SESSION.min_reported_skip:
            self._skipped.append(Skipped.of_samples(self._endpointer.floor, position))

    def _break_at(self, position: int) -> None:
        """Treat what follows `position` as unrelated to the audio before it."""
        self._endpointer.restart(position)
        self._audio.reset_vad()


async def _prepare(transcriber: Transcriber, options: LiveOptions) -> tuple[PromptBuilder, list[str]]:
    """Check the options, and return their prompt builder and their warnings."""
    warnings = transcriber.check(options.speech)
    if options.speech.spk:
        await transcriber.speakers.load()
    prompt_builder = await transcriber.prompt_builder(options.decoding)
    return prompt_builder, [*warnings, *prompt_builder.warnings]
