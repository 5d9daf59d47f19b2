"""The public Python API."""

import asyncio
import os
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar, cast, overload

from stapes.audio.chunking import SpeechFilter
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.audio.vad import load_silero
from stapes.config.engine import DEFAULT_MODEL, EngineSettings
from stapes.config.engine_args import make_settings
from stapes.config.limits import RequestLimits
from stapes.config.profiler_args import ProfileStartFields
from stapes.config.validation import validate
from stapes.engine.client.async_engine import AsyncEngine
from stapes.engine.messages import ProfileRequest
from stapes.errors import EngineError, InvalidRequestError, StapesError
from stapes.generation.chat_tokenizer import ChatTokenizer
from stapes.generation.generator import TextGenerator
from stapes.generation.messages import ChatOptions
from stapes.generation.outputs import RequestOutput
from stapes.generation.params import SamplingParams
from stapes.generation.prompts import Caller, Prompt
from stapes.models.registry import open_model
from stapes.segment_stream import Event, Progress, ProgressCallback, SegmentStream
from stapes.speech.live.chunks import ChunkedSession, recording_chunks, resampled_chunks
from stapes.speech.live.options import make_live_options
from stapes.speech.live.session import LiveSession
from stapes.speech.options import TranscriptionOptions, make_options
from stapes.speech.recognizers.registry import make_recognizer
from stapes.speech.recognizers.speakers import EngineSpeakerModels
from stapes.speech.transcript import Transcript
from stapes.speech.transcription.audio_input import (
    AudioInput,
    is_whole_recording,
    naming_errors,
    open_recording,
)
from stapes.speech.transcription.bulk import BulkTranscriber
from stapes.speech.transcription.transcriber import SURE_SPEECH, OnProgress, Transcriber
from stapes.utils.tasks import cancel_futures

T = TypeVar("T")


class LLM:
    """A loaded model. Its methods may be called from several threads at once.

    `settings` are the engine flags of `stapes serve`, with underscores: `dtype`, `quantization`, `fold`,
    `max_num_seqs` and so on.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        engine_settings, family = open_model(make_settings(model=os.fspath(model), **settings))
        load_silero()
        # A loop of its own, so that this also works where one is already running, as in a notebook.
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, name="stapes-requests", daemon=True)
        thread.start()
        engine = asyncio.run_coroutine_threadsafe(_launch(engine_settings), self._loop).result()
        self._engine = engine
        self._pid = os.getpid()
        self._can_profile = engine_settings.profiler_config is not None
        shut_down = partial(_shut_down, self._pid, self._loop, thread, engine)
        self._close = weakref.finalize(self, shut_down)
        try:
            self._transcriber = Transcriber(
                make_recognizer(engine, family), EngineSpeakerModels(engine, engine_settings)
            )
            self._generator = TextGenerator(
                engine,
                family,
                engine_settings,
                RequestLimits(),
                lambda clip: asyncio.to_thread(open_recording, clip, TranscriptionOptions()),
            )
            asyncio.run_coroutine_threadsafe(engine.start(), self._loop).result()
        except BaseException as error:
            self._close.detach()
            shut_down(wait=isinstance(error, Exception))  # Ctrl-C should not have to wait for a download.
            raise

    @property
    def languages(self) -> tuple[str, ...]:
        """The codes of the languages that the model can transcribe."""
        return self._transcriber.languages

    @overload
    def transcribe(self, audio: AudioInput, **options: Any) -> Transcript: ...

    @overload
    def transcribe(self, audio: list[AudioInput], **options: Any) -> list[Transcript]: ...

    def transcribe(
        self,
        audio: AudioInput | list[AudioInput],
        *,
        on_progress: ProgressCallback | None = None,
        **options: Any,
    ) -> Transcript | list[Transcript]:
        """Transcribe one recording, or a list of them in shared batches.

        A recording is a path, a file's bytes, an open binary file, an array of 16 kHz samples or a pair
        (array, sample rate). `options` are `task` and the decoding fields of the HTTP API, such as
        `language`, `prompt` and `beam_size`. The first recording that fails raises its error.
        `on_progress` is called with the seconds that are done and the duration, for a single recording.
        """
        if on_progress is not None:
            stream = self.transcribe_segments(cast(AudioInput, audio), on_progress=on_progress, **options)
            deque(stream, maxlen=0)
            return stream.transcript
        sources = audio if isinstance(audio, list) else [audio]
        transcripts = []
        with closing(self.transcribe_each(sources, **options)) as results:
            for result in results:
                if isinstance(result, StapesError):
                    raise result
                transcripts.append(result)
        return transcripts if isinstance(audio, list) else transcripts[0]

    async def transcribe_async(
        self, audio: AudioInput, *, on_progress: ProgressCallback | None = None, **options: Any
    ) -> Transcript:
        """Transcribe one recording without blocking the event loop. Cancelling this stops the work."""
        stream = self.transcribe_segments(audio, on_progress=on_progress, **options)
        async for _ in stream:
            pass
        return stream.transcript

    def transcribe_segments(
        self, audio: AudioInput | Recording, *, on_progress: ProgressCallback | None = None, **options: Any
    ) -> SegmentStream:
        """Check the options, and return one recording's segments for `for` or `async for`."""
        self._check_usable()
        if isinstance(audio, list):
            raise InvalidRequestError("this takes one recording; use transcribe_each for several", "file")
        checked = make_options(**options)
        self._transcriber.check(checked)

        async def transcribe(emit: Callable[[Event], None]) -> Transcript:
            done = 0.0

            def report(seconds: float, total: float) -> None:
                nonlocal done
                emit(Progress(done := min(done + seconds, total), total))

            with naming_errors(audio), await asyncio.to_thread(open_recording, audio, checked) as recording:
                return await self._transcriber.transcribe(recording, checked, report, on_segment=emit)

        def start(emit: Callable[[Event], None]) -> Future[Transcript]:
            self._check_usable()
            return asyncio.run_coroutine_threadsafe(transcribe(emit), self._loop)

        return SegmentStream(start, on_progress)

    def detect_language(
        self, audio: AudioInput | Recording, *, speech_filter: SpeechFilter | None = SURE_SPEECH
    ) -> dict[str, float]:
        """Return the probability of each language, the likeliest first. Without speech there are none.

        `speech_filter` chooses the audio that is listened to. None takes all of it.
        """
        with naming_errors(audio), ExitStack() as stack:
            if not isinstance(audio, Recording):
                audio = stack.enter_context(open_recording(audio, TranscriptionOptions()))
            return self._wait_for(self._transcriber.detect_language(audio, speech_filter))

    def transcribe_each(
        self, audio: Iterable[AudioInput], *, _on_progress: OnProgress | None = None, **options: Any
    ) -> Generator[Transcript | StapesError]:
        """Yield each recording's transcript in order, or its error, while later ones are being worked on."""
        self._check_usable()
        if isinstance(audio, str | bytes):
            raise InvalidRequestError(
                "transcribe_each takes several recordings; use transcribe for one", "file"
            )
        checked = make_options(**options)
        self._transcriber.check(checked)
        bulk = BulkTranscriber(self._transcriber, _on_progress)
        running: deque[Future[Transcript | StapesError]] = deque()
        try:
            for source in audio:
                work = _transcribe(bulk, source, checked)
                running.append(asyncio.run_coroutine_threadsafe(work, self._loop))
                while running and (running[0].done() or len(running) > self._engine.info.max_concurrency):
                    yield running[0].result()
                    running.popleft()
            while running:
                yield running[0].result()
                running.popleft()
        finally:
            cancel_futures(running)

    def streaming_generate(
        self,
        audio: AudioInput | Iterable[Any],
        *,
        chunk_ms: int = 720,
        rate: int | None = None,
        **options: Any,
    ) -> Generator[dict[str, Any]]:
        """Transcribe while audio arrives, and yield all text so far after every `chunk_ms` of it.

        `audio` is a recording, or an iterable of chunks at `rate`: arrays, or bytes of 16-bit PCM.
        """
        self._check_usable()
        is_whole = is_whole_recording(audio)
        audio_track = options.pop("audio_track", None) if is_whole else None
        checked = make_live_options(chunk_ms=chunk_ms, **options)
        if is_whole and rate is not None:
            raise InvalidRequestError("rate is for chunks; give an array as (samples, rate)", "rate")
        with ExitStack() as stack:
            session = self._wait_for(LiveSession.open(self._transcriber, checked))
            stack.callback(session.close)
            warnings = []
            if is_whole:
                track_options = make_options(audio_track=audio_track, languages=checked.speech.languages)
                recording = stack.enter_context(open_recording(audio, track_options))
                chunks, warnings = recording_chunks(recording, chunk_ms), recording.warnings
            else:
                chunks = resampled_chunks(cast(Iterable[Any], audio), rate or SAMPLE_RATE)
            chunked = ChunkedSession(session, paced=not is_whole)
            for samples in chunks:
                if answer := self._wait_for(chunked.add(samples)):
                    yield answer
            yield self._wait_for(chunked.finish(warnings))

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the LLM's loop. It is cancelled if the wait is interrupted, as by Ctrl-C."""
        if not self._close.alive:
            work.close()
            self._check_usable()
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            cancel_futures([future])

    def generate(
        self,
        prompts: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Continue one prompt or a list of them, in shared batches. The first that fails raises its error.

        A prompt is text, token ids or one of the dictionaries of `stapes.inputs`. `use_tqdm` shows progress
        on a terminal.
        """
        validate(None, "lora_request", lora_request)
        is_list = isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], int))
        builds = [
            partial(self._generator.prompts.from_input, given, Caller())
            for given in (prompts if is_list else [prompts])
        ]
        return self._generate_all(builds, sampling_params, use_tqdm)

    def chat(
        self,
        messages: list[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
        chat_template: None = None,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Reply to a conversation in OpenAI's form, or to each of a list of them."""
        validate(None, "chat_template", chat_template)
        validate(None, "lora_request", lora_request)
        options = ChatOptions.parse(
            {
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": continue_final_message,
                "chat_template_kwargs": chat_template_kwargs,
            }
        )
        is_list = isinstance(messages, list) and bool(messages) and isinstance(messages[0], list)
        builds = [
            partial(self._generator.prompts.from_messages, conversation, options, Caller())
            for conversation in (messages if is_list else [messages])
        ]
        return self._generate_all(builds, sampling_params, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the parameters that `generate` and `chat` use when they are given none."""
        return self._generator.default_params()

    def get_tokenizer(self) -> ChatTokenizer:
        """Return the model's tokenizer, which can also apply its chat template."""
        return ChatTokenizer(self._generator.prompts.model)

    def start_profile(
        self,
        profile_prefix: str | None = None,
        *,
        delay_iterations: int | None = None,
        max_iterations: int | None = None,
    ) -> None:
        """Start to record a trace of the engine. The LLM must have been made with `profiler_config`."""
        start = ProfileStartFields.parse(
            {
                "profile_prefix": profile_prefix,
                "delay_iterations": delay_iterations,
                "max_iterations": max_iterations,
            }
        )
        self._check_can_profile()
        request = ProfileRequest(
            start=True,
            prefix=start.profile_prefix,
            delay_iterations=start.delay_iterations,
            max_iterations=start.max_iterations,
        )
        self._wait_for(self._engine.start_profile(request))

    def stop_profile(self) -> None:
        """Stop recording, and return once the trace has been written."""
        self._check_can_profile()
        self._wait_for(self._engine.stop_profile())

    def _check_can_profile(self) -> None:
        self._check_usable()
        if not self._can_profile:
            raise InvalidRequestError("profiling needs an LLM that was made with profiler_config")

    def _generate_all(
        self,
        builds: Sequence[Callable[[], Awaitable[Prompt]]],
        params: SamplingParams | Sequence[SamplingParams] | None,
        show_progress: bool,
    ) -> list[RequestOutput]:
        """Build each prompt and generate from it, a bounded number at once. Return the outputs in order."""
        # Imported here so that a program which only transcribes need not load rich.
        from rich.console import Console
        from rich.progress import track

        self._check_usable()
        if not isinstance(params, Sequence):
            params = [params or self._generator.default_params()] * len(builds)
        if len(params) != len(builds) or not all(isinstance(each, SamplingParams) for each in params):
            raise InvalidRequestError("give one SamplingParams, or one for each prompt", "sampling_params")
        # Enough to keep the batch full, without holding every prompt's audio at once.
        in_progress = asyncio.Semaphore(2 * self._engine.info.max_concurrency)

        async def run(build: Callable[[], Awaitable[Prompt]], prompt_params: SamplingParams) -> RequestOutput:
            async with in_progress:
                return await self._generator.generate(await build(), replace(prompt_params))

        futures = [
            asyncio.run_coroutine_threadsafe(run(*pair), self._loop)
            for pair in zip(builds, params, strict=True)
        ]
        console = Console(stderr=True)
        hidden = not (show_progress and console.is_terminal)
        try:
            tracked = track(futures, "Generating", console=console, transient=True, disable=hidden)
            return [future.result() for future in tracked]
        finally:
            cancel_futures(futures)

    def _check_usable(self) -> None:
        if not self._close.alive:
            raise EngineError("this LLM has been closed")
        if os.getpid() != self._pid:
            raise EngineError("an LLM does not survive a fork; make a new one in a spawned process")

    def close(self) -> None:
        """Stop the engine and free its memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


async def _launch(settings: EngineSettings) -> AsyncEngine:
    """Launch the engine from the loop's thread, as a child process ends with the thread that started it."""
    needs_processes = settings.processes > 1 or settings.may_use_gpu
    return AsyncEngine(settings, RequestLimits().step_timeout if needs_processes else None)


async def _transcribe(
    bulk: BulkTranscriber, source: AudioInput, options: TranscriptionOptions
) -> Transcript | StapesError:
    try:
        with naming_errors(source):
            return await bulk.transcribe(partial(asyncio.to_thread, open_recording, source, options), options)
    except StapesError as error:
        return error


def _shut_down(
    pid: int,
    loop: asyncio.AbstractEventLoop,
    thread: threading.Thread,
    engine: AsyncEngine,
    wait: bool = True,
) -> None:
    """Close the engine and stop the loop, unless this is a forked child, which owns neither."""
    if os.getpid() != pid:
        return

    async def finish() -> None:
        await engine.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*others, return_exceptions=True)
        loop.call_soon(loop.stop)

    asyncio.run_coroutine_threadsafe(finish(), loop)
    # The garbage collector may call this from one of our own threads, which must not wait for itself.
    if wait and not threading.current_thread().name.startswith("stapes-"):
        thread.join()
        loop.close()
        engine.wait()
