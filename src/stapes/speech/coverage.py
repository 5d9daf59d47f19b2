"""Pure functions that find speech which has no words, and the places where a chunk can be cut."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from stapes.audio.chunking import AudioChunk, Span, best_pause, speech_stretches
from stapes.audio.recording import SAMPLE_RATE
from stapes.speech.recognizers.base import Hypothesis
from stapes.speech.words import TokenWord, ends_sentence, letters_of


@dataclass(frozen=True)
class GapPolicy:
    """When speech counts as having no words."""

    # Speech beyond what the words need. Less may be a hesitation, a laugh or an error in the times.
    min_gap_seconds: float = 1.0
    # The longest that saying a word takes: a base, and more for each byte and each digit.
    word_seconds: float = 0.4
    byte_seconds: float = 0.1
    digit_seconds: float = 0.4
    # The words on each side of a stretched one that are decoded again with it, as they may be misplaced too.
    neighbour_words: int = 3
    # A shorter word was given no real time, so it may belong in a gap beside it.
    squeezed_samples: int = SAMPLE_RATE // 20
    # Attention often places a word or two at the start of speech that was left out, this far from their own.
    stray_words: int = 2
    stray_samples: int = SAMPLE_RATE * 3 // 10
    # A gap over this share of its chunk is decoded in halves, since whole it would give the same again.
    whole_share: float = 0.9
    # A translation is judged between pauses this long. Its words there must be able to fill this share of the
    # speech, and the last may end this early, since languages differ in the order of their words.
    sentence_pause_samples: int = SAMPLE_RATE * 2 // 5
    min_translated_share: float = 0.6
    early_stop_seconds: float = 2.5


@dataclass(frozen=True)
class CutPolicy:
    """Where a chunk may be cut, in samples."""

    # Times are looser than pauses are, so a cut moves to the quietest point within this.
    leeway: int = SAMPLE_RATE // 8
    # After punctuation there is a pause to be found, even if the word was timed as ending early.
    leeway_after_punctuation: int = SAMPLE_RATE // 2
    # The rest trade a few more requests against a word that is lost.
    min_part: int = SAMPLE_RATE // 2  # a cut nearer to the start gains no ground
    min_speech: int = SAMPLE_RATE // 10  # audio with no more speech than this counts as quiet
    min_to_halve: int = 4 * SAMPLE_RATE


GAPS = GapPolicy()
CUTS = CutPolicy()


@dataclass(frozen=True)
class Gap:
    """Speech between two positions that has no words, or too few."""

    start: int
    stop: int
    # The number of words before it, and the index of the first after it. Any between are stretched over it.
    words_before: int
    next_word: int
    # If it is set, the words between were merely drawn to the gap's start, and stay unless its text has them.
    # They then go on this side of it.
    strays_go: Literal["before", "after"] | None = None


def find_gaps(hypothesis: Hypothesis, fixed_words: int, *, in_order: bool) -> list[Gap]:
    """Find the speech that the words do not account for. No gap is widened into the first `fixed_words`.

    A translation's words are not `in_order` with the speech, so there only whole stretches count.
    """
    words, chunk = hypothesis.words, hypothesis.chunk
    end = chunk.num_samples
    if not words:
        return [Gap(0, end, 0, 0)] if chunk.speech_seconds(0, end) > GAPS.min_gap_seconds else []
    if not hypothesis.timed:
        return []
    if not in_order:
        return _stretches_without_words(hypothesis, fixed_words)

    starts = [*map(hypothesis.word_start, words), end]
    gaps: list[Gap] = []
    if not fixed_words and chunk.speech_seconds(0, starts[0]) > GAPS.min_gap_seconds:
        gaps.append(Gap(0, _pause_before(hypothesis, 0, 0), 0, 0))
    for index, word in enumerate(words):
        spoken = chunk.speech_seconds(starts[index], hypothesis.word_end(word))
        needed = _max_seconds(word)
        # A number is timed as ending early if it is said in several words, as in "five zero zero".
        if not any(map(str.isdigit, word.text)):
            needed = min(spoken, needed)
        if chunk.speech_seconds(starts[index], starts[index + 1]) - needed <= GAPS.min_gap_seconds:
            continue
        if spoken > needed:  # The word itself is stretched over the gap.
            before, after = _with_neighbours(words, index, fixed_words)
        else:
            before = after = index + 1
        while before > fixed_words and _is_squeezed(hypothesis, words[before - 1]):
            before -= 1
        while after < len(words) and _is_squeezed(hypothesis, words[after]):
            after += 1
        if gaps and before <= gaps[-1].next_word:
            earlier = gaps.pop()
            before, after = min(before, earlier.words_before), max(after, earlier.next_word)
        earliest = max(fixed_words, gaps[-1].next_word if gaps else 0)
        first_stray = _first_stray(hypothesis, before, earliest) if before == after else None
        before = before if first_stray is None else first_stray
        start = max(position_after(hypothesis, before), gaps[-1].stop if gaps else 0)
        stop = end if after == len(words) else _pause_before(hypothesis, after, start)
        gaps.append(
            Gap(start, stop, before, after, None if first_stray is None else _side(words, before, after))
        )
    return gaps


def _first_stray(hypothesis: Hypothesis, stop: int, earliest: int) -> int | None:
    """If the last few words before `stop` stand apart from those before them, return the first."""
    words = hypothesis.words
    for first in reversed(range(max(stop - GAPS.stray_words, earliest), stop)):
        if not first:
            return first
        if hypothesis.word_start(words[first]) - hypothesis.word_end(words[first - 1]) >= GAPS.stray_samples:
            return first
    return None


def _side(words: Sequence[TokenWord], first: int, stop: int) -> Literal["before", "after"]:
    """Say on which side of a gap its stray words belong: after it, if they begin the next sentence."""
    begins_sentence = not first or ends_sentence(words[first - 1].text)
    goes_on = stop < len(words) and not ends_sentence(words[stop - 1].text)
    # Chinese and Japanese often come without punctuation, and there the next text's opening is the likelier.
    is_unpunctuated = not any(word.has_punctuation_after for word in words)
    return "after" if goes_on and (begins_sentence or is_unpunctuated) else "before"


def keeping_strays(hypothesis: Hypothesis, gap: Gap, fill: Sequence[TokenWord]) -> Gap:
    """Narrow the gap so that it replaces none of its stray words, unless its text `fill` begins with them."""
    strays = hypothesis.words[gap.words_before : gap.next_word]
    opening = {letters_of(word.text) for word in fill[: len(strays) + 1]}
    if gap.strays_go is None or any(letters_of(word.text) in opening for word in strays):
        return gap
    place = gap.words_before if gap.strays_go == "after" else gap.next_word
    return Gap(gap.start, gap.stop, place, place)


def _stretches_without_words(hypothesis: Hypothesis, fixed_words: int) -> list[Gap]:
    """Find the stretches of speech between pauses that have far too little text."""
    chunk, words = hypothesis.chunk, hypothesis.words
    starts = [*map(hypothesis.word_start, words)]
    stretches = speech_stretches(
        chunk, GAPS.sentence_pause_samples, round(GAPS.min_gap_seconds * SAMPLE_RATE)
    )
    cuts = [0, *((before[1] + after[0]) // 2 for before, after in pairwise(stretches)), chunk.num_samples]
    gaps: list[Gap] = []
    for start, stop in pairwise(cuts):
        before, after = bisect_left(starts, start), bisect_left(starts, stop)
        speech = chunk.speech_seconds(start, stop)
        needed = sum(map(_max_seconds, words[before:after]))
        if before < fixed_words or speech - needed <= GAPS.min_gap_seconds:
            continue
        if needed < GAPS.min_translated_share * speech:
            has_strays = 0 < after - before <= GAPS.stray_words
            gaps.append(Gap(start, stop, before, after, _side(words, before, after) if has_strays else None))
    last_end = position_after(hypothesis, len(words))
    is_covered = bool(gaps) and gaps[-1].stop == chunk.num_samples
    if not is_covered and chunk.speech_seconds(last_end, chunk.num_samples) > GAPS.early_stop_seconds:
        gaps.append(
            Gap(max([last_end, *(gap.stop for gap in gaps)]), chunk.num_samples, len(words), len(words))
        )
    return gaps


def _with_neighbours(words: Sequence[TokenWord], index: int, fixed_words: int) -> tuple[int, int]:
    """Return the range of a word and its neighbours in the same sentence.

    A stretched word may lie at either end of its gap, and the words beside it may be misplaced too.
    """
    first, stop = index, index + 1
    min_first = max(index - GAPS.neighbour_words, fixed_words)
    max_stop = min(index + 1 + GAPS.neighbour_words, len(words))
    while first > min_first and not ends_sentence(words[first - 1].text):
        first -= 1
    while stop < max_stop and not ends_sentence(words[stop - 1].text):
        stop += 1
    return first, stop


def _is_squeezed(hypothesis: Hypothesis, word: TokenWord) -> bool:
    return hypothesis.word_end(word) - hypothesis.word_start(word) < GAPS.squeezed_samples


def _max_seconds(word: TokenWord) -> float:
    """Return the longest that saying the word can take."""
    num_bytes = len(word.text.strip().encode())
    num_digits = sum(1 for character in word.text if character.isdigit())
    return GAPS.word_seconds + GAPS.byte_seconds * num_bytes + GAPS.digit_seconds * num_digits


def spans_to_retry(chunk: AudioChunk, gap: Gap) -> list[Span]:
    """Return the stretches to decode for a gap: itself, or its halves if it is nearly the whole chunk."""
    if gap.stop - gap.start > GAPS.whole_share * chunk.num_samples:
        return halves(chunk, gap.start, gap.stop)
    return [(gap.start, gap.stop)]


def halves(chunk: AudioChunk, start: int, stop: int) -> list[Span]:
    """Cut a stretch at the best pause of its middle third. One that is too short gives nothing."""
    if stop - start < CUTS.min_to_halve:
        return []
    third = (stop - start) // 3
    cut = best_pause(chunk, start + third, stop - third)
    return [(start, cut), (cut, stop)]


def has_speech(chunk: AudioChunk, start: int, stop: int) -> bool:
    return chunk.speech_seconds(start, stop) * SAMPLE_RATE > CUTS.min_speech


def splits_a_word(before: Hypothesis, after: Hypothesis) -> bool:
    """Say whether the cut between two consecutive chunks fell inside a word, so that both texts have it."""
    if not (before.words and after.words and before.timed and after.timed):
        return False
    last, first = before.words[-1], after.words[0]
    if letters_of(last.text) != letters_of(first.text):
        return False
    samples = before.chunk.num_samples - before.word_start(last) + after.word_end(first)
    in_speech = before.chunk.is_speech[-1] and after.chunk.is_speech[0]
    return bool(in_speech and samples < _max_seconds(first) * SAMPLE_RATE)


def position_after(hypothesis: Hypothesis, num_words: int) -> int:
    """Return where to cut so that just the first `num_words` lie before the cut, or 0 if that is unknown."""
    if num_words < 1 or not hypothesis.timed:
        return 0
    word = hypothesis.words[num_words - 1]
    leeway = CUTS.leeway_after_punctuation if word.has_punctuation_after else CUTS.leeway
    return _nearest_pause(hypothesis.chunk, hypothesis.word_end(word), leeway)


def _pause_before(hypothesis: Hypothesis, index: int, earliest: int) -> int:
    """Return where to cut before a word that follows a gap. Any of its sound would draw the model to it."""
    chunk, start = hypothesis.chunk, hypothesis.word_start(hypothesis.words[index])
    latest = min(start + CUTS.leeway, chunk.num_samples)
    return best_pause(chunk, min(max(start - CUTS.leeway_after_punctuation, earliest + 1), latest), latest)


def _nearest_pause(chunk: AudioChunk, position: int, leeway_after: int) -> int:
    return best_pause(chunk, max(position - CUTS.leeway, 0), min(position + leeway_after, chunk.num_samples))
