"""Beam search."""

from typing import NamedTuple

from stapes.engine.decoder.branching import BranchingSequence
from stapes.engine.hotwords.paths import reported_logprob
from stapes.engine.hotwords.trie import NO_MATCHES, Matches, Trie
from stapes.engine.messages import FinishReason, GenerateRequest
from stapes.engine.sampling import Candidate
from stapes.models.interfaces import DecoderSpec


class _Hypothesis(NamedTuple):
    score: float  # with the bonuses of its hotwords
    tokens: list[int]
    logprobs: list[float]
    matches: Matches = NO_MATCHES
    beam: int = 0  # where all but its last token were computed

    @property
    def outlook(self) -> float:
        return self.score + max((node.promise for node in self.matches.nodes), default=0.0)


class BeamSearch(BranchingSequence):
    """Ends once `beam_width` hypotheses have stopped, and reports the best of them all at once."""

    def __init__(self, request: GenerateRequest, spec: DecoderSpec, trie: Trie | None = None) -> None:
        super().__init__(request, spec, request.beams, trie)
        forced, matches = list(request.forced), trie.matches_after(request.forced) if trie else NO_MATCHES
        self._live = [_Hypothesis(0.0, forced, [0.0] * len(forced), matches)]  # by beam
        self._ended: list[tuple[_Hypothesis, FinishReason]] = []

    @property
    def num_top_tokens(self) -> int:
        # Enough to fill all beams from one, even if every stop token is among them.
        return 0 if self.open_choices or self._winner else self.beam_width + len(self.request.stop_tokens)

    def _search(self, candidates: list[list[Candidate]], max_length: int) -> None:
        # A beam's first candidate is the sampler's own choice. The likeliest tokens follow it, and then any
        # that lead into hotwords.
        continuations = [
            self._child(beam, token, logprob, own[1])
            for beam, (own, *others) in enumerate(candidates)
            for token, logprob in dict(others).items()
        ]
        continuations.sort(key=lambda child: -child.score)
        children: list[_Hypothesis] = []
        for rank, child in enumerate(continuations):
            if child.tokens[-1] not in self.request.stop_tokens:
                children.append(child)
            elif rank < self.beam_width:
                self._ended.append((child, "stop"))
        children = self._best_of(children)
        if children and (reason := self._finish_reason(self._with_prompt(children[0].tokens), max_length)):
            self._ended.append((children[0], reason))
        elif children and self._may_improve(children):
            order = self._assign_beams([(child.beam, child.tokens) for child in children])
            self._live = [children[index] for index in order]
            return
        winner, reason = max(self._ended, key=lambda ended: self._normalised(ended[0]))
        self._finish(winner.tokens, winner.logprobs, reason)

    def _child(self, beam: int, token: int, logprob: float, own_logprob: float) -> _Hypothesis:
        parent, earned = self._live[beam], 0.0
        matches, reported = parent.matches, logprob
        if self._trie:
            matches, earned = self._trie.advance(matches, parent.tokens[-1] if parent.tokens else None, token)
            reported = reported_logprob(logprob, own_logprob) if matches.nodes else logprob
        score = parent.score + earned + logprob
        return _Hypothesis(score, [*parent.tokens, token], [*parent.logprobs, reported], matches, beam)

    def _best_of(self, children: list[_Hypothesis]) -> list[_Hypothesis]:
        """Take the likeliest. Up to half of the beams go to matches that may yet overtake them all."""
        half = self.beam_width // 2
        kept, others = children[: self.beam_width - half], children[self.beam_width - half :]
        others.sort(key=lambda child: -(child.outlook if child.outlook > kept[0].score else child.score))
        return kept + others[:half]

    def _may_improve(self, children: list[_Hypothesis]) -> bool:
        if len(self._ended) < self.beam_width:
            return True
        # A hotword has more tokens than its rivals, which may all have stopped meanwhile.
        best = max(ended.score for ended, _ in self._ended)
        return self._trie is not None and any(child.outlook > best for child in children)

    def _normalised(self, hypothesis: _Hypothesis) -> float:
        length = len(hypothesis.tokens) - len(self.request.forced)
        # Bonuses can make a score positive, and dividing that would favour the shorter text.
        return float(
            min(hypothesis.score, 0) / length**self.request.length_penalty + max(hypothesis.score, 0)
        )
