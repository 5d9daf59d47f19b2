"""What all searches with several beams share: moving hypotheses between beams, and ending with the winner."""

from collections import abc

from stapes.engine.decoder.sequence import BeamCopy, Sequence
from stapes.engine.hotwords.paths import common_length
from stapes.engine.hotwords.trie import Trie, Watched
from stapes.engine.messages import FinishReason, GenerateRequest
from stapes.engine.sampling import Candidate
from stapes.models.interfaces import DecoderSpec


class BranchingSequence(Sequence):
    """All beams belong to one sequence, so they share one copy of the audio.

    A subclass implements `_search`. A hypothesis's tokens are all that follow the prompt.
    """

    def __init__(self, request: GenerateRequest, spec: DecoderSpec, width: int, trie: Trie | None) -> None:
        super().__init__(request, spec)
        self.beam_width, self._trie = width, trie
        self._num_reported = len(request.forced)
        self._winner: tuple[abc.Sequence[int], abc.Sequence[float], FinishReason] | None = None

    def watched(self, tokens: list[int | None]) -> list[Watched]:
        if self._trie is None or self.open_choices or self._winner:
            return []
        generated = [token for token in tokens[self.prompt_length :] if token is not None]
        return self._trie.watched(self._trie.matches_after(generated), generated[-1] if generated else None)

    def follows_draft(self, drafted: int) -> bool:
        return len(self.beams) == 1 and not self._winner and super().follows_draft(drafted)

    def _extend(self, candidates: list[list[Candidate]], max_length: int) -> None:
        self.copies = []
        if self._winner:
            self._report_winner()
        else:
            self._search(candidates, max_length)

    def _search(self, candidates: list[list[Candidate]], max_length: int) -> None:
        raise NotImplementedError

    def _with_prompt(self, tokens: abc.Sequence[int]) -> list[int | None]:
        return [*self.tokens[: self.prompt_length], *tokens]

    def _assign_beams(self, children: list[tuple[int, abc.Sequence[int]]]) -> list[int]:
        """Go on with these pairs of a parent's beam and tokens. Return the index of each beam's child.

        Each beam's first child stays in its place. The others take over the beams that have no child.
        """
        placed: dict[int, int] = {}
        for index, (parent, _) in enumerate(children):
            if parent < len(children):
                placed.setdefault(parent, index)
        moving = [index for index in range(len(children)) if index not in placed.values()]
        for beam, index in zip(sorted(set(range(len(children))) - set(placed)), moving, strict=True):
            parent = children[index][0]
            previous = self.beams[beam] if beam < len(self.beams) else []
            self.copies.append(BeamCopy(parent, beam, common_length(previous, self.beams[parent])))
            placed[beam] = index
        order = [placed[beam] for beam in range(len(children))]
        self.beams = [self._with_prompt(children[index][1]) for index in order]
        return order

    def _report(self, tokens: abc.Sequence[int], logprobs: abc.Sequence[float]) -> None:
        """Make these the beginning of the output."""
        self.unreported.tokens += tokens[self._num_reported :]
        self.unreported.logprobs += logprobs[self._num_reported :]
        self._num_reported = len(tokens)

    def _finish(self, tokens: abc.Sequence[int], logprobs: abc.Sequence[float], reason: FinishReason) -> None:
        self._winner, fed = (tokens, logprobs, reason), self._with_prompt(tokens[:-1])
        num_held = common_length(self.tokens, fed)
        self.beams = [fed]
        if self.request.timed and num_held < len(fed):
            self.num_computed = num_held  # Timing reads the first beam, so that gets the rest of it.
        else:
            self._report_winner()

    def _report_winner(self) -> None:
        assert self._winner
        tokens, logprobs, self.unreported.finish_reason = self._winner
        self.tokens.append(tokens[-1])
        self._report(tokens, logprobs)
