"""Pure functions that say when a chunk is decoded again, in which way, and which text is kept."""

from collections.abc import Sequence
from dataclasses import dataclass

from stapes.speech import quality
from stapes.speech.options import TranscriptionOptions
from stapes.speech.recognizers.base import Hypothesis


@dataclass(frozen=True)
class FallbackPolicy:
    temperatures: tuple[float, ...] = (0.2, 0.4, 0.6, 0.8, 1.0)  # Whisper's own
    # Above this, draws can break a loop but cannot give likelier text. They go without the context, which
    # is often what caused the loop.
    max_mild_temperature: float = 0.5
    # Per window. These bound what one hopeless window can cost: the retries of doubtful text, and the times
    # that decoding resumes after a loop or in a gap. Resuming after the token limit always gains ground, so
    # it is not counted.
    max_retries: int = 10
    max_resumptions: int = 6


FALLBACK = FallbackPolicy()


@dataclass(frozen=True, kw_only=True)
class Retry:
    fold: bool
    temperature: float
    # It is made only if every attempt so far has looped, and without the prompt context.
    only_for_loops: bool = False


def reached_callers_limit(hypothesis: Hypothesis, options: TranscriptionOptions) -> bool:
    return hypothesis.finish_reason == "length" and hypothesis.num_generated == options.max_completion_tokens


def needs_retry(first: Hypothesis, options: TranscriptionOptions, *, folded: bool) -> bool:
    """Say whether the first text is doubtful, or ran on to the model's limit in a folded window."""
    ran_on = first.finish_reason == "length" and not reached_callers_limit(first, options)
    return quality.is_doubtful(first) or (ran_on and folded)


def retry_ladder(options: TranscriptionOptions, *, folded: bool, can_sample: bool) -> list[Retry]:
    """List the retries in order: at full size, then at higher and higher temperatures."""
    requested = options.sampling.temperature
    ladder = []
    if folded:  # Folding is approximate, so the first retry uses the exact model.
        ladder.append(Retry(fold=False, temperature=requested))
    if options.fallback and can_sample:
        for temperature in FALLBACK.temperatures:
            if temperature > requested:
                is_drastic = temperature > FALLBACK.max_mild_temperature
                ladder.append(Retry(fold=folded, temperature=temperature, only_for_loops=is_drastic))
    return ladder


def is_worth_trying(retry: Retry, attempts: Sequence[Hypothesis]) -> bool:
    return not retry.only_for_loops or all(map(quality.loops, attempts))


def least_doubtful(attempts: Sequence[Hypothesis], streamed: tuple[int, ...]) -> Hypothesis:
    """Choose the likeliest text that does not loop, among those that begin with the `streamed` ids."""
    fitting = [attempt for attempt in attempts if attempt.token_ids[: len(streamed)] == streamed]
    without_loop = [attempt for attempt in fitting if not quality.loops(attempt)]
    return max(without_loop or fitting, key=lambda attempt: attempt.avg_logprob)
