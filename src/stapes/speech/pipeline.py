"""A recording's windows, decoded side by side and delivered in order."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from stapes.audio.pauses import cut_at_pauses
from stapes.audio.recording import Recording
from stapes.engine.client import EngineClient
from stapes.engine.messages import Request
from stapes.models.family import Family
from stapes.models.prompt import Audio
from stapes.speech.options import SpeechOptions
from stapes.speech.text import TextJoiner
from stapes.speech.transcript import Delta, Transcript
from stapes.speech.window import Job, Window

# Given the seconds just finished and the duration of the recording that they belong to.
OnProgress = Callable[[float, float], None]


class Transcriber:
    def __init__(self, engine: EngineClient, family: Family) -> None:
        self.engine = engine
        self._spec = family.spec
        self._prompts = family.prompts()
        self._groups = itertools.count()

    def check(self, options: SpeechOptions) -> list[str]:
        """Refuse what this model cannot do, before any audio is decoded. Returns warnings."""
        return self._prompts.check(options.task, options.language)

    async def transcribe(
        self, recording: Recording, options: SpeechOptions, on_progress: OnProgress | None = None
    ) -> Transcript:
        async with aclosing(self.stream(recording, options, on_progress, token_by_token=False)) as events:
            async for event in events:
                if isinstance(event, Transcript):
                    return event
        raise AssertionError("a stream ends with its transcript")

    async def stream(
        self,
        recording: Recording,
        options: SpeechOptions,
        on_progress: OnProgress | None = None,
        *,
        token_by_token: bool = True,
    ) -> AsyncGenerator[Delta | Transcript]:
        """Deltas, then the whole transcript. Closing the generator stops all of its work."""
        warnings = self.check(options) + recording.warnings
        language = options.language or self._prompts.only_language
        context = self._context(options.prompt, warnings)
        group = next(self._groups)
        if language is None and (context or recording.num_samples > self._spec.window_samples):
            language = await self._detect_language(recording, group)
        job = Job(
            self.engine,
            self._spec,
            self._prompts,
            recording,
            options,
            context,
            group,
            token_by_token,
            language,
        )
        spans = enumerate(cut_at_pauses(recording, self._spec.window_samples))
        # Enough to fill a batch, while the memory held stays the same for any length of recording.
        most_windows = min(self.engine.info.max_num_seqs, 4 * max(self.engine.info.threads, 2))
        windows: deque[Window] = deque()

        def start_windows() -> None:
            more = itertools.islice(spans, most_windows - len(windows))
            windows.extend(Window(job, index, *span) for index, span in more)

        joiner = TextJoiner()
        tokens: list[int] = []
        prompt_tokens, cut_off = 0, False
        try:
            start_windows()
            while windows:
                window = windows[0]
                async for fresh in window.settled_tokens():
                    for token in fresh:
                        tokens.append(token)
                        if text := joiner.add(self._prompts.token_bytes(token)):
                            yield Delta(text, prompt_tokens + window.prompt_tokens, len(tokens))
                assert job.language is not None
                joiner.end_window("en" if options.task == "translate" else job.language)
                prompt_tokens += window.prompt_tokens
                warnings += window.warnings
                cut_off |= window.cut_off
                if on_progress is not None:
                    on_progress(window.seconds, recording.duration)
                windows.popleft()
                start_windows()
        finally:
            for window in windows:
                window.task.cancel()
            await asyncio.gather(*(window.task for window in windows), return_exceptions=True)
        assert job.language is not None
        yield Transcript(
            text=joiner.text,
            language=job.language,
            duration=recording.duration,
            tokens=tokens,
            prompt_tokens=prompt_tokens,
            warnings=warnings,
            finish_reason="length" if cut_off else "stop",
        )

    async def _detect_language(self, recording: Recording, group: int) -> str:
        """In a pass of its own, since a prompt would sway it and a window cut short would hear too little."""
        audio = Audio(recording.read(0, self._spec.window_samples).tobytes(), self.engine.info.fold)
        request = Request(self._prompts.build(audio, "transcribe", None, []), max_tokens=1, group=group)
        async with aclosing(self.engine.generate(request)) as reports:
            return self._prompts.language_of((await anext(reports)).choices[0])

    def _context(self, prompt: str, warnings: list[str]) -> list[int]:
        """The prompt's tokens. They may take half of the model's length, which leaves the rest for output."""
        tokens = self._prompts.encode(prompt) if prompt.strip() else []
        room = max(self.engine.info.max_model_len // 2 - 4, 0)
        if len(tokens) > room:
            warnings.append(f"the prompt has {len(tokens)} tokens; only its last {room} were used")
        return tokens[max(len(tokens) - room, 0) :]
