"""Whether a passage's words account for all of its speech, and where its audio can be cut."""

import re
from dataclasses import dataclass

from stapes.audio.chunking import best_pause
from stapes.audio.recording import SAMPLE_RATE
from stapes.speech.recognizers.base import Hypothesis
from stapes.speech.words import TokenWord, ends_sentence

# Speech beyond what the words need. Less may be a hesitation, a laugh or an error in the times.
_SHORTEST_GAP_SECONDS = 1.0
# The longest that saying a word takes: this, and more for each byte and each digit.
_WORD_SECONDS, _BYTE_SECONDS, _DIGIT_SECONDS = 0.4, 0.1, 0.4
_NEIGHBOURS = 3
_SQUEEZED_SAMPLES = SAMPLE_RATE // 20
# Times are looser than pauses are, so a cut is moved to the quietest point within this.
_LEEWAY_SAMPLES = SAMPLE_RATE // 8


@dataclass(frozen=True)
class Gap:
    """Speech between two positions that has no words, or too few."""

    start: int
    stop: int
    # The words before it, and the first after it. Any between are stretched over it.
    words_before: int
    next_word: int


def find_gaps(passage: Hypothesis, fixed_words: int, *, in_order: bool) -> list[Gap]:
    """No gap is widened to take in the first `fixed_words`.

    A translation's words are not `in_order` with the speech, so only an early stop can be told.
    """
    words, times, end = passage.words, passage.times, passage.excerpt.num_samples
    if not words:
        return [Gap(0, end, 0, 0)] if passage.speech_seconds(0, end) > _SHORTEST_GAP_SECONDS else []
    if not times:
        return []
    if not in_order:
        stopped_early = passage.speech_seconds(times[-1], end) > _SHORTEST_GAP_SECONDS
        return [Gap(position_after(passage, len(words)), end, len(words), len(words))] * stopped_early
    starts = [*(times[word.first] for word in words), end]
    gaps: list[Gap] = []
    for index, word in enumerate(words):
        own, longest = passage.speech_seconds(starts[index], times[word.spoken_stop]), _longest_seconds(word)
        if (
            passage.speech_seconds(starts[index], starts[index + 1]) - min(own, longest)
            <= _SHORTEST_GAP_SECONDS
        ):
            continue
        before, after = (index + 1, index + 1) if own <= longest else _neighbours(words, index, fixed_words)
        # Words that were given no time may belong in the gap.
        while before > fixed_words and _is_squeezed(passage, before - 1):
            before -= 1
        while after < len(words) and _is_squeezed(passage, after):
            after += 1
        if gaps and before <= gaps[-1].next_word:
            earlier = gaps.pop()
            before, after = min(before, earlier.words_before), max(after, earlier.next_word)
        stop = end if after == len(words) else _nearest_pause(passage, starts[after])
        gaps.append(Gap(position_after(passage, before), stop, before, after))
    return gaps


def _neighbours(words: list[TokenWord], index: int, fixed_words: int) -> tuple[int, int]:
    """A stretched word may lie at either end of its gap, and the words beside it may be misplaced too."""
    first, stop = index, index + 1
    while first > max(index - _NEIGHBOURS, fixed_words) and not ends_sentence(words[first - 1].text):
        first -= 1
    while stop < min(index + 1 + _NEIGHBOURS, len(words)) and not ends_sentence(words[stop - 1].text):
        stop += 1
    return first, stop


def _is_squeezed(passage: Hypothesis, index: int) -> bool:
    word = passage.words[index]
    return passage.times[word.spoken_stop] - passage.times[word.first] < _SQUEEZED_SAMPLES


def _longest_seconds(word: TokenWord) -> float:
    digits = sum(map(str.isdigit, word.text))
    return _WORD_SECONDS + _BYTE_SECONDS * len(word.text.strip().encode()) + _DIGIT_SECONDS * digits


def splits_a_word(before: Hypothesis, after: Hypothesis) -> bool:
    """Whether the cut between two passages fell inside a word, so that both have it."""
    if not (before.words and after.words and before.times and after.times):
        return False
    last, first = before.words[-1], after.words[0]
    if re.sub(r"\W", "", last.text).lower() != re.sub(r"\W", "", first.text).lower():
        return False
    samples = before.excerpt.num_samples - before.times[last.first] + after.times[first.spoken_stop]
    in_speech = before.is_speech[-1] and after.is_speech[0]
    return bool(in_speech and samples < _longest_seconds(first) * SAMPLE_RATE)


def position_after(passage: Hypothesis, words: int) -> int:
    """Where to cut the excerpt, so that just the first `words` lie before the cut. 0 if that is unknown."""
    if words < 1 or not passage.times:
        return 0
    word = passage.words[words - 1]
    # After punctuation there is a pause to be found, even if the word was timed as ending early.
    leeway = _LEEWAY_SAMPLES * (4 if word.spoken_stop < word.stop else 1)
    return _nearest_pause(passage, passage.times[word.spoken_stop], leeway)


def _nearest_pause(passage: Hypothesis, position: int, leeway_after: int = _LEEWAY_SAMPLES) -> int:
    latest = min(position + leeway_after, passage.excerpt.num_samples)
    return best_pause(passage.excerpt, max(position - _LEEWAY_SAMPLES, 0), latest)
