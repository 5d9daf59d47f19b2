"""Pure functions that say how far the text of a hypothesis can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from stapes.audio.chunking import STEP_SAMPLES, AudioChunk
from stapes.audio.recording import SAMPLE_RATE
from stapes.speech.recognizers.base import Hypothesis
from stapes.utils.repetition import repeating_tails


@dataclass(frozen=True)
class ConfidencePolicy:
    """How sure the model must be. A log probability is the mean over a text's tokens."""

    unsure_logprob: float = -1.0  # Whisper's own `logprob_threshold`
    # Asked of text for a gap, which is often a murmur or a laugh, unless the text around it is less sure.
    convincing_logprob: float = -0.5
    # Less will do for a sentence that the model is this sure is speech. Distant talk gives 0.1 to 0.6.
    sentence_no_speech_prob: float = 0.1


@dataclass(frozen=True)
class LoopPolicy:
    """How a model's loop is told from a speaker who repeats something."""

    max_compression_ratio: float = 2.4  # Whisper's own `compression_ratio_threshold`
    # Text repeats itself if fewer than this share of its word triples are distinct. Compression alone is no
    # proof, since scripts with three bytes to a letter compress that well without any repetition.
    min_distinct_share: float = 0.7
    # A loop begins where more than this share of the next so many triples have been said before.
    onset_share: float = 0.7
    onset_triples: int = 12
    # Nobody keeps up this rate over so many words.
    max_words_per_second: int = 12
    rushed_words: int = 8


@dataclass(frozen=True)
class SpeechPolicy:
    """Bounds on the speech detector's probability.

    Music and noise pass its threshold at times, but seldom reach `certain`, or stay at `high` for long.
    """

    certain: float = 0.97
    high: float = 0.95
    high_seconds: float = 0.5
    sentence_seconds: float = 1.0  # a murmur or a laugh has less speech
    weak: float = 0.7  # most of the noise that still gave text never reached this
    faint: float = 0.2  # words for audio that never reaches this get a warning


@dataclass(frozen=True)
class SilencePolicy:
    """How a model shows that it heard no speech. docs/transcription.md has the measurements."""

    no_speech_prob: float = 0.6  # Whisper's own `no_speech_threshold`
    # Under this, the model counts as unable to report silence: whisper-large-v3-turbo gives 1e-10 whatever
    # it hears, while whisper-base never gave less than 0.08 where the detector was unsure.
    min_reported_prob: float = 1e-6
    # Such a model writes a stock phrase instead. Most of turbo's were this short and began less likely than
    # this, and few real single words did.
    stock_phrase_tokens: int = 12
    guessed_logprob: float = math.log(0.25)
    # The same where the detector's probability stays weak, and noise is likelier.
    weak_stock_phrase_tokens: int = 24
    weak_guessed_logprob: float = math.log(0.5)


@dataclass(frozen=True)
class StreamPolicy:
    """How far a stream stays behind the model, in tokens. What has been sent cannot be taken back."""

    held_tokens: int = 3  # so that a retry can still replace a bad ending
    doubtful_logprob: float = -1.0  # from the first token under this, the text waits until it has been judged


CONFIDENCE = ConfidencePolicy()
LOOPS = LoopPolicy()
SPEECH = SpeechPolicy()
SILENCE = SilencePolicy()
STREAM = StreamPolicy()


def is_unsure(logprobs: Sequence[float]) -> bool:
    return bool(logprobs) and fmean(logprobs) < CONFIDENCE.unsure_logprob


def is_doubtful(hypothesis: Hypothesis) -> bool:
    """Say whether the text is unsure or loops, and so deserves a retry."""
    return is_unsure(hypothesis.logprobs) or loops(hypothesis)


def loops(hypothesis: Hypothesis) -> bool:
    """Say whether the text repeats itself more than the audio can account for."""
    if hypothesis.finish_reason == "repetition":
        return True
    return repeats(hypothesis) and (hypothesis.finish_reason == "length" or is_rushed(hypothesis))


def repeats(hypothesis: Hypothesis) -> bool:
    """Say whether the text repeats itself, which the speaker may well have done."""
    if hypothesis.compression_ratio <= LOOPS.max_compression_ratio:
        return False
    triples = _triples([word.text for word in hypothesis.words])
    return len(set(triples)) < LOOPS.min_distinct_share * len(triples)


def is_rushed(hypothesis: Hypothesis) -> bool:
    """Say whether some words come faster than anyone speaks."""
    if not hypothesis.timed:
        return False
    starts = [hypothesis.word_start(word) for word in hypothesis.words]
    min_samples = LOOPS.rushed_words * SAMPLE_RATE / LOOPS.max_words_per_second
    runs = zip(starts, starts[LOOPS.rushed_words :], strict=False)
    return any(last - first < min_samples for first, last in runs)


def words_before_loop(hypothesis: Hypothesis) -> int:
    """Count the words of a looping text up to the end of the loop's first round."""
    texts = [word.text.strip() for word in hypothesis.words]
    seen: set[tuple[str, str, str]] = set()
    said_before = []
    for triple in _triples(texts):
        said_before.append(triple in seen)
        seen.add(triple)
    for index, is_repeat in enumerate(said_before):
        following = said_before[index : index + LOOPS.onset_triples]
        if is_repeat and following.count(True) / len(following) > LOOPS.onset_share:
            return index
    return len(texts) - 1


def _triples(texts: list[str]) -> list[tuple[str, str, str]]:
    return list(zip(texts, texts[1:], texts[2:], strict=False))


def warning_for(hypothesis: Hypothesis) -> str | None:
    """Return the doubt that remains about text that is kept, if any."""
    if not hypothesis.words:
        return None
    if is_unsure(hypothesis.logprobs):
        return "the model was unsure of its words"
    if repeats(hypothesis):
        return "the text repeats itself; check that the speaker did"
    if is_rushed(hypothesis):
        return "some words come faster than speech, so they may be invented"
    if hypothesis.chunk.speech().max() < SPEECH.faint:
        return "no speech was detected here, so the words may be invented"
    return None


def should_accept_gap_text(retry: Hypothesis, original: Hypothesis, *, translated: bool) -> bool:
    """Accept text for a gap in `original` only if it is confident, does not loop and is no recital.

    Such gaps are often murmurs or laughter, for which the model invents words or rushes through its prompt.
    """
    if not retry.words or loops(retry) or (retry.had_context and is_rushed(retry)):
        return False
    min_logprob = max(min(CONFIDENCE.convincing_logprob, original.avg_logprob), CONFIDENCE.unsure_logprob)
    if is_sentence(retry.chunk) and retry.no_speech_prob < CONFIDENCE.sentence_no_speech_prob:
        # A translation has many right wordings, so even a good one may be unlikely. It is kept, with a
        # warning.
        return translated or retry.avg_logprob >= CONFIDENCE.unsure_logprob
    return retry.avg_logprob >= min_logprob


def is_sentence(chunk: AudioChunk) -> bool:
    """Say whether the chunk has as much clear speech as a sentence, and so is no murmur."""
    return has_clear_speech(chunk) and chunk.speech_seconds(0, chunk.num_samples) >= SPEECH.sentence_seconds


def has_clear_speech(chunk: AudioChunk) -> bool:
    """Say whether the detector is so sure of speech that no text for the chunk is taken for noise."""
    speech = chunk.speech()
    high_seconds = int(np.count_nonzero(speech >= SPEECH.high)) * STEP_SAMPLES / SAMPLE_RATE
    return high_seconds >= SPEECH.high_seconds or float(speech.max()) >= SPEECH.certain


def says_no_speech(hypothesis: Hypothesis) -> bool:
    return hypothesis.no_speech_prob > SILENCE.no_speech_prob


def is_noise(hypothesis: Hypothesis, *, vad_filter: bool) -> bool:
    """Say whether the model, too, doubts that there is speech in a chunk where none is clear.

    A caller who turned `vad_filter` off wants doubtful audio heard, so then both signs are needed.
    """
    reports_silence = hypothesis.no_speech_prob > SILENCE.min_reported_prob
    silent = says_no_speech(hypothesis) if reports_silence else _looks_invented(hypothesis)
    if vad_filter:
        return silent or is_doubtful(hypothesis) or not hypothesis.words
    return silent and is_doubtful(hypothesis)


def _looks_invented(hypothesis: Hypothesis) -> bool:
    """Say whether the text is what a model writes for noise when it has no way to report silence.

    That is a few signs, or a stock phrase whose first token is a guess. The rest of the phrase follows with
    certainty, which hides the guess in the mean log probability.
    """
    if not any(character.isalnum() for word in hypothesis.words for character in word.text):
        return True
    length, first_logprob = len(hypothesis.tokens), hypothesis.logprobs[0]
    if hypothesis.chunk.speech().max() < SPEECH.weak:
        return length <= SILENCE.weak_stock_phrase_tokens and first_logprob < SILENCE.weak_guessed_logprob
    return length <= SILENCE.stock_phrase_tokens and first_logprob < SILENCE.guessed_logprob


def num_trusted_tokens(partial: Hypothesis) -> int:
    """Count the tokens of an unfinished text that may be streamed: those before any doubt or loop."""
    doubtful = (index for index, logprob in enumerate(partial.logprobs) if logprob < STREAM.doubtful_logprob)
    repeated = max((length - period for period, length in repeating_tails(partial.token_ids)), default=0)
    end = next(doubtful, len(partial.tokens))
    return max(min(end - STREAM.held_tokens, len(partial.tokens) - repeated), 0)
