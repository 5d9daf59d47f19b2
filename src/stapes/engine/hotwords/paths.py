"""A search that follows the model's own choices, and branches only into hotwords.

A branch *pursues* its hotword. It lives while the bonus that it is promised makes up for its tokens' cost,
and it is dropped if it leaves the trie, so a match that is not completed leaves no trace. Once the hotword is
whole, the branch earns the bonus and goes on as the model likes. It is then compared with its rival at the
first words that both have in common again. Without a near match there is one path, as in plain decoding.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stapes.engine.hotwords.trie import NO_MATCHES, Matches, Node, Trie, Watched
from stapes.engine.sampling import Candidate

Place = TypeVar("Place")  # where a path's model state is kept


@dataclass(frozen=True)
class SearchPolicy:
    max_paths: int = 4
    candidates: int = 3  # of each group of watched tokens
    common_tokens: int = 2  # that show two paths to be at the same place again
    max_rivalry_tokens: int = 6  # after so many without that, their totals decide


SEARCH = SearchPolicy()
# The model's own probability for a boosted token may be tiny, and would make a good text seem doubtful. So it
# is reported with that of the token that it displaced, up to this.
_MAX_BOOSTED_LOGPROB = math.log(0.5)


def reported_logprob(logprob: float, displaced: float) -> float:
    return max(logprob, min(displaced, _MAX_BOOSTED_LOGPROB))


def promising(watched: Watched, logprobs: NDArray[np.float32], own_logprob: float) -> list[Candidate]:
    """Return the best few tokens whose promise would put them ahead of the model's own choice."""
    outlooks = logprobs + watched.promises
    ahead = (outlooks > own_logprob).nonzero()[0]
    if len(ahead) > SEARCH.candidates:
        ahead = ahead[np.argsort(-outlooks[ahead], kind="stable")[: SEARCH.candidates]]
    return list(zip(watched.tokens[ahead].tolist(), logprobs[ahead].tolist(), strict=True))


@dataclass(frozen=True, eq=False)
class Path(Generic[Place]):
    place: Place
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()  # as they are reported
    scores: tuple[float, ...] = ()  # after each token
    score: float = 0.0  # its log probability, and the bonuses that it has earned
    earned: float = 0.0
    matches: Matches = NO_MATCHES
    pursued: Node | None = None
    free_from: int = 0  # the first token after the last hotword that it pursued
    has_ended: bool = False

    @property
    def last_token(self) -> int | None:
        return self.tokens[-1] if self.tokens else None

    @property
    def outlook(self) -> float:
        return self.score + (self.pursued.promise if self.pursued else self.matches.bonus)


def extended(trie: Trie, path: Path[Place], candidate: Candidate, own: Candidate) -> Path[Place] | None:
    """Return the path after a token, or None if that leads nowhere. `own` is the model's choice."""
    token, logprob = candidate
    matches, earned = trie.advance(path.matches, path.last_token, token)
    pursued, free_from, is_own = path.pursued, path.free_from, token == own[0]
    if pursued and pursued.bonus and earned and (is_own or token not in pursued.children):
        pursued, free_from = None, len(path.tokens)
    if pursued:
        pursued = pursued.children.get(token)
        if pursued is None:
            return None
    elif not is_own:
        if not matches.nodes:
            return None
        pursued = max(matches.nodes, key=lambda node: node.promise)
    score = path.score + earned + logprob
    return Path(
        path.place,
        (*path.tokens, token),
        (*path.logprobs, reported_logprob(logprob, own[1])),
        (*path.scores, score),
        score,
        path.earned + earned,
        matches,
        pursued,
        free_from,
    )


def branches(
    trie: Trie, path: Path[Place], own: Candidate, listed: Sequence[Candidate]
) -> Iterator[Path[Place]]:
    """Yield the path after each of the `listed` tokens that is not the model's `own` choice."""
    for candidate in dict(listed).items():
        if candidate[0] != own[0] and (branch := extended(trie, path, candidate, own)):
            yield branch


def ended(path: Path[Place]) -> Path[Place] | None:
    """Return the path at the end of its text, or None if that leaves its hotword unfinished."""
    if path.pursued and not path.pursued.bonus:
        return None
    bonus = path.matches.bonus
    return replace(
        path,
        score=path.score + bonus,
        earned=path.earned + bonus,
        matches=NO_MATCHES,
        pursued=None,
        has_ended=True,
    )


def survivors(paths: list[Path[Place]], max_paths: int) -> list[Path[Place]]:
    """Return the paths that are worth following. The first is the best that pursues nothing."""
    if len(paths) == 1:
        return paths
    free = [path for path in paths if not path.pursued]
    for first, second in combinations(list(free), 2):
        if first in free and second in free and (loser := _loser(first, second)):
            free.remove(loser)
    free.sort(key=lambda path: -path.score)
    others = [*free[1:], *(path for path in paths if path.pursued and path.outlook > free[0].score)]
    # The model's own favourite keeps a place, since it may be on its way to the same hotword.
    favourite = max(free, key=lambda path: path.score - path.earned)
    kept = {free[0].tokens: free[0]}
    for path in favourite, *sorted(others, key=lambda path: -path.outlook):
        if len(kept) < max_paths:
            kept.setdefault(path.tokens, path)
    return list(kept.values())


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _loser(first: Path[Place], second: Path[Place]) -> Path[Place] | None:
    """Return the worse of two paths, if that can be told yet.

    They may have spelled the same speech with more or fewer tokens, so their totals cover different words.
    """
    parted, count = common_length(first.tokens, second.tokens), SEARCH.common_tokens
    for behind, ahead in ((first, second), (second, first)):
        if len(behind.tokens) - count < max(parted, behind.free_from) or behind.has_ended:
            continue
        for stop in range(max(parted, ahead.free_from) + count, len(ahead.tokens) + 1):
            if ahead.tokens[stop - count : stop] == behind.tokens[-count:]:
                return behind if behind.scores[-1] < ahead.scores[stop - 1] else ahead
    ages = [len(path.tokens) - max(parted, path.free_from) for path in (first, second) if not path.has_ended]
    if min(ages, default=math.inf) >= SEARCH.max_rivalry_tokens:
        return min(second, first, key=lambda path: path.score)
    return None
