"""From a recording to its transcript: the one way in for every route and command."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property, partial

from stapes.audio.recording import Recording
from stapes.engine.client.async_engine import AsyncEngine
from stapes.errors import InvalidRequestError
from stapes.models.interfaces import Family, PromptContext, SpeechPrompts, is_decoder, positions_taken
from stapes.models.prompt import Audio
from stapes.models.speaker.weights import weights_path
from stapes.speech.diarization import with_speakers
from stapes.speech.options import TranscriptionOptions
from stapes.speech.prompt_context import Context
from stapes.speech.recognizers.decoder import Job, Tally
from stapes.speech.transcript import Delta, Transcript
from stapes.speech.transcript_builder import ChannelReader, TextJoiner

# Given the seconds just finished and the duration of the recording that they belong to.
OnProgress = Callable[[float, float], None]


class Transcriber:
    def __init__(self, engine: AsyncEngine, family: Family) -> None:
        self.engine = engine
        assert is_decoder(family)
        self._spec = family.spec
        self._load_format = family.files.load_format
        self.window_samples = family.spec.window_samples
        self._speech = family.prompts()
        self._groups = itertools.count()
        self.tally = Tally()
        self._channels = 0  # that are being read

    @property
    def _windows_in_memory(self) -> int:
        return 2 * self.engine.info.max_concurrency

    @cached_property
    def _turns(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self._windows_in_memory)

    @property
    def _prompts(self) -> SpeechPrompts:
        if self._speech is None:
            raise InvalidRequestError("this model takes no audio, so it cannot transcribe", param="model")
        return self._speech

    @property
    def most_windows(self) -> int:
        """Enough to fill a batch, while the memory held stays the same for any length of recording."""
        return self.engine.info.target_concurrency

    def _text_length(self, options: TranscriptionOptions) -> int:
        """The positions that a full window leaves for context and output."""
        spec, length = self._spec, self.engine.info.max_model_len
        if spec.cross_attention:
            return length
        # One token of each kind of context brings in the words that introduce it.
        token = self._prompts.encode("a")
        hints = PromptContext(("a",), token, token, options.itn)
        window = Audio(bytes(4 * spec.window_samples))
        prompt = self._prompts.build(window, options.task, options.languages, hints)
        return length - positions_taken(prompt, spec)

    def check(self, options: TranscriptionOptions) -> list[str]:
        """Refuse what this model cannot do, before any audio is decoded. Returns warnings."""
        if not (options.itn or self._prompts.normalises_on_request):
            raise InvalidRequestError("this model has no way to turn itn off", param="itn")
        if options.spk:
            weights_path(self._load_format)
        try:
            return self._prompts.check(options.task, options.languages)
        except InvalidRequestError as error:
            if error.param == "language" and len(options.languages) > 1:
                error.param = "languages"
            raise

    async def context_for(self, options: TranscriptionOptions) -> Context:
        """Its warnings include those of `check`."""
        warnings = self.check(options)
        make = partial(Context, options, self._prompts, self._text_length(options))
        context = await asyncio.to_thread(make) if options.prompt or options.hotwords else make()
        context.warnings[:0] = warnings
        return context

    def new_group(self) -> int:
        return next(self._groups)

    def new_job(self, options: TranscriptionOptions, group: int) -> Job:
        language = options.languages[0] if len(options.languages) == 1 else None
        return Job(
            tally=self.tally,
            engine=self.engine,
            turns=self._turns,
            spec=self._spec,
            prompts=self._prompts,
            options=options,
            group=group,
            language=language if options.languages else self._prompts.default_language,
        )

    async def transcribe(
        self, recording: Recording, options: TranscriptionOptions, on_progress: OnProgress | None = None
    ) -> Transcript:
        return await _transcript_of(self.stream(recording, options, on_progress, live=False))

    async def stream(
        self,
        recording: Recording,
        options: TranscriptionOptions,
        on_progress: OnProgress | None = None,
        *,
        live: bool = True,
    ) -> AsyncGenerator[Delta | Transcript]:
        """Deltas if `live`, then the whole transcript. Closing the generator stops all of its work."""
        context = await self.context_for(options)
        warnings, group = context.warnings + recording.warnings, self.new_group()

        def most_windows() -> int:
            """Fewer when many share the turns, so that a newcomer waits for one window of each at most."""
            return max(
                min(self.most_windows // recording.channels, self._windows_in_memory // self._channels), 1
            )

        def advance(seconds: float) -> None:
            self.tally.audio_seconds += seconds / recording.channels
            if on_progress is not None:
                on_progress(seconds / recording.channels, recording.duration)

        async def read(channel: int, *, live: bool) -> AsyncGenerator[Delta | Transcript]:
            job = self.new_job(options, group)
            reader = ChannelReader(job, context, recording, channel, most_windows)
            self._channels += 1
            try:
                async with aclosing(reader.read(advance, live=live)) as events:
                    async for event in events:
                        yield event
            finally:
                self._channels -= 1

        if options.channels == "mix":
            async with aclosing(read(0, live=live)) as events:
                async for event in events:
                    if isinstance(event, Transcript):
                        event = replace(event, warnings=warnings + event.warnings)
                        if options.spk:
                            event = await with_speakers(event, recording, self.engine, options.num_speakers)
                    yield event
            return

        tasks = [
            asyncio.create_task(_transcript_of(read(channel, live=False)))
            for channel in range(recording.channels)
        ]
        try:
            sides = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        deltas, transcript = _interleave(sides, options, warnings)
        for delta in deltas if live else ():
            yield delta
        yield transcript


async def _transcript_of(stream: AsyncGenerator[Delta | Transcript]) -> Transcript:
    async with aclosing(stream) as events:
        async for event in events:
            if isinstance(event, Transcript):
                return event
    raise AssertionError("a stream ends with its transcript")


def _interleave(
    sides: list[Transcript], options: TranscriptionOptions, warnings: list[str]
) -> tuple[list[Delta], Transcript]:
    """The channels' segments, in the order in which they begin."""
    segments = sorted((segment for side in sides for segment in side.segments), key=lambda s: s.start)
    prompt_tokens = sum(side.prompt_tokens for side in sides)
    joiner = TextJoiner()
    deltas: list[Delta] = []
    count = 0
    for segment in segments:
        count += len(segment.tokens)
        text = "".join(joiner.add(token)[0] for token in segment.logprobs)
        joiner.end_passage("en" if options.task == "translate" else segment.language)
        deltas.append(Delta(text, segment.logprobs, prompt_tokens, count))
    return deltas, Transcript(
        text=joiner.text,
        language=segments[0].language if segments else sides[0].language,
        duration=sides[0].duration,
        task=options.task,
        segments=segments,
        timed=all(side.timed for side in sides),
        skipped=sorted((gap for side in sides for gap in side.skipped), key=lambda gap: gap.start),
        tokens=[token for side in sides for token in side.tokens],
        prompt_tokens=prompt_tokens,
        warnings=warnings
        + [f"channel {i}: {warning}" for i, side in enumerate(sides) for warning in side.warnings],
        finish_reason="length" if any(side.finish_reason == "length" for side in sides) else "stop",
    )


_SECONDS_AHEAD_PER_WINDOW = 45


class Intake:
    """Short recordings share batches, while a folder of long ones is not all decoded to disk at once."""

    def __init__(
        self, transcriber: Transcriber, options: TranscriptionOptions, on_progress: OnProgress | None
    ) -> None:
        self._transcriber = transcriber
        self._options = options
        self._on_progress = on_progress
        self._turn = asyncio.Lock()
        self._eased = asyncio.Event()
        self._unfinished: dict[Recording, float] = {}  # seconds

    async def transcribe(self, read: Callable[[TranscriptionOptions], Recording]) -> Transcript:
        """`read` runs on a thread, and is given the options, which choose the track and channels."""
        async with self._turn:
            while self._is_full():
                self._eased.clear()
                await self._eased.wait()
            recording = await asyncio.to_thread(read, self._options)
            self._unfinished[recording] = recording.duration

        def advance(seconds: float, duration: float) -> None:
            self._unfinished[recording] -= seconds
            self._eased.set()
            if self._on_progress is not None:
                self._on_progress(seconds, duration)

        try:
            with recording:
                return await self._transcriber.transcribe(recording, self._options, advance)
        finally:
            del self._unfinished[recording]
            self._eased.set()

    def _is_full(self) -> bool:
        windows = self._transcriber.most_windows
        # Conditioned windows run one at a time, so only several recordings can fill a batch.
        if self._options.condition_on_previous_text and len(self._unfinished) < windows:
            return False
        return sum(self._unfinished.values()) > windows * _SECONDS_AHEAD_PER_WINDOW
