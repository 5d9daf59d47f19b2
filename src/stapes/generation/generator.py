"""Running prompts in the engine, and reading their samples as they come."""

import asyncio
import itertools
import math
import random
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from stapes.config.engine import EngineSettings
from stapes.config.limits import RequestLimits, Share
from stapes.engine.client.async_engine import AsyncEngine
from stapes.engine.messages import GenerateRequest
from stapes.errors import InvalidRequestError
from stapes.generation.detokenizer import Detokenizer
from stapes.generation.outputs import CompletionOutput, Logprob, RequestOutput
from stapes.generation.params import SamplingParams
from stapes.generation.prompts import (
    MEDIA_COPIES,
    TOKEN_BYTES,
    Prompt,
    PromptBuilder,
    ReadAudio,
    check_ids,
    check_size,
)
from stapes.models.interfaces import Family
from stapes.utils.priority import priority_of
from stapes.utils.tasks import cancel_and_wait

# Each output wakes this process, so a reply that is not streamed asks for them rarely: often enough to find
# a stop text in time, and otherwise only so that no single output brings much work.
_TOKENS_PER_OUTPUT_WITH_STOPS = 8
_MAX_TOKENS_PER_OUTPUT = 64
# What Python's objects take from the memory budget.
_SAMPLE_BYTES = 16384  # a sample's task and sequence
_ENTRY_BYTES = 500  # a token or an alternative in a reply

_Phrases = tuple[tuple[int, ...], ...]  # sequences of token ids


class TextGenerator:
    """Text generation for `LLM.generate`, `LLM.chat` and the completion routes."""

    def __init__(
        self,
        engine: AsyncEngine,
        family: Family,
        settings: EngineSettings,
        limits: RequestLimits,
        read_audio: ReadAudio,
    ) -> None:
        self._engine = engine
        self.prompts = PromptBuilder(engine, family, settings, limits, read_audio)
        self._limits = limits
        self._uses_checkpoint_defaults = settings.generation_config == "auto"
        self._groups = itertools.count(-1, -1)  # Scheduling groups; those of recordings count upwards.
        self._seeds = random.Random(settings.seed)  # for requests that have none of their own
        self._ids = itertools.count()

    @property
    def vocab_size(self) -> int:
        return self.prompts.spec.vocab_size

    def default_params(self, **chosen: Any) -> SamplingParams:
        """Sampling parameters with the checkpoint's published values for whatever is not chosen."""
        published = self.prompts.model.sampling_defaults if self._uses_checkpoint_defaults else {}
        return SamplingParams(**published | chosen)

    def make_requests(
        self, prompts: list[Prompt], params: SamplingParams, param: str, share: Share, priority: int = 0
    ) -> list[GenerateRequest]:
        """Build `params.n` engine requests for each prompt.

        Whatever the engine would refuse is refused here, before a streamed reply has begun.
        """
        self._engine.check_priority(priority)
        for prompt in prompts:
            self.prompts.check_fits(prompt, param)
        check_size(prompts, params.n, param, self._limits)
        self._check_lists(params)
        stop_tokens = tuple(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_tokens += tuple(self.prompts.model.stop_tokens)
        banned_phrases = self._tokenize_bad_words(params.bad_words or ())
        _reserve_memory(share, prompts, params, stop_tokens, banned_phrases)
        _check_a_token_is_left(params, stop_tokens, banned_phrases)
        max_len = self._engine.info.max_model_len
        shared = GenerateRequest(
            [],
            max_tokens=min(params.max_tokens or max_len, max_len),
            stop_tokens=stop_tokens,
            allowed=tuple(params.allowed_token_ids or ()),
            banned_phrases=banned_phrases,
            logit_bias=tuple((params.logit_bias or {}).items()),
            min_tokens=min(params.min_tokens, max_len),
            penalise_prompt=True,
            top_logprobs=params.logprobs or 0,
            group=next(self._groups),
            priority=priority_of(0, priority),
        )
        return [
            replace(
                shared,
                prompt=prompt.parts,
                sampling=params.sampling(self._seeds.getrandbits(63)),
                seed_key=(sample,),
            )
            for prompt in prompts
            for sample in range(params.n)
        ]

    def _check_lists(self, params: SamplingParams) -> None:
        """Refuse lists that exceed the server's limits, and tokens outside the vocabulary."""
        longest_stop = max(map(len, params.stop or ()), default=0)
        self._check_count("max_stop_strings", "stop", len(params.stop or ()), "texts")
        self._check_count("max_stop_length", "stop", longest_stop, "characters in a text")
        self._check_count("max_biased_tokens", "logit_bias", len(params.logit_bias or ()), "entries")
        self._check_count("max_bad_words", "bad_words", len(params.bad_words or ()), "words")
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            check_ids(list(getattr(params, name) or ()), self.vocab_size, name)

    def _tokenize_bad_words(self, bad_words: Sequence[str]) -> _Phrases:
        """Tokenise each word with and without a space before it, since the two give different tokens."""
        tokenizer = self.prompts.model.tokenizer
        spellings = [space + word.lstrip() for word in bad_words for space in ("", " ")]
        phrases = dict.fromkeys(tuple(tokenizer.encode(spelling, False)) for spelling in spellings)
        self._check_count("max_bad_word_tokens", "bad_words", sum(map(len, phrases)), "tokens")
        return tuple(phrase for phrase in phrases if phrase)

    def _check_count(self, limit: str, param: str, count: int, things: str) -> None:
        self._limits.check(limit, count, f"{param} has more than the limit of {{}} {things}", param)

    async def generate(self, prompt: Prompt, params: SamplingParams) -> RequestOutput:
        """Run one prompt to its end."""
        request_id = str(next(self._ids))
        requests = self.make_requests([prompt], params, "prompt", Share())
        return RequestOutput(
            request_id=request_id,
            prompt=prompt.text,
            prompt_token_ids=prompt.token_ids,
            outputs=await self.run_all(requests, params, Share()),
            num_prompt_tokens=prompt.positions,
            warnings=prompt.warnings,
        )

    async def run_all(
        self, requests: list[GenerateRequest], params: SamplingParams, share: Share
    ) -> list[CompletionOutput]:
        """Run the requests to their ends, and return each one's whole output."""
        outputs = [CompletionOutput(index=index) for index in range(len(requests))]
        interval = _TOKENS_PER_OUTPUT_WITH_STOPS if params.stop else _MAX_TOKENS_PER_OUTPUT
        requests = [replace(request, tokens_per_report=interval) for request in requests]
        async with aclosing(self.stream(requests, params, share)) as parts:
            async for part in parts:
                share.take(_bytes_of(part), begun=True)
                outputs[part.index].extend(part)
        return outputs

    async def stream(
        self, requests: list[GenerateRequest], params: SamplingParams, share: Share
    ) -> AsyncGenerator[CompletionOutput]:
        """Yield the new part of any sample, as it comes. Closing the generator stops them all."""
        parts: asyncio.Queue[CompletionOutput | asyncio.Task[None]] = asyncio.Queue()

        async def run(index: int) -> None:
            async with aclosing(self._sample(index, requests[index], params)) as sample:
                async for part in sample:
                    share.take(_bytes_of(part), begun=True)
                    parts.put_nowait(part)
                    await asyncio.sleep(0)  # Outputs that have piled up would hold up the event loop.

        tasks: set[asyncio.Task[None]] = set()
        try:
            for index in range(len(requests)):
                tasks.add(task := asyncio.create_task(run(index)))
                task.add_done_callback(parts.put_nowait)
                await asyncio.sleep(0)  # Sending a thousand at once would hold up the event loop.
            while tasks:
                if isinstance(item := await parts.get(), CompletionOutput):
                    share.give_back(_bytes_of(item))
                    yield item
                else:
                    tasks.remove(item)
                    item.result()
        finally:
            await cancel_and_wait(tasks)

    async def _sample(
        self, index: int, request: GenerateRequest, params: SamplingParams
    ) -> AsyncGenerator[CompletionOutput]:
        """Run one request, and turn each output of the engine into text, up to any stop text."""
        tokenizer = self.prompts.model.tokenizer
        detokenizer = Detokenizer(tokenizer, params, tokenizer.anchor)
        num_generated = 0
        async with aclosing(self._engine.generate(request)) as outputs:
            async for output in outputs:
                part = CompletionOutput(index=index, logprobs=None if params.logprobs is None else [])
                top_logprobs = output.top_logprobs or ((),) * len(output.tokens)
                for token, logprob, top in zip(output.tokens, output.logprobs, top_logprobs, strict=True):
                    num_generated += 1
                    part.token_ids.append(token)
                    part.cumulative_logprob += logprob
                    if part.logprobs is not None:
                        part.logprobs.append(self._logprobs(token, logprob, top))
                    if token not in request.stop_tokens or params.include_stop_str_in_output:
                        part.text += detokenizer.add(token, may_stop=num_generated > params.min_tokens)
                    if detokenizer.stopped_at is not None:
                        yield replace(part, finish_reason="stop", stop_reason=detokenizer.stopped_at)
                        return
                if output.finish_reason:
                    part.text += detokenizer.flush()
                    part.finish_reason = "stop" if output.finish_reason == "stop" else "length"
                    part.stop_reason = token if token in (params.stop_token_ids or ()) else None
                yield part

    def _logprobs(self, token: int, logprob: float, top: tuple[tuple[int, float], ...]) -> dict[int, Logprob]:
        ranks = {other: rank for rank, (other, _) in enumerate(top, start=1)}
        text_of = self.prompts.model.tokenizer.token_text
        return {
            id: Logprob(value, ranks.get(id), text_of(id))
            for id, value in [(token, logprob), *top]
            if id == token or value > -math.inf
        }


def _reserve_memory(
    share: Share, prompts: list[Prompt], params: SamplingParams, stop_tokens: Sequence[int], banned: _Phrases
) -> None:
    """Take what the samples will hold from the memory budget. The first one's media are counted already."""
    # The detokenizer keeps every prefix of every stop text.
    share.take(sum(len(stop) * (len(stop) + _ENTRY_BYTES) for stop in params.stop or ()))
    token_lists = (stop_tokens, params.allowed_token_ids or (), params.logit_bias or (), *banned)
    num_listed_tokens = sum(map(len, token_lists))
    for prompt in prompts:
        share.take(params.n * (_SAMPLE_BYTES + TOKEN_BYTES * (prompt.positions + num_listed_tokens)))
        share.take((params.n - 1) * (MEDIA_COPIES - 1) * prompt.media_bytes)


def _check_a_token_is_left(params: SamplingParams, stop_tokens: Sequence[int], banned: _Phrases) -> None:
    """Refuse parameters under which some step could have no token to choose."""
    sometimes_banned = {phrase[-1] for phrase in banned}
    if params.min_tokens:
        sometimes_banned.update(stop_tokens)
    if params.allowed_token_ids and sometimes_banned.issuperset(params.allowed_token_ids):
        raise InvalidRequestError("bad_words or min_tokens can ban every allowed token", "allowed_token_ids")


def _bytes_of(part: CompletionOutput) -> int:
    """What an output takes from the memory budget."""
    return _ENTRY_BYTES * (len(part.token_ids) + sum(map(len, part.logprobs or ())))
