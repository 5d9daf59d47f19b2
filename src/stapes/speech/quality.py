"""Signs that a passage's text should not be trusted."""

import math
from statistics import fmean

from stapes.audio.chunking import STEP_SAMPLES, AudioChunk
from stapes.audio.recording import SAMPLE_RATE
from stapes.engine.decoder.repetition import repeating_tails
from stapes.speech.recognizers.base import Hypothesis

# These three are Whisper's own.
_LOW_LOGPROB = -1.0
_HIGH_COMPRESSION_RATIO = 2.4
_LIKELY_SILENCE = 0.6

_CONVINCING_LOGPROB = -0.5

# Some models give no probability of silence, and whisper-large-v3-turbo gives 1e-10 whatever it hears. Where
# the detector is unsure, whisper-base never gave less than 0.08.
_LEAST_REPORTED_SILENCE = 1e-6
# Of the phrases that turbo invented for noise, most began less likely than this, and few single words did.
_GUESSED_LOGPROB, _STOCK_PHRASE_TOKENS = math.log(0.25), 12
# Most of the noise that still gave text never reached this probability of speech, so more is asked there.
_WEAK_PROBABILITY, _WEAK_GUESSED_LOGPROB, _WEAK_PHRASE_TOKENS = 0.7, math.log(0.5), 24

# People rarely say the same thing four times over this many tokens, and nobody says it this fast.
_LONG_REPEAT_TOKENS = 32
_FASTEST_TOKENS_PER_SECOND = 8
_FASTEST_WORDS_PER_SECOND = 12
_DENSEST_TOKENS_PER_SECOND = 40
_RUSHED_WORDS = 8

# Music and noise pass the detector's threshold at times, but seldom get this high, or nearly so for long.
_CERTAIN_PROBABILITY, _FAINT_PROBABILITY = 0.97, 0.2
_HIGH_PROBABILITY, _HIGH_SECONDS = 0.95, 0.5

# Streams stay this many tokens behind, so that a retry can still take back a bad ending.
_HELD_TOKENS = 3
_RECENT_TOKENS = 6


def longest_repeat(excerpt: AudioChunk) -> int:
    """More tokens of one thing than the excerpt has time for."""
    return max(_LONG_REPEAT_TOKENS, round(excerpt.seconds * _FASTEST_TOKENS_PER_SECOND))


def most_tokens(samples: int) -> int:
    """More than so much audio can hold, even in a script that takes three tokens to a letter."""
    return _LONG_REPEAT_TOKENS + samples * _DENSEST_TOKENS_PER_SECOND // SAMPLE_RATE


def repeats(passage: Hypothesis) -> bool:
    """Which the speaker may well have done."""
    if passage.compression_ratio <= _HIGH_COMPRESSION_RATIO:
        return False
    # Three bytes to a letter compress that well without any repetition.
    triples = list(zip(*([word.text for word in passage.words[i:]] for i in range(3)), strict=False))
    return len(set(triples)) < 0.7 * len(triples)


def loops(passage: Hypothesis) -> bool:
    """Whether it repeats itself more than the audio can account for."""
    if passage.finish == "repetition":
        return True
    return repeats(passage) and (passage.finish == "length" or is_rushed(passage))


def is_rushed(passage: Hypothesis) -> bool:
    starts = [passage.times[word.first] for word in passage.words] if passage.times else []
    shortest = _RUSHED_WORDS * SAMPLE_RATE / _FASTEST_WORDS_PER_SECOND
    return any(end - start < shortest for start, end in zip(starts, starts[_RUSHED_WORDS:], strict=False))


def words_before_loop(passage: Hypothesis) -> int:
    """How many words a looping passage has up to the end of the first round."""
    texts = [word.text.strip() for word in passage.words]
    # The first word from which the text mostly says what it has said before.
    seen: set[tuple[str, ...]] = set()
    old = []
    for triple in zip(texts, texts[1:], texts[2:], strict=False):
        old.append(triple in seen)
        seen.add(triple)
    return next((i for i in range(len(old)) if old[i] and fmean(old[i : i + 12]) > 0.7), len(texts) - 1)


def is_unsure(logprobs: list[float]) -> bool:
    return bool(logprobs) and fmean(logprobs) < _LOW_LOGPROB


def is_doubtful(passage: Hypothesis) -> bool:
    return is_unsure(passage.logprobs) or loops(passage)


def remaining_doubt(passage: Hypothesis) -> str | None:
    """What to say of a passage that is kept."""
    if not passage.words:
        return None
    if is_unsure(passage.logprobs):
        return "the model was unsure of its words"
    if repeats(passage):
        return "the text repeats itself; check that the speaker did"
    if is_rushed(passage):
        return "some words come faster than speech, so they may be invented"
    if passage.excerpt.speech().max() < _FAINT_PROBABILITY:
        return "no speech was detected here, so the words may be invented"
    return None


def earns_its_place(found: Hypothesis, original: Hypothesis) -> bool:
    """What the model passed over once is often a murmur or a laugh, for which it would invent words."""
    lowest = max(min(_CONVINCING_LOGPROB, original.avg_logprob), _LOW_LOGPROB)
    return bool(found.words) and not loops(found) and found.avg_logprob >= lowest


def has_clear_speech(excerpt: AudioChunk) -> bool:
    speech = excerpt.speech()
    high_seconds = int((speech >= _HIGH_PROBABILITY).sum()) * STEP_SAMPLES / SAMPLE_RATE
    return high_seconds >= _HIGH_SECONDS or float(speech.max()) >= _CERTAIN_PROBABILITY


def says_no_speech(passage: Hypothesis) -> bool:
    return passage.no_speech > _LIKELY_SILENCE


def is_noise(passage: Hypothesis, *, filtered: bool) -> bool:
    """Whether the model, too, doubts that there is speech in an excerpt where none is clear."""
    doubtful = is_doubtful(passage)
    if passage.no_speech > _LEAST_REPORTED_SILENCE:
        silent = says_no_speech(passage)
    else:
        silent = _looks_invented(passage)
    return (doubtful or silent or not passage.words) if filtered else (doubtful and silent)


def _looks_invented(passage: Hypothesis) -> bool:
    """Whether the text is what a model writes for noise when it has no way to report silence.

    That is a few signs, or a stock phrase whose first token is a guess. The rest of the phrase follows with
    certainty, which hides the guess in the mean log probability.
    """
    if not any(character.isalnum() for word in passage.words for character in word.text):
        return True
    if passage.excerpt.speech().max() < _WEAK_PROBABILITY:
        return len(passage.tokens) <= _WEAK_PHRASE_TOKENS and passage.logprobs[0] < _WEAK_GUESSED_LOGPROB
    return len(passage.tokens) <= _STOCK_PHRASE_TOKENS and passage.logprobs[0] < _GUESSED_LOGPROB


def trusted_length(tokens: list[int], logprobs: list[float]) -> int:
    """How many tokens of an unfinished passage may be delivered."""
    if is_unsure(logprobs) or is_unsure(logprobs[-_RECENT_TOKENS:]):
        return 0
    repeated = max((length - period for period, length in repeating_tails(tokens)), default=0)
    return max(len(tokens) - max(_HELD_TOKENS, repeated), 0)
