"""One utterance, read again and again as it grows. Words are committed once they have stopped changing.

Each reading forces the committed words that its audio holds, and offers the rest of the last reading as a
draft. Audio is let go only well inside the committed words, where a cut can neither lose nor repeat one.
"""

import re
import sys
from dataclasses import replace
from statistics import fmean

from stapes.audio.chunking import AudioChunk, best_pause
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.speech import quality
from stapes.speech.coverage import find_gaps, position_after
from stapes.speech.live.committed_text import Record
from stapes.speech.live.events import Update
from stapes.speech.recognizers.base import Hypothesis
from stapes.speech.recognizers.decoder import Job, RecognizeRequest
from stapes.speech.window import Window
from stapes.speech.words import ends_sentence

# How long ago a word must have ended, by how sure the model is of it, and if readings disagree.
_AGES_BY_LOGPROB = ((-0.5, 0.4), (-1.0, 1.5))
_ANY_AGE = 3.0
# A model without times keeps so many words back instead.
_UNTIMED_HELD_WORDS = 3
SURE_LANGUAGE, _SECONDS_FOR_LANGUAGE = 0.8, 4

# Once the committed audio is longer than the second, it is cut to about the first.
_SHORTEST_KEPT, _LONGEST_KEPT = 3 * SAMPLE_RATE, 7 * SAMPLE_RATE
# Audio that no reading accounts for goes to the file pipeline after this long, or after the first if it is
# plain that the readings have gone wrong.
_TROUBLED_SAMPLES, _OVERDUE_SAMPLES = 3 * SAMPLE_RATE, 8 * SAMPLE_RATE
# Without times, audio can only be cut after all that was heard at the last commit. So commits stop at the
# first length, and the best pause before the second ends the stretch.
_UNTIMED_COMMITTING, _UNTIMED_LONGEST = 10 * SAMPLE_RATE, 12 * SAMPLE_RATE


class Utterance:
    def __init__(self, job: Job, record: Record, audio: Recording, start: int) -> None:
        self.job = job
        self._record = record
        self._audio = audio
        self.began = start
        self.start = start  # of the audio that is read
        self.heard = start  # the end of the last reading
        self._settled = start  # the committed words end about here
        self._forced: Hypothesis | None = None
        self._tail: Hypothesis | None = None

    async def read(self, stop: int) -> Update:
        if stop <= self.heard:  # It is as long as a reading can be, and the last one shortened nothing.
            return await self._conclude(self._late_pause())
        self.heard, excerpt = stop, self._excerpt(stop)
        waiting = stop - self._settled
        if not quality.has_clear_speech(excerpt) and not self._forced:
            return await self._read_carefully(self._late_pause()) if waiting > _OVERDUE_SAMPLES else Update()
        before, passage = self._tail, await self._decode(excerpt)
        if not passage.times and excerpt.num_samples > _UNTIMED_LONGEST:
            self._commit(passage, self._forced_tokens)  # None of it, but it becomes the draft.
            return await self._conclude(self._late_pause())
        if self._is_troubled(passage):
            self._tail = None
            is_due = waiting > _TROUBLED_SAMPLES
            return await self._read_carefully(self._late_pause()) if is_due else Update()
        update = self._commit(passage, self._stable_tokens(passage, before))
        self._trim()
        if passage.times and stop - self._settled > _OVERDUE_SAMPLES:
            return _both(update, await self._read_carefully(self._late_pause()))
        return replace(update, tail=self._record.tail_text(self._tail))

    async def finish(self, stop: int) -> Update:
        self.heard = stop
        return await self._conclude(stop)

    async def _conclude(self, stop: int) -> Update:
        """Commit everything up to `stop`, and go on afresh from there."""
        if stop <= self.start:
            return Update()
        excerpt = self._excerpt(stop)
        if not quality.has_clear_speech(excerpt) and not self._forced:
            return await self._read_carefully(stop)
        passage = await self._decode(excerpt)
        if self._is_troubled(passage) or (quality.is_doubtful(passage) and not self._forced):
            return await self._read_carefully(stop)
        update = self._commit(passage, len(passage.tokens))
        self.begin_again(stop)
        return update

    async def _decode(self, excerpt: AudioChunk) -> Hypothesis:
        job = self.job
        attempt = RecognizeRequest(
            fold=job.folds(excerpt),
            temperature=job.options.sampling.temperature,
            hints=self._record.hints(self._forced_tokens),
            draw_key=(self.start,),
            draft=tuple(self._tail.tokens) if self._tail else (),
            token_limit=self._forced_tokens + quality.most_tokens(excerpt.num_samples),
        )
        passage = await job.decode(excerpt, attempt, self._forced, None)
        self._record.prompt_tokens = max(self._record.prompt_tokens, passage.prompt_tokens)
        return passage

    @property
    def _forced_tokens(self) -> int:
        return len(self._forced.tokens) if self._forced else 0

    def _is_troubled(self, passage: Hypothesis) -> bool:
        if passage.finish != "stop" or quality.loops(passage):
            return True
        fixed = sum(word.first < self._forced_tokens for word in passage.words)
        gaps = find_gaps(passage, fixed, in_order=self.job.options.task == "transcribe")
        return any(
            passage.speech_seconds(max(gap.start, self._settled - self.start), gap.stop) > 1 for gap in gaps
        )

    def _stable_tokens(self, passage: Hypothesis, before: Hypothesis | None) -> int:
        """How many of its tokens can be final. The last word never is, as it may be unfinished."""
        forced, end = self._forced_tokens, passage.excerpt.num_samples
        if passage.language_probability < SURE_LANGUAGE and end < _SECONDS_FOR_LANGUAGE * SAMPLE_RATE:
            return forced
        fresh = passage.part((forced, len(passage.tokens)), (0, end))
        words = fresh.words[: -1 if passage.times else -_UNTIMED_HELD_WORDS]
        earlier = [_bare(word.text) for word in before.words] if before else []
        stable = 0
        for index, word in enumerate(words):
            agrees = [_bare(word.text)] == earlier[index : index + 1]
            if passage.times:
                # One likely word among unlikely ones is a guess too.
                logprob = min(
                    *fresh.logprobs[word.first : word.spoken_stop],
                    fmean(passage.logprobs[: forced + words[-1].stop]),
                )
                needed = next(
                    (age for least, age in _AGES_BY_LOGPROB if agrees and logprob > least), _ANY_AGE
                )
                if end - fresh.times[word.spoken_stop] < needed * SAMPLE_RATE:
                    break
            elif not agrees or end > _UNTIMED_COMMITTING:
                break
            stable = word.stop
        return forced + stable

    def _commit(self, passage: Hypothesis, tokens: int) -> Update:
        forced, whole = self._forced_tokens, (0, passage.excerpt.num_samples)
        self._tail = passage.part((tokens, len(passage.tokens)), whole)
        if tokens == forced:
            return Update()
        self.job.settle_language(passage)
        self._forced = passage.part((0, tokens), whole)
        if passage.times and self._forced.words:
            self._settled = self.start + position_after(self._forced, len(self._forced.words))
        elif not passage.times:
            self._settled = self.heard
        self._record.note_doubt(passage, forced, tokens)
        return self._record.add(passage, forced, tokens)

    def _trim(self) -> None:
        forced, settled = self._forced, self._settled - self.start
        if not (forced and forced.times and settled > _LONGEST_KEPT):
            return
        words, times = forced.words, forced.times

        def cut_rank(count: int) -> tuple[bool, bool, int]:
            before = words[count - 1]
            return ends_sentence(before.text), before.spoken_stop < before.stop, count

        ends = {count: times[words[count - 1].spoken_stop] for count in range(1, len(words) - 1)}
        early = [count for count, end in ends.items() if settled - end >= _SHORTEST_KEPT]
        late = [count for count in early if settled - ends[count] < _LONGEST_KEPT - SAMPLE_RATE]
        if early and (cut := position_after(forced, count := max(late or early[-1:], key=cut_rank))):
            self._forced = forced.part(
                (forced.tokens_in(count), len(forced.tokens)), (cut, forced.excerpt.num_samples)
            )
            self.start += cut

    def _late_pause(self) -> int:
        """Where to end a stretch that cannot go on, after its committed words."""
        earliest = max(self._settled, self.heard - min(2 * SAMPLE_RATE, (self.heard - self.start) // 2))
        return self.start + best_pause(
            self._excerpt(self.heard), earliest - self.start, self.heard - self.start
        )

    async def _read_carefully(self, stop: int) -> Update:
        """With all of the file pipeline's remedies and warnings.

        Without times the committed words cannot be cut off, so they are forced as a stream's would be.
        """
        forced = self._forced if self._forced and not self._forced.times else None
        start, given = (self.start, len(forced.tokens)) if forced else (self._settled, 0)
        update = Update()
        if stop > start:
            excerpt = AudioChunk(self._audio, 0, [(start, stop)])
            # For mere noise, the model would say the earlier text again.
            hints = self._record.hints(given if quality.has_clear_speech(excerpt) else sys.maxsize)
            window = Window(self.job, start, excerpt, hints, begun=forced, live=bool(forced))
            try:
                async for passage, complete in window.delivery.passages():
                    if complete:
                        update, given = (
                            _both(update, self._record.add(passage, given, len(passage.tokens))),
                            0,
                        )
                window.task.result()
            finally:
                window.task.cancel()
            self._record.note_window(window)
        self.begin_again(stop)
        return update

    def begin_again(self, position: int) -> None:
        self.start = self._settled = position
        self.heard = max(self.heard, position)
        self._forced = self._tail = None

    def _excerpt(self, stop: int) -> AudioChunk:
        return AudioChunk(self._audio, 0, [(self.start, stop)])


def _bare(word: str) -> str:
    return re.sub(r"\W", "", word).lower()


def _both(first: Update, second: Update) -> Update:
    return Update(
        text=first.text + second.text,
        words=first.words + second.words,
        logprobs=first.logprobs + second.logprobs,
    )
