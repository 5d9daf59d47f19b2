"""The recognizer of models that take no prompt and give tokens frame by frame: Parakeet's TDT and CTC."""

from contextlib import aclosing
from itertools import accumulate, pairwise

from stapes.audio.chunking import AudioChunk, Span
from stapes.engine.client.async_engine import AsyncEngine
from stapes.engine.messages import AudioRequest, EngineOutput
from stapes.errors import InvalidRequestError
from stapes.models.interfaces import TransducerFamily
from stapes.models.prompt import Audio
from stapes.speech.options import TranscriptionOptions
from stapes.speech.recognizers.base import (
    Capabilities,
    Group,
    Hypothesis,
    LanguageScores,
    NoPrompt,
    OnPartial,
    RecognizeRequest,
    Token,
)
from stapes.speech.recognizers.boosts import TRANSDUCER_BONUS, Booster
from stapes.speech.recognizers.level import levelled_samples
from stapes.speech.recognizers.splice import tokens_after
from stapes.speech.recognizers.token_times import fit_to_sound


class TransducerRecognizer:
    """Turns a `RecognizeRequest` into an `AudioRequest`, and the engine's one output into a `Hypothesis`."""

    def __init__(self, engine: AsyncEngine, family: TransducerFamily) -> None:
        self._engine = engine
        self._family = family
        self._token_bytes, self._languages = family.token_bytes, family.languages
        self._booster = Booster(
            family.encode, self._token_bytes.__getitem__, family.vocab_size, TRANSDUCER_BONUS
        )
        self.capabilities = Capabilities(
            max_window_samples=family.window_samples,
            hotwords=True,
            priorities=engine.has_priorities,
            guesses_ahead=False,
            default_language=self._languages[0] if self._languages and len(self._languages) == 1 else None,
        )

    @property
    def max_concurrency(self) -> int:
        return self._engine.info.max_concurrency

    @property
    def full_batch_size(self) -> int:
        return self._engine.info.target_concurrency

    def validate(self, options: TranscriptionOptions) -> list[str]:
        if options.priority:
            self._engine.check_priority(options.priority)
        for language in options.languages:
            if self._languages is not None and language not in self._languages:
                message = (
                    f"this model has no language {language[:40]!r}; it knows {', '.join(self._languages)}"
                )
                raise InvalidRequestError(message, param="language")
        if len(options.languages) > 1:
            return ["languages has no effect: this model writes each language as it hears it"]
        return []

    def prompt_builder(self, options: TranscriptionOptions) -> NoPrompt:
        return NoPrompt(*self._booster.boosts(options.hotwords))

    def can_fold(self, chunk: AudioChunk) -> bool:
        return False

    async def detect_language(
        self, chunk: AudioChunk, candidates: tuple[str, ...], group: Group
    ) -> LanguageScores:
        return {}  # The model does not say which language it hears.

    async def recognize(self, request: RecognizeRequest, on_partial: OnPartial | None = None) -> Hypothesis:
        samples = levelled_samples(request.chunk)
        message = AudioRequest(
            Audio(samples.tobytes()),
            max_tokens=request.max_tokens,
            boosts=request.context.boosts,
            group=request.group.id,
            priority=request.group.priority,
        )
        async with aclosing(self._engine.generate(message)) as outputs:
            [output] = [output async for output in outputs]
        spans = _shifted_spans(output, len(samples))
        fresh = [
            Token(token, self._token_bytes[token], logprob, span, special=not self._token_bytes[token])
            for token, logprob, span in zip(output.tokens, output.logprobs, spans, strict=True)
        ]
        fresh = fit_to_sound(fresh, samples, request.chunk.speech())
        tokens = [*request.prefix, *tokens_after(request.prefix, fresh)]
        kept = tokens[: request.max_tokens]
        return Hypothesis.for_request(
            request,
            kept,
            finish_reason=output.finish_reason if len(kept) == len(tokens) else "length",
            prompt_tokens=self._family.encoder_rows(len(samples)),
        )


def _shifted_spans(output: EngineOutput, latest: int) -> list[Span]:
    """Move each token from its row to its sound, keeping all in order and within the clip."""
    shifts = output.shifts or [0] * len(output.spans)
    moved = [(start + shift, stop + shift) for (start, stop), shift in zip(output.spans, shifts, strict=True)]
    _, *starts = accumulate((min(start, latest) for start, _ in moved), max, initial=0)
    return [
        (start, max(start, min(stop, limit)))
        for (_, stop), (start, limit) in zip(moved, pairwise([*starts, latest]), strict=True)
    ]
