"""Beam search. All beams belong to one sequence, so they share one copy of the audio."""

from typing import NamedTuple

from stapes.engine.decoder.sequence import BeamCopy, Candidate, Sequence
from stapes.engine.messages import FinishReason, GenerateRequest
from stapes.models.interfaces import DecoderSpec


class _Hypothesis(NamedTuple):
    score: float
    tokens: list[int]  # those generated after any that were forced
    logprobs: list[float]
    beam: int  # where all but its last token were computed


class BeamSearch(Sequence):
    """Ends once `beam_width` hypotheses have stopped, and reports the best of them all at once."""

    def __init__(self, request: GenerateRequest, spec: DecoderSpec) -> None:
        super().__init__(request, spec)
        self.beam_width = request.beams
        self._live = [_Hypothesis(0.0, [], [], 0)]  # by beam
        self._ended: list[tuple[_Hypothesis, FinishReason]] = []
        self._winner: tuple[_Hypothesis, FinishReason] | None = None

    @property
    def _prefix_length(self) -> int:
        """The positions that all beams have in common: the prompt and the forced tokens."""
        return self.prompt_length + len(self.request.forced)

    @property
    def num_top_tokens(self) -> int:
        # Enough to fill all beams from one, even if every stop token is among them.
        return 0 if self.open_choices or self._winner else self.beam_width + len(self.request.stop_tokens)

    def _extend(self, candidates: list[list[Candidate]], max_length: int) -> None:
        if self._winner is not None:
            self._report(*self._winner)
            return
        # A beam's first candidate is the sampler's own choice. The likeliest tokens follow it.
        continuations = [
            (parent.score + logprob, beam, token, logprob)
            for beam, (parent, beam_candidates) in enumerate(zip(self._live, candidates, strict=True))
            for token, logprob in beam_candidates[1:]
        ]
        continuations.sort(key=lambda continuation: -continuation[0])
        children: list[_Hypothesis] = []
        for rank, (score, beam, token, logprob) in enumerate(continuations):
            parent = self._live[beam]
            child = _Hypothesis(score, [*parent.tokens, token], [*parent.logprobs, logprob], beam)
            if token not in self.request.stop_tokens:
                children.append(child)
            elif rank < self.beam_width:
                self._ended.append((child, "stop"))
            if len(children) == self.beam_width:
                break
        prefix = self.tokens[: self._prefix_length]
        if children and (reason := self._finish_reason([*prefix, *children[0].tokens], max_length)):
            self._ended.append((children[0], reason))
        elif children and len(self._ended) < self.beam_width:
            self._assign_beams(children)
            self.beams = [[*prefix, *child.tokens] for child in self._live]
            return
        self._pick_winner()

    def _assign_beams(self, children: list[_Hypothesis]) -> None:
        """Keep each beam's best child in its place. The others take over the beams that have no child."""
        placed: dict[int, _Hypothesis] = {}
        for child in children:
            if child.beam < len(children):
                placed.setdefault(child.beam, child)
        moving = [child for child in children if placed.get(child.beam) is not child]
        self.copies = []
        for beam, child in zip(sorted(set(range(len(children))) - set(placed)), moving, strict=True):
            previous = self.beams[beam] if beam < len(self.beams) else []
            pairs = zip(previous, self.beams[child.beam], strict=False)
            shared = next((i for i, (old, new) in enumerate(pairs) if old != new), len(previous))
            self.copies.append(BeamCopy(child.beam, beam, shared))
            placed[beam] = child
        self._live = [placed[beam] for beam in range(len(children))]

    def _pick_winner(self) -> None:
        """Pick the best of the ended hypotheses by its length-normalised score."""
        penalty = self.request.length_penalty
        self._winner = max(self._ended, key=lambda ended: ended[0].score / len(ended[0].tokens) ** penalty)
        winner = self._winner[0]
        self.beams, self.copies = [[*self.tokens[: self._prefix_length], *winner.tokens[:-1]]], []
        if self.request.timed:
            # Its beam may have been given away since it stopped, so it is computed once more.
            self.num_computed = self._prefix_length - 1
        else:
            self._report(*self._winner)

    def _report(self, winner: _Hypothesis, finish_reason: FinishReason) -> None:
        self.tokens.append(winner.tokens[-1])
        self.unreported.tokens, self.unreported.logprobs = winner.tokens, winner.logprobs
        self.unreported.finish_reason = finish_reason
