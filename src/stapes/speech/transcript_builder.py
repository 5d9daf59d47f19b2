"""Joining the windows' tokens, in order, into deltas and a transcript."""

import asyncio
import codecs
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from stapes.audio.chunking import AudioChunk, Span, SpeechFilter, cut_at_pauses
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.speech.prompt_context import Context
from stapes.speech.recognizers.base import Hypothesis
from stapes.speech.recognizers.decoder import Job
from stapes.speech.segments import make_segments, seconds
from stapes.speech.transcript import Delta, Segment, Skipped, TokenLogprob, Transcript, describe_skipped
from stapes.speech.window import Window
from stapes.speech.words import takes_space


class TextJoiner:
    """Gives whole characters only, with no white space at either end of a passage."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._pieces: list[str] = []
        self._held = ""  # white space that counts only if more text follows
        self._passage_begins = True
        self._unshown: list[TokenLogprob] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, token: TokenLogprob) -> tuple[str, list[TokenLogprob]]:
        """The text that can now be shown, if any, and the tokens that it came from."""
        if token.bytes:
            self._unshown.append(token)
        decoded = self._decoder.decode(token.bytes)
        if self._passage_begins:
            decoded = decoded.lstrip()
        visible = decoded.rstrip()
        if not visible:
            self._held += decoded
            return "", []
        piece, self._held, self._passage_begins = self._held + visible, decoded[len(visible) :], False
        self._pieces.append(piece)
        shown, self._unshown = self._unshown, []
        return piece, shown

    def forget(self) -> None:
        """Keep only as much of `text` as spacing needs."""
        del self._pieces[:-1]

    def end_passage(self, language: str | None) -> None:
        self._decoder.reset()
        self._unshown = []
        self._held = " " if self._pieces and takes_space(self._pieces[-1], language) else ""
        self._passage_begins = True


# The language is detected on this much of the first speech that the detector is sure of.
_DETECTION_SAMPLES = 15 * SAMPLE_RATE
_SURE_SPEECH = SpeechFilter(threshold=0.98, padding_ms=200, silence_ms=600)
_SURE_LANGUAGE = 0.5


class ChannelReader:
    def __init__(
        self, job: Job, context: Context, recording: Recording, channel: int, most_windows: Callable[[], int]
    ) -> None:
        self._job = job
        self._context = context
        self._recording = recording
        self._channel = channel
        self._label = channel if job.options.channels == "separate" else None
        self._conditioned = job.options.condition_on_previous_text
        self._most_windows: Callable[[], int] = (lambda: 1) if self._conditioned else most_windows
        self._earlier: list[int] = []
        self._joiner = TextJoiner()
        self._segments: list[Segment] = []
        self._tokens: list[int] = []
        self._prompt_tokens = 0
        self._timed = True

    async def read(
        self, on_progress: Callable[[float], None], *, live: bool
    ) -> AsyncGenerator[Delta | Transcript]:
        """Deltas, then the transcript. `on_progress` is given the seconds just finished."""
        job, end = self._job, self._recording.num_samples
        keep, given_language = job.options.speech_filter, job.language
        heard = (
            AudioChunk.spoken(self._recording, self._channel, keep)
            if keep
            else AudioChunk.whole(self._recording, self._channel)
        )
        # In a pass of its own, since a context would sway it and all windows must agree.
        needs_pass = self._context.hints([]).has_text or heard.num_samples > job.spec.window_samples
        if job.language is None and job.prompts.detects_language and heard.spans and needs_pass:
            sure = AudioChunk.spoken(self._recording, self._channel, _SURE_SPEECH)
            await job.detect_language(
                (sure if sure.spans else heard).part(0, min(_DETECTION_SAMPLES, job.spec.window_samples))
            )

        bounds = [0, *itertools.chain.from_iterable(heard.spans), end]
        skipped = list(zip(bounds[::2], bounds[1::2], strict=True))
        warnings: list[str] = []
        cut_off, reached = False, 0
        async with aclosing(self._windows(heard, live)) as windows:
            async for window in windows:
                first_token, given = len(self._tokens), 0
                async for passage, complete in window.delivery.passages():
                    for delta in self._deltas(passage, given, by_token=live):
                        yield delta
                    given = 0 if complete else len(passage.tokens)
                    if complete:
                        self._end_passage(passage)
                window.task.result()
                self._remember(self._tokens[first_token:], window)
                skipped += window.skipped
                warnings += window.delivery.warnings
                cut_off |= window.cut_off
                on_progress((window.excerpt.spans[-1][1] - reached) / SAMPLE_RATE)
                reached = window.excerpt.spans[-1][1]
        on_progress((end - reached) / SAMPLE_RATE)
        gaps = [Skipped(start=seconds(a), end=seconds(b), channel=self._label) for a, b in _merged(skipped)]
        if self._segments and job.language and job.language_probability < _SURE_LANGUAGE:
            warnings.insert(
                0,
                f"the language was detected as {job.language} with a probability of only "
                f"{job.language_probability:.2f}; name it if you know it",
            )
        yield Transcript(
            text=self._joiner.text,
            language=job.language if self._segments else given_language,
            duration=self._recording.duration,
            task=job.options.task,
            segments=self._segments,
            timed=self._timed,
            skipped=gaps,
            tokens=self._tokens,
            prompt_tokens=self._prompt_tokens,
            warnings=describe_skipped(gaps) + warnings,
            finish_reason="length" if cut_off else "stop",
        )

    async def _windows(self, heard: AudioChunk, live: bool) -> AsyncGenerator[Window]:
        """Each in turn, with those after it already under way. Closing the generator stops them all."""
        excerpts = enumerate(cut_at_pauses(heard, self._job.spec.window_samples))
        running: deque[Window] = deque()
        try:
            while True:
                for index, excerpt in itertools.islice(excerpts, max(self._most_windows() - len(running), 0)):
                    # A window that waits its turn gains nothing by streaming, and loses its free retries.
                    streams = live and (index == 0 or self._conditioned)
                    hints = self._context.hints(self._earlier)
                    running.append(Window(self._job, index, excerpt, hints, live=streams))
                if not running:
                    return
                yield running[0]
                running.popleft()
        finally:
            for window in running:
                window.task.cancel()
            await asyncio.gather(*(window.task for window in running), return_exceptions=True)

    def _deltas(self, passage: Hypothesis, given: int, *, by_token: bool) -> list[Delta]:
        deltas = []
        for index in range(given, len(passage.tokens)):
            self._tokens.append(passage.tokens[index])
            text, logprobs = self._joiner.add(
                TokenLogprob(passage.token_bytes[index], passage.logprobs[index])
            )
            if text and by_token:
                deltas.append(
                    Delta(text, logprobs, self._prompt_tokens + passage.prompt_tokens, len(self._tokens))
                )
        return deltas

    def _end_passage(self, passage: Hypothesis) -> None:
        self._joiner.end_passage("en" if self._job.options.task == "translate" else passage.language)
        self._segments += make_segments(passage, self._label)
        self._timed &= bool(passage.times) or not passage.words
        self._prompt_tokens += passage.prompt_tokens

    def _remember(self, tokens: list[int], window: Window) -> None:
        """Doubtful text is not passed on, or one loop would spread to every later window."""
        if self._conditioned:
            said = [token for token in tokens if self._job.prompts.token_bytes(token)]
            self._earlier = (
                [] if window.delivery.doubtful else [*self._earlier, *said][-self._job.spec.max_positions :]
            )


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, stop))
    return merged
