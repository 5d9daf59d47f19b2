"""The hotwords of a request as a trie of tokens."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stapes.errors import InvalidRequestError
from stapes.models.prompt import BEGINS_WITH_LETTER, ENDS_WITH_LETTER, Boosts

# A match that has only begun is promised this share of its bonus, and the rest as it goes on. More finds a
# few more hotwords, and follows many more false starts.
FIRST_PROMISE = 0.6
# Saying a hotword again costs a model little, so a bonus for that would make a loop. It earns none this soon.
_ECHO_TOKENS = 8
_SMALL_LIST_BYTES = 128 << 10  # of tokens, which is some 2,000 terms


class _Phrase(NamedTuple):
    tokens: list[int]
    bonus: float
    term: int


class Watched(NamedTuple):
    """Tokens that would take a match further, and what each is promised."""

    tokens: NDArray[np.int64]
    promises: NDArray[np.float32]


class Node:
    """The phrases that begin with the same `depth` tokens. Its children are made on first use."""

    def __init__(self, phrases: list[_Phrase], depth: int) -> None:
        self._phrases, self.depth = phrases, depth
        whole = ((each.bonus, each.term) for each in phrases if len(each.tokens) == depth)
        self.bonus, self.term = max(whole, default=(0.0, -1))
        promised = max(
            each.bonus * (FIRST_PROMISE + (1 - FIRST_PROMISE) * (depth - 1) / max(len(each.tokens) - 1, 1))
            for each in phrases
        )
        self.promise = max(promised, self.bonus)

    @cached_property
    def children(self) -> dict[int, "Node"]:
        groups = defaultdict(list)
        for phrase in self._phrases:
            if len(phrase.tokens) > self.depth:
                groups[phrase.tokens[self.depth]].append(phrase)
        return {token: Node(phrases, self.depth + 1) for token, phrases in groups.items()}

    @cached_property
    def watched(self) -> Watched:
        return _watched(self.children.items())


def _watched(children: Iterable[tuple[int, Node]]) -> Watched:
    promises = {token: node.promise for token, node in children}
    return Watched(np.fromiter(promises, np.int64), np.fromiter(promises.values(), np.float32))


class Matches(NamedTuple):
    """Where a text stands in the trie."""

    nodes: tuple[Node, ...] = ()  # the matches under way at its end
    last_term: int = -1  # the latest that was completed
    tokens_since: int = 0

    def completed(self) -> Node | None:
        """The hotword that earns a bonus if the text's last word is whole."""
        best = max((node for node in self.nodes if node.bonus), key=lambda node: node.bonus, default=None)
        is_echo = best and best.term == self.last_term and self.tokens_since < best.depth + _ECHO_TOKENS
        return None if is_echo else best

    @property
    def bonus(self) -> float:
        return node.bonus if (node := self.completed()) else 0.0


NO_MATCHES = Matches()


class Trie:
    """A hotword counts only as whole words: it neither begins nor ends between two letters."""

    def __init__(self, boosts: Boosts) -> None:
        tokens, lengths = np.frombuffer(boosts.tokens, np.int32), np.frombuffer(boosts.lengths, np.int32)
        bonuses, terms = np.frombuffer(boosts.bonuses, np.float32), np.frombuffer(boosts.terms, np.int32)
        is_whole = (
            len(lengths) == len(bonuses) == len(terms) > 0
            and lengths.min() > 0
            and lengths.sum() == len(tokens)
        )
        if not (is_whole and 0 <= tokens.min() <= tokens.max() < len(boosts.edges) and (bonuses > 0).all()):
            raise InvalidRequestError("the hotwords' tokens or bonuses are not valid", "hotwords")
        flat, stops = tokens.tolist(), lengths.cumsum().tolist()
        parts = zip(lengths.tolist(), stops, bonuses.tolist(), terms.tolist(), strict=True)
        self._root = Node([_Phrase(flat[stop - length : stop], *rest) for length, stop, *rest in parts], 0)
        self._edges, self._longest = boosts.edges, int(lengths.max())
        starts = self._root.children.items()
        self._after_letter = _watched(
            pair for pair in starts if not self._edges[pair[0]] & BEGINS_WITH_LETTER
        )

    def joins(self, previous: int | None, token: int) -> bool:
        """Whether the token goes on with the word before it."""
        return self._ends_with_letter(previous) and bool(self._edges[token] & BEGINS_WITH_LETTER)

    def _ends_with_letter(self, token: int | None) -> bool:
        return token is not None and bool(self._edges[token] & ENDS_WITH_LETTER)

    def advance(self, matches: Matches, previous: int | None, token: int) -> tuple[Matches, float]:
        """Return the matches after one more token, and the bonus of a hotword that this shows to be whole."""
        joins = self.joins(previous, token)
        parents = matches.nodes if joins else (*matches.nodes, self._root)
        after = tuple(child for node in parents if (child := node.children.get(token)))
        if joins or not (completed := matches.completed()):
            return Matches(after, matches.last_term, matches.tokens_since + 1), 0.0
        return Matches(after, completed.term, 1), completed.bonus

    def matches_after(self, tokens: Sequence[int]) -> Matches:
        matches = Matches()
        for index in range(max(len(tokens) - self._longest, 0), len(tokens)):
            matches, _ = self.advance(matches, tokens[index - 1] if index else None, tokens[index])
        return matches

    def watched(self, matches: Matches, previous: int | None) -> list[Watched]:
        """The tokens that go on with each match, and those that begin one."""
        starts = self._after_letter if self._ends_with_letter(previous) else self._root.watched
        return [each for each in (*(node.watched for node in matches.nodes), starts) if len(each.tokens)]


# Every window of a recording, and every pass of a live session, brings the same list.
_small_trie, _large_trie = lru_cache(16)(Trie), lru_cache(2)(Trie)


def make_trie(boosts: Boosts, vocab_size: int) -> Trie:
    """Raises InvalidRequestError if `boosts` are not those of a model with this vocabulary."""
    if len(boosts.edges) != vocab_size:
        raise InvalidRequestError("the hotwords are for another vocabulary", "hotwords")
    return _small_trie(boosts) if len(boosts.tokens) <= _SMALL_LIST_BYTES else _large_trie(boosts)
