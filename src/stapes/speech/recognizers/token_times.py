"""Fitting a model's token times to the sound.

A model shows well where a word begins, but lets go of it before its end, and spills into pauses.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stapes.audio.chunking import STEP_SAMPLES, Span
from stapes.audio.recording import Samples
from stapes.speech.recognizers.base import Token
from stapes.speech.words import split_words


@dataclass(frozen=True)
class SoundPolicy:
    """What counts as part of a word. Lengths are in steps of 10 ms."""

    quiet_ratio: float = 1e-3  # a step with less than this share of the word's peak power is a pause
    # The detector lags behind a word's start, so this holds for ends only.
    min_speech_probability: float = 0.3
    max_inner_pause_steps: int = 50  # between the tokens of one word
    max_added_steps: int = 50  # what lies further on is more likely a word that the model left out
    # Speech that goes on for this long after a word was left out. The word takes none of it, because that
    # part would be lost when the rest is decoded.
    run_on_steps: int = 100


SOUND = SoundPolicy()


def fit_to_sound(tokens: Sequence[Token], samples: Samples, speech: Samples) -> list[Token]:
    """Move each word's start and end to its sound. Punctuation is left with no time of its own.

    The tokens must have spans. `speech` is the detector's probability at each step.
    """
    spans = [token.span for token in tokens if token.span]
    words = split_words([token.bytes for token in tokens])
    if not words:
        return list(tokens)
    num_steps = len(samples) // STEP_SAMPLES
    steps = samples[: num_steps * STEP_SAMPLES].reshape(num_steps, STEP_SAMPLES)
    power = np.einsum("ij,ij->i", steps, steps)
    cores = [
        _core(spans[_first_spoken(tokens, word.first, word.spoken_stop) : word.spoken_stop]) for word in words
    ]
    limits = [*(start for start, _ in cores[1:]), len(samples)]
    fitted: list[Span] = []
    for word, core, limit in zip(words, cores, limits, strict=True):
        start, stop = _sounding(core, limit, power, speech)
        own = [
            (min(max(a, start), stop), min(max(b, start), stop))
            for a, b in spans[word.first : word.spoken_stop]
        ]
        own[-1] = (own[-1][0], stop)
        fitted += [*own, *[(stop, stop)] * (word.stop - word.spoken_stop)]
    fitted += [(stop, stop)] * (len(tokens) - len(fitted))
    return [token._replace(span=span) for token, span in zip(tokens, fitted, strict=True)]


def _first_spoken(tokens: Sequence[Token], first: int, stop: int) -> int:
    """Pass over the tokens that open a word without being said, such as a space or a quotation mark."""
    for index in range(first, stop - 1):
        text = tokens[index].bytes.decode(errors="replace")
        if any(character.isalnum() or character == "\ufffd" for character in text):
            return index
    return stop - 1


def _core(spans: Sequence[Span]) -> Span:
    """Return where a word lies. If a long pause parts its tokens, that is the side which takes more time."""
    sides = [[spans[0]]]
    for span in spans[1:]:
        if span[0] - sides[-1][-1][1] > SOUND.max_inner_pause_steps * STEP_SAMPLES:
            sides.append([])
        sides[-1].append(span)
    longest = max(sides, key=lambda side: sum(stop - start for start, stop in side))
    return longest[0][0], longest[-1][1]


def _sounding(span: Span, limit: int, power: Samples, speech: Samples) -> Span:
    """Trim a pause off each end of the span, or extend it towards `limit` while the speech goes on."""
    first, last = span[0] // STEP_SAMPLES, span[1] // STEP_SAMPLES
    nearby = power[first : min(last + SOUND.max_added_steps, limit // STEP_SAMPLES)]
    if not len(nearby):
        return span
    is_sound = nearby >= SOUND.quiet_ratio * nearby[: max(last - first, 1)].max()
    start = max(span[0], (first + int(is_sound.argmax())) * STEP_SAMPLES)
    is_speech = speech[first : last + SOUND.run_on_steps] >= SOUND.min_speech_probability
    spoken = np.flatnonzero(is_sound & is_speech[: len(nearby)])
    runs_on = last + SOUND.run_on_steps <= limit // STEP_SAMPLES and is_speech[last - first :].all()
    if runs_on or not len(spoken):
        return start, max(start, span[1])
    if spoken[-1] == len(nearby) - 1 and last + SOUND.max_added_steps >= limit // STEP_SAMPLES:
        return start, limit
    return start, (first + int(spoken[-1]) + 1) * STEP_SAMPLES
