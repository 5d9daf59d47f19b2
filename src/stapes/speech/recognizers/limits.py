"""What holds for every recognizer: options beyond its capabilities are refused, and its load is bounded."""

from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import fields
from functools import cached_property

from stapes.audio.chunking import AudioChunk
from stapes.errors import InvalidRequestError
from stapes.speech.options import TranscriptionOptions
from stapes.speech.recognizers.base import (
    Capabilities,
    Group,
    Hypothesis,
    LanguageScores,
    OnPartial,
    PromptBuilder,
    Recognizer,
    RecognizeRequest,
)
from stapes.utils.languages import LANGUAGE_NAMES
from stapes.utils.priority import PrioritySemaphore

# For each request that can run, one more may wait in the engine, so that a free slot is filled at once.
_REQUESTS_PER_SLOT = 2
# At temperature 0 these change nothing for any model, and clients send them unasked.
_ONLY_FOR_DRAWS = ("seed", "top_p", "top_k", "min_p")


def refuse_unsupported(capabilities: Capabilities, options: TranscriptionOptions) -> None:
    """Raise InvalidRequestError for the first option that needs a capability which the model lacks."""
    if not options.itn and not capabilities.itn:
        raise InvalidRequestError("this model has no way to turn itn off", param="itn")
    if options.task == "translate" and not capabilities.translation:
        raise InvalidRequestError("this model cannot translate", param="task")
    if options.beam_size > 1 and not capabilities.beams:
        raise InvalidRequestError("this model has no beam search, so beam_size must be 1", param="beam_size")
    if options.hotwords and not capabilities.hotwords:
        raise InvalidRequestError("this model cannot honour hotwords", param="hotwords")
    if not capabilities.prompts:
        for name in ("prompt", "condition_on_previous_text"):
            if getattr(options, name):
                raise InvalidRequestError(f"this model takes no prompt, so it cannot honour {name}", name)
    if not capabilities.sampling:
        for field in fields(options.sampling):
            if getattr(options.sampling, field.name) != field.default and field.name not in _ONLY_FOR_DRAWS:
                message = f"this model does not sample, so it cannot honour {field.name}"
                raise InvalidRequestError(message, param=field.name)


def known_languages(recognizer: Recognizer) -> tuple[str, ...]:
    """The codes that the model accepts without a warning about them. Its engine need not be running."""
    usual_warnings, known = recognizer.validate(TranscriptionOptions()), []
    for code in LANGUAGE_NAMES:
        with suppress(InvalidRequestError):
            if recognizer.validate(TranscriptionOptions(languages=(code,))) == usual_warnings:
                known.append(code)
    return tuple(known)


class BoundedRecognizer:
    """A recognizer that passes on only so many requests at once. The others wait, by priority.

    A chunk's samples are read only once its request is passed on, so this bounds the audio in memory.
    """

    def __init__(self, inner: Recognizer) -> None:
        self._inner = inner
        self.capabilities = inner.capabilities

    @property
    def max_requests(self) -> int:
        return _REQUESTS_PER_SLOT * self.max_concurrency

    @cached_property
    def _semaphore(self) -> PrioritySemaphore:
        # Made at first use, since the size is not known until the model has loaded.
        return PrioritySemaphore(self.max_requests)

    def _turn(self, group: Group) -> AbstractAsyncContextManager[None]:
        return self._semaphore.held(group.priority if self.capabilities.priorities else 0)

    @property
    def max_concurrency(self) -> int:
        return self._inner.max_concurrency

    @property
    def full_batch_size(self) -> int:
        return self._inner.full_batch_size

    def validate(self, options: TranscriptionOptions) -> list[str]:
        return self._inner.validate(options)

    def prompt_builder(self, options: TranscriptionOptions) -> PromptBuilder:
        return self._inner.prompt_builder(options)

    def can_fold(self, chunk: AudioChunk) -> bool:
        return self._inner.can_fold(chunk)

    async def detect_language(
        self, chunk: AudioChunk, candidates: tuple[str, ...], group: Group
    ) -> LanguageScores:
        async with self._turn(group):
            return await self._inner.detect_language(chunk, candidates, group)

    async def recognize(self, request: RecognizeRequest, on_partial: OnPartial | None = None) -> Hypothesis:
        async with self._turn(request.group):
            return await self._inner.recognize(request, on_partial)
