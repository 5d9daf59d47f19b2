"""Pure functions that say which words of a live hypothesis are final, and which audio can be let go."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from stapes.audio.recording import SAMPLE_RATE
from stapes.speech import quality
from stapes.speech.coverage import GAPS, find_gaps
from stapes.speech.language_changes import evidence_against
from stapes.speech.recognizers.base import Hypothesis
from stapes.speech.words import TokenWord, ends_sentence, letters_of


@dataclass(frozen=True)
class CommitPolicy:
    """When a word becomes final. Shorter waits give text sooner, and keep more wrong first guesses."""

    # How long ago a word must have ended, if two passes agree on it and its log probability is over a bound.
    sure_logprob: float = -0.6
    sure_seconds: float = 0.35
    likely_logprob: float = -1.0
    likely_seconds: float = 1.0
    any_seconds: float = 3.0  # if the passes disagree, or the model is unsure
    # Under load, a pass hears words that the last one did not. With this much audio after it, such a word
    # counts as agreed on.
    new_word_seconds: float = 0.6
    # A word that the model is this sure of needs no second pass. About one in fifty would have changed.
    certain_logprob: float = -0.3
    certain_seconds: float = 0.2
    heard_seconds: float = 0.1  # the same, for a model that never guesses ahead
    # A model without times holds back so many words instead.
    untimed_held_words: int = 3
    # Its audio can be cut only after all that was heard at the last commit. So commits stop at the first of
    # these lengths, and the best pause before the second ends the stretch.
    untimed_commit_samples: int = 10 * SAMPLE_RATE
    untimed_max_samples: int = 12 * SAMPLE_RATE
    # A commit fixes the language, so none is made until that is this likely, or this much has been heard.
    sure_language: float = 0.8
    language_samples: int = 4 * SAMPLE_RATE
    # After a pause, the language is checked once there is this much speech, which is before a word can be
    # final. With this much evidence for another, commits wait until the stretch has been decoded as a window.
    new_stretch_samples: int = SAMPLE_RATE * 3 // 5
    other_language_evidence: float = 2.0


@dataclass(frozen=True)
class TrimPolicy:
    """How much committed audio each pass hears again. More gives the model context, and costs time."""

    max_samples: int = 7 * SAMPLE_RATE  # beyond this it is trimmed
    min_samples: int = 3 * SAMPLE_RATE  # and never to less than this
    # A cut at a sentence's end is preferred only if it leaves this much room before the next trim.
    headroom_samples: int = SAMPLE_RATE


COMMITS = CommitPolicy()
TRIMS = TrimPolicy()


def has_gone_wrong(hypothesis: Hypothesis, prefix_length: int, committed_end: int, *, in_order: bool) -> bool:
    """Say whether a pass loops, ran on, hears another language, or left out speech after `committed_end`."""
    if hypothesis.finish_reason != "stop" or quality.loops(hypothesis):
        return True
    if code := hypothesis.language.code:
        evidence = [evidence_against(scores, code) for scores in hypothesis.span_languages]
        if max(evidence, default=0) > COMMITS.other_language_evidence:
            return True
    gaps = find_gaps(hypothesis, hypothesis.words_in_tokens(prefix_length), in_order=in_order)
    return any(
        hypothesis.chunk.speech_seconds(max(gap.start, committed_end), gap.stop) > GAPS.min_gap_seconds
        for gap in gaps
    )


def num_stable_tokens(
    hypothesis: Hypothesis, prefix_length: int, last_tail: Sequence[TokenWord], *, guesses_ahead: bool
) -> int:
    """Count the tokens that can be final, the prefix included. `last_tail` followed it in the last pass.

    The last word is never final, as it may be unfinished.
    """
    end = hypothesis.chunk.num_samples
    if hypothesis.language.probability < COMMITS.sure_language and end < COMMITS.language_samples:
        return prefix_length
    if not hypothesis.timed and end > COMMITS.untimed_commit_samples:
        return prefix_length
    fresh = hypothesis.part(prefix_length)
    words = fresh.words[:-1] if hypothesis.timed else fresh.words[: -COMMITS.untimed_held_words]
    if not words:
        return prefix_length
    # One likely word among unlikely ones is a guess too.
    overall_logprob = fmean(hypothesis.logprobs[: prefix_length + words[-1].stop])
    stable = 0
    is_settled = True  # until this pass changes a word of the last one
    for index, word in enumerate(words):
        agrees = index < len(last_tail) and letters_of(word.text) == letters_of(last_tail[index].text)
        if hypothesis.timed:
            logprob = min(*fresh.logprobs[word.first : word.spoken_stop], overall_logprob)
            age = (end - fresh.word_end(word)) / SAMPLE_RATE
            is_new = index >= len(last_tail) - 1  # The last pass's last word may have been unfinished.
            agrees = agrees or (is_new and age >= COMMITS.new_word_seconds)
            is_settled = is_settled and (agrees or is_new)
            wait = _wait_seconds(logprob, agrees=agrees, is_settled=is_settled, guesses_ahead=guesses_ahead)
            is_stable = age >= wait
        else:
            is_stable = agrees
        if not is_stable:
            break
        stable = word.stop
    return prefix_length + stable


def _wait_seconds(logprob: float, *, agrees: bool, is_settled: bool, guesses_ahead: bool) -> float:
    if logprob > COMMITS.certain_logprob and not guesses_ahead:
        return COMMITS.heard_seconds
    if logprob > COMMITS.certain_logprob and is_settled:
        return COMMITS.certain_seconds
    if agrees and logprob > COMMITS.sure_logprob:
        return COMMITS.sure_seconds
    if agrees and logprob > COMMITS.likely_logprob:
        return COMMITS.likely_seconds
    return COMMITS.any_seconds


def words_to_trim(committed: Hypothesis, committed_end: int) -> int:
    """Count the committed words whose audio can be let go.

    The cut lies well inside the committed words, where it can neither lose nor repeat one. It falls after a
    sentence if it can, or else after other punctuation, and as late as it may.
    """
    if not committed.timed or committed_end <= TRIMS.max_samples:
        return 0
    words = committed.words
    # For each number of words that could go, the committed audio that would stay.
    kept = {count: committed_end - committed.word_end(words[count - 1]) for count in range(1, len(words) - 1)}
    allowed = [count for count, samples in kept.items() if samples >= TRIMS.min_samples]
    preferred = [count for count in allowed if kept[count] < TRIMS.max_samples - TRIMS.headroom_samples]

    def rank(count: int) -> tuple[bool, bool, int]:
        last = words[count - 1]
        return ends_sentence(last.text), last.has_punctuation_after, count

    return max(preferred, key=rank) if preferred else max(allowed, default=0)
