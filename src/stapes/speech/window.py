"""Decoding one window: folded first, and again at full size if the guard doubts the result."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass

from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.engine.client import EngineClient
from stapes.engine.messages import Request
from stapes.models.family import ModelSpec, SpeechPrompts
from stapes.models.prompt import Audio, Choice, Tokens
from stapes.speech import guard
from stapes.speech.options import SpeechOptions

# Without a listener, reports serve only to catch a loop early.
_UNSTREAMED_TOKENS_PER_REPORT = 48


@dataclass
class Job:
    """What the windows of one recording share."""

    engine: EngineClient
    spec: ModelSpec
    prompts: SpeechPrompts
    recording: Recording
    options: SpeechOptions
    context: list[int]
    group: int
    streamed: bool
    # None only for a lone window without context, which finds its language as it decodes.
    language: str | None


class Window:
    """Starts decoding when it is made."""

    def __init__(self, job: Job, index: int, start: int, stop: int) -> None:
        self._job = job
        self._index = index
        self._start, self._stop = start, stop
        self.tokens: list[int] = []
        self._logprobs: list[float] = []
        self._settled = 0  # tokens that no retry will change
        self._changed = asyncio.Event()
        self.prompt_tokens = 0
        self.seconds = (stop - start) / SAMPLE_RATE
        self.cut_off = False
        self.warnings: list[str] = []
        self.task = asyncio.create_task(self._decode())
        self.task.add_done_callback(lambda _: self._changed.set())

    async def settled_tokens(self) -> AsyncIterator[list[int]]:
        """The tokens as they become final."""
        given = 0
        while not self.task.done():
            await self._changed.wait()
            self._changed.clear()
            fresh, given = self.tokens[given : self._settled], self._settled
            yield fresh
        self.task.result()
        yield self.tokens[given:]

    async def _decode(self) -> None:
        job = self._job
        pcm = job.recording.read(self._start, self._stop).tobytes()
        rows = [job.spec.audio_rows(self._stop - self._start, fold) for fold in (True, False)]
        folds = job.engine.info.fold and rows[0] < rows[1]
        given_language = job.language
        doubt = await self._attempt(Audio(pcm, folds))
        if doubt and folds:
            del self.tokens[self._settled :], self._logprobs[self._settled :]
            if not self._settled:
                job.language = given_language
            doubt = await self._attempt(Audio(pcm))
        if doubt:
            self._warn(doubt)

    async def _attempt(self, audio: Audio) -> str | None:
        """Decode on from the settled tokens. Returns what is doubtful about the result, if anything."""
        job, options = self._job, self._job.options
        prompt = job.prompts.build(audio, options.task, job.language, job.context)
        self.prompt_tokens = sum(
            len(p.ids) if isinstance(p, Tokens) else isinstance(p, Choice) for p in prompt
        )
        request = Request(
            prompt,
            max_tokens=min(options.max_tokens or job.spec.max_positions, job.spec.max_positions),
            sampling=options.sampling,
            stop_tokens=job.prompts.stop_tokens,
            suppressed=job.prompts.suppressed,
            suppressed_first=job.prompts.suppressed_first,
            forced=tuple(self.tokens),
            draw_key=(self._index,),
            group=job.group,
            tokens_per_report=1 if job.streamed else _UNSTREAMED_TOKENS_PER_REPORT,
        )
        looped, finish = False, None
        async with aclosing(job.engine.generate(request)) as reports:
            async for progress in reports:
                finish = progress.finish
                if progress.choices:
                    job.language = job.prompts.language_of(progress.choices[0])
                self._logprobs += progress.logprobs
                for token in progress.tokens:
                    self.tokens.append(token)
                    looped = looped or guard.ends_in_loop(self.tokens)
                if looped and audio.fold:
                    break
                if job.streamed and not finish:
                    trusted = guard.trusted_length(self.tokens, self._logprobs)
                    self._settle(trusted if audio.fold else len(self.tokens))

        self.cut_off = finish == "length"
        if looped:
            return "the model repeated itself, so words may be invented or missing"
        if self.cut_off and len(self.tokens) == options.max_tokens:
            self._warn(f"the text was cut off at max_completion_tokens ({options.max_tokens})")
        elif self.cut_off:
            return f"the text was cut off at the model's length ({job.engine.info.max_model_len} tokens)"
        elif guard.is_unsure(self._logprobs):
            return "the model was unsure of its words"
        return None

    def _settle(self, count: int) -> None:
        if count > self._settled:
            self._settled = count
            self._changed.set()

    def _warn(self, message: str) -> None:
        self.warnings.append(
            f"{self._start / SAMPLE_RATE:.1f} s to {self._stop / SAMPLE_RATE:.1f} s: {message}"
        )
