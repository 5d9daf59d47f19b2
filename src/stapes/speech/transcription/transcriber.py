"""From a recording to its transcript: the one way in for every route and command.

The transcriber cuts the speech into windows, keeps a bounded number of them decoding,
and hands their text to a `TranscriptBuilder` in order.
"""

import asyncio
import itertools
import math
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, replace
from functools import cached_property

from stapes.audio.chunking import AudioChunk, SpeechFilter, cut_at_pauses
from stapes.audio.crosstalk import without_crosstalk
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.errors import InvalidRequestError
from stapes.speech.language_changes import LanguageTracker, language_spans, likeliest
from stapes.speech.options import TranscriptionOptions
from stapes.speech.recognizers.base import (
    MAX_CONTEXT_TOKENS,
    UNKNOWN_LANGUAGE,
    Group,
    Language,
    PromptBuilder,
    Recognizer,
    Token,
)
from stapes.speech.recognizers.limits import BoundedRecognizer, known_languages, refuse_unsupported
from stapes.speech.segments import TextPiece
from stapes.speech.skipped import warn_of_skipped
from stapes.speech.speakers.diarization import with_speakers
from stapes.speech.speakers.voices import SpeakerModels
from stapes.speech.terms.replacements import with_replacements
from stapes.speech.transcript import Delta, Segment, Transcript, with_speaker_names
from stapes.speech.transcript_builder import TranscriptBuilder, merge_channels
from stapes.speech.transcription.journal import FinishedWindow, Journal, NumberedChunks, still_valid
from stapes.speech.window import Emit, WindowResult, WindowTask, decode_window
from stapes.speech.writing import may_be_rewritten
from stapes.utils.priority import priority_of
from stapes.utils.tasks import cancel_and_wait

# Given the seconds just finished and the duration of the recording that they belong to.
OnProgress = Callable[[float, float], None]
OnSegment = Callable[[Segment], None]

# The language is detected on the first speech that the detector is sure of. Noise would mislead it.
SURE_SPEECH = SpeechFilter(threshold=0.98, padding_ms=200, silence_ms=600)
_DETECTION_SAMPLES = 15 * SAMPLE_RATE  # more would cost more, in a pass that gives no text
_MAX_DETECTIONS = 5  # for a whole recording. A film may open in another language than its own.
_MIN_FIRST_SPEECH_SECONDS = 5  # A first window with less is too little to set a long recording's language by.
# A live pass is mostly encoding, so this share of a full batch keeps the engine busy.
_BATCH_PER_LIVE_PASS = 5


@dataclass
class TranscriberStats:
    """Totals over all recordings and live sessions."""

    audio_seconds: float = 0
    fallbacks: int = 0


@dataclass(frozen=True, kw_only=True)
class _Transcription:
    """What all channels and windows of one recording have in common."""

    recording: Recording
    options: TranscriptionOptions
    prompt_builder: PromptBuilder
    group: Group
    on_progress: OnProgress | None
    journal: Journal | None
    on_segment: OnSegment | None


@dataclass(frozen=True)
class _RunningWindow:
    task: WindowTask
    pieces: asyncio.Queue[TextPiece | None]  # what it has emitted, and None once it has ended
    result: asyncio.Task[WindowResult]


class Transcriber:
    """Transcribes any number of recordings at once. `recognizer` is None for a model that takes no audio."""

    def __init__(self, recognizer: Recognizer | None, speakers: SpeakerModels) -> None:
        self._recognizer = None if recognizer is None else BoundedRecognizer(recognizer)
        self.speakers = speakers
        self.stats = TranscriberStats()
        self._groups = itertools.count()
        self._active_channels = 0
        self._live_turns: asyncio.Semaphore | None = None  # Its size is known once the engine has started.

    @property
    def recognizer(self) -> BoundedRecognizer:
        if self._recognizer is None:
            raise InvalidRequestError("this model takes no audio, so it cannot transcribe", param="model")
        return self._recognizer

    @cached_property
    def languages(self) -> tuple[str, ...]:
        """The codes of the languages that the model knows."""
        return () if self._recognizer is None else known_languages(self._recognizer)

    def check(self, options: TranscriptionOptions) -> list[str]:
        """Refuse what this model cannot do, before any audio is decoded. Return warnings."""
        try:
            warnings = self.recognizer.validate(options)
        except InvalidRequestError as error:
            if error.param == "language" and len(options.languages) > 1:
                error.param = "languages"
            raise
        refuse_unsupported(self.recognizer.capabilities, options)
        if options.spk:
            self.speakers.check()
        return warnings

    async def transcribe(
        self,
        recording: Recording,
        options: TranscriptionOptions,
        on_progress: OnProgress | None = None,
        journal: Journal | None = None,
        on_segment: OnSegment | None = None,
    ) -> Transcript:
        """Return the whole transcript. Cancelling the call stops its work.

        `on_segment` gets each segment as it finishes, unless the options may yet change or reorder them.
        """
        if options.spk or options.replacements or options.channels == "separate":
            on_segment = None
        events = self._run(recording, options, on_progress, journal, on_segment, streaming=False)
        return await _final_transcript(with_replacements(events, options.replacements))

    def stream(
        self, recording: Recording, options: TranscriptionOptions, on_progress: OnProgress | None = None
    ) -> AsyncGenerator[Delta | Transcript]:
        """Yield text as it becomes final, then the whole transcript. Closing the generator stops its work."""
        events = self._run(recording, options, on_progress, streaming=True)
        return with_replacements(events, options.replacements)

    async def detect_language(
        self, recording: Recording, speech_filter: SpeechFilter | None = SURE_SPEECH
    ) -> dict[str, float]:
        """Score the languages on speech from all over the recording, the likeliest first, if it has any.

        Without a filter, all audio counts as speech.
        """
        capabilities = self.recognizer.capabilities
        if capabilities.default_language:
            return {capabilities.default_language: 1.0}
        if not capabilities.language_detection:
            raise InvalidRequestError("this model cannot tell which language is spoken", "model")
        speech = await asyncio.to_thread(_filtered, recording, 0, speech_filter)
        length = min(_DETECTION_SAMPLES, capabilities.max_window_samples)
        count = min(-(-speech.num_samples // length), _MAX_DETECTIONS)
        totals: dict[str, float] = defaultdict(float)
        for index in range(count):
            start = max(speech.num_samples - length, 0) * (2 * index + 1) // (2 * count)
            sample = speech.part(start, start + length)
            for code, score in (await self.recognizer.detect_language(sample, (), self.new_group())).items():
                totals[code] += score / count
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    # Live sessions share the public methods below with files.

    def count_audio(self, seconds: float) -> None:
        """Add to the total of transcribed audio."""
        self.stats.audio_seconds += seconds

    async def prompt_builder(self, options: TranscriptionOptions) -> PromptBuilder:
        """Prepare the caller's prompt and hotwords."""
        if options.prompt or options.hotwords:  # Tokenising a long one would hold up the event loop.
            return await asyncio.to_thread(self.recognizer.prompt_builder, options)
        return self.recognizer.prompt_builder(options)

    def new_group(self, priority: int = 0) -> Group:
        return Group(next(self._groups), priority)

    def live_turn(self) -> AbstractAsyncContextManager[None]:
        """Wait until the engine can take another live pass at once. In its queue, audio would grow stale."""
        if self._live_turns is None:
            self._live_turns = asyncio.Semaphore(
                max(self.recognizer.full_batch_size // _BATCH_PER_LIVE_PASS, 2)
            )
        return self._live_turns

    def given_language(self, options: TranscriptionOptions) -> Language:
        """Return the language as far as it is known without listening."""
        if not options.languages:
            return Language(self.recognizer.capabilities.default_language)
        return Language(options.languages[0] if len(options.languages) == 1 else None)

    def follows_language(self, options: TranscriptionOptions) -> bool:
        """Say whether the language is detected, and so may change."""
        return self.recognizer.capabilities.language_detection and not self.given_language(options).code

    async def run_window(self, task: WindowTask, emit: Emit | None = None) -> WindowResult:
        """Decode one window, and count its retries."""
        result = await decode_window(self.recognizer, task, emit)
        self.stats.fallbacks += result.num_fallbacks
        return result

    async def _run(
        self,
        recording: Recording,
        options: TranscriptionOptions,
        on_progress: OnProgress | None,
        journal: Journal | None = None,
        on_segment: OnSegment | None = None,
        *,
        streaming: bool,
    ) -> AsyncGenerator[Delta | Transcript]:
        warnings = self.check(options)
        if options.spk:  # Before the work, which a missing model would waste.
            await self.speakers.load()
        if options.channels == "separate":
            recording = await asyncio.to_thread(without_crosstalk, recording)
        # Nobody waits on a connection for a recording with a journal, however short it is.
        priority = priority_of(math.inf if journal else recording.duration, options.priority)
        transcription = _Transcription(
            recording=recording,
            options=options,
            prompt_builder=await self.prompt_builder(options),
            group=self.new_group(priority),
            on_progress=on_progress,
            journal=journal,
            on_segment=on_segment,
        )
        warnings = [*warnings, *transcription.prompt_builder.warnings, *recording.warnings]

        if options.channels == "separate":
            # The channels' segments can be put in order only once all are known.
            deltas, transcript = merge_channels(await self._transcribe_channels(transcription), options)
            transcript = with_speaker_names(transcript, options.speaker_names)
            if streaming:
                for delta in deltas:
                    yield delta
        else:
            async with aclosing(self._stream_channel(transcription, 0, streaming=streaming)) as events:
                async for event in events:
                    if isinstance(event, Transcript):
                        transcript = event
                    else:
                        yield event
        if options.spk:
            transcript = await with_speakers(
                transcript, recording, self.speakers.at_priority(priority), options
            )
        yield replace(transcript, warnings=warnings + transcript.warnings)

    async def _transcribe_channels(self, transcription: _Transcription) -> list[Transcript]:
        """Transcribe all channels at once. If one fails, the others are stopped."""
        tasks = [
            asyncio.create_task(
                _final_transcript(self._stream_channel(transcription, channel, streaming=False))
            )
            for channel in range(transcription.recording.channels)
        ]
        try:
            return await asyncio.gather(*tasks)
        finally:
            await cancel_and_wait(tasks)

    async def _stream_channel(
        self, transcription: _Transcription, channel: int, *, streaming: bool
    ) -> AsyncGenerator[Delta | Transcript]:
        """Decode a channel's windows side by side. Yield deltas if `streaming`, then its transcript."""
        recording, options, journal = transcription.recording, transcription.options, transcription.journal
        speech = _filtered(recording, channel, options.speech_filter)
        window_samples = self.recognizer.capabilities.max_window_samples
        chunks: NumberedChunks = enumerate(cut_at_pauses(speech, window_samples))
        running: deque[_RunningWindow] = deque()
        earlier: tuple[Token, ...] = ()
        language: Language
        position = 0  # the recording's sample up to which progress has been reported

        def add(finished: FinishedWindow) -> None:
            nonlocal earlier, language, position
            result, end = finished.result, finished.spans[-1][1]
            for segment in builder.add_window(result):
                if transcription.on_segment:
                    transcription.on_segment(segment)
            if options.condition_on_previous_text:
                earlier, language = _earlier_text(earlier, language.code, result), result.language
            self._report_progress(transcription, end - position)
            position = end

        self._active_channels += 1
        try:
            language = await self._find_language(transcription, speech)
            builder, tracker = TranscriptBuilder(options, speech, language), None
            if self.follows_language(options):
                tracker = LanguageTracker(self.recognizer, options.languages, transcription.group, language)
            saved, chunks = still_valid(await journal.load(channel) if journal else [], chunks)
            for finished in saved:
                if tracker and finished.languages:
                    tracker.skip_turn(finished.languages)
                add(finished)
            while True:
                vacancies = max(self._max_running_windows(transcription) - len(running), 0)
                for index, chunk in itertools.islice(chunks, vacancies):
                    task = _window_task(transcription, index, chunk, earlier, language, tracker)
                    if streaming and self._can_stream_tokens(task):
                        task = replace(task, streaming=True)
                    running.append(self._start_window(task))
                if not running:
                    break
                while streaming and (piece := await running[0].pieces.get()):
                    for delta in builder.add_piece(piece):
                        yield delta
                add(await _finish(running[0], journal))
                running.popleft()
        finally:
            self._active_channels -= 1
            await cancel_and_wait([window.result for window in running])
        self._report_progress(transcription, recording.num_samples - position)
        transcript = builder.build(self.given_language(options).code)
        if transcript.skipped:
            warnings = await asyncio.to_thread(
                warn_of_skipped, recording, channel, transcript.skipped, has_text=bool(transcript.text)
            )
            transcript = replace(transcript, warnings=warnings + transcript.warnings)
        yield transcript

    async def _find_language(self, transcription: _Transcription, speech: AudioChunk) -> Language:
        """Return the given language, or detect it in a pass of its own if one is needed.

        It is needed if a prompt would sway the choice, or a long recording begins with little speech.
        Otherwise the first window finds the language as it decodes.
        """
        options, window_samples = transcription.options, self.recognizer.capabilities.max_window_samples
        if not (self.follows_language(options) and speech.spans):
            return self.given_language(options)
        if not transcription.prompt_builder.build().has_text:
            shortest_first = speech.part(0, window_samples // 2)
            has_speech = shortest_first.speech_seconds(0, window_samples) >= _MIN_FIRST_SPEECH_SECONDS
            if has_speech or speech.num_samples <= window_samples:
                return UNKNOWN_LANGUAGE
        sure = AudioChunk.spoken(speech.recording, speech.channel, SURE_SPEECH)
        sample = (sure if sure.spans else speech).part(0, min(_DETECTION_SAMPLES, window_samples))
        return likeliest(
            await self.recognizer.detect_language(sample, options.languages, transcription.group)
        )

    def _can_stream_tokens(self, task: WindowTask) -> bool:
        """Say whether a window's tokens may be sent before its whole text has been judged."""
        # A window that must wait for others gains nothing by it, and would lose the freedom to start afresh.
        if task.index and (task.tracker or not task.options.condition_on_previous_text):
            return False
        if may_be_rewritten(task.options):
            return False
        # A sentence that is left out, or in another language, lies between pauses.
        return not self.recognizer.capabilities.skips_sentences or len(language_spans(task.chunk)) == 1

    def _max_running_windows(self, transcription: _Transcription) -> int:
        """Return how many windows of one channel may be under way.

        That is enough to fill a batch, so memory does not grow with the recording's length. It is fewer
        when many channels are active, so that a newcomer waits for one window of each at most.
        """
        if transcription.options.condition_on_previous_text:  # Each needs the text of the one before it.
            return 1
        batch_share = self.recognizer.full_batch_size // transcription.recording.channels
        fair_share = self.recognizer.max_requests // self._active_channels
        return max(min(batch_share, fair_share), 1)

    def _start_window(self, task: WindowTask) -> _RunningWindow:
        pieces: asyncio.Queue[TextPiece | None] = asyncio.Queue()
        result = asyncio.create_task(self.run_window(task, pieces.put_nowait))
        result.add_done_callback(lambda _: pieces.put_nowait(None))
        return _RunningWindow(task, pieces, result)

    def _report_progress(self, transcription: _Transcription, samples: int) -> None:
        """Count samples of one channel as finished. The channels together add up to the duration."""
        recording = transcription.recording
        seconds = samples / SAMPLE_RATE / recording.channels
        self.count_audio(seconds)
        if transcription.on_progress is not None:
            transcription.on_progress(seconds, recording.duration)


def _filtered(recording: Recording, channel: int, speech_filter: SpeechFilter | None) -> AudioChunk:
    if speech_filter is None:
        return AudioChunk.whole(recording, channel)
    return AudioChunk.spoken(recording, channel, speech_filter)


async def _finish(window: _RunningWindow, journal: Journal | None) -> FinishedWindow:
    """Wait for the window, and save it."""
    task, result = window.task, await window.result
    languages = task.tracker.history.pop(task.index) if task.tracker else None
    finished = FinishedWindow(task.chunk.spans, result, languages)
    if journal:
        await journal.save(task.chunk.channel, task.index, finished)
    return finished


def _window_task(
    transcription: _Transcription,
    index: int,
    chunk: AudioChunk,
    earlier: tuple[Token, ...],
    language: Language,
    tracker: LanguageTracker | None,
) -> WindowTask:
    """Make a window's task. `language` is the latest that is known whatever the timing of other windows."""
    context = transcription.prompt_builder.build(earlier)
    # With nothing to sway it, the model's own choice is the best guess for a later window.
    if tracker and index and not context.has_text:
        language = UNKNOWN_LANGUAGE
    return WindowTask(
        index=index,
        chunk=chunk,
        options=transcription.options,
        context=context,
        language=language,
        group=transcription.group,
        tracker=tracker,
        context_after_change=transcription.prompt_builder.build(),
    )


def _earlier_text(
    earlier: tuple[Token, ...], language: str | None, result: WindowResult
) -> tuple[Token, ...]:
    """Return the text that precedes the next window. Doubt erases it, or a loop would spread to all."""
    if result.doubtful:
        return ()
    for piece in result.pieces:
        if piece.language != language:  # Text in one language would draw the model back from the next.
            earlier, language = (), piece.language
        earlier += tuple(token for token in piece.tokens if not token.special)
    return earlier[-MAX_CONTEXT_TOKENS:]


async def _final_transcript(stream: AsyncGenerator[Delta | Transcript]) -> Transcript:
    async with aclosing(stream) as events:
        async for event in events:
            if isinstance(event, Transcript):
                return event
    raise AssertionError("a stream ends with its transcript")
