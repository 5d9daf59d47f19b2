"""Greedy or sampled decoding with hotwords. `engine/hotwords/paths.py` describes the search."""

from dataclasses import replace

from stapes.engine.decoder.branching import BranchingSequence
from stapes.engine.hotwords.paths import SEARCH, Path, branches, common_length, ended, extended, survivors
from stapes.engine.hotwords.trie import Trie, Watched
from stapes.engine.messages import FinishReason, GenerateRequest
from stapes.engine.sampling import Candidate
from stapes.models.interfaces import DecoderSpec


class HotwordSearch(BranchingSequence):
    """Reports tokens as soon as all paths agree on them. A path's place is its beam."""

    def __init__(self, request: GenerateRequest, spec: DecoderSpec, trie: Trie) -> None:
        super().__init__(request, spec, SEARCH.max_paths, trie)
        zeros = (0.0,) * len(request.forced)
        self._paths = [Path(0, request.forced, zeros, zeros, matches=trie.matches_after(request.forced))]
        self._reasons: dict[Path[int], FinishReason] = {}

    def watched(self, tokens: list[int | None]) -> list[Watched]:
        """A beam's path knows its matches already. Only the rows of a draft need theirs worked out."""
        assert self._trie
        for path, beam in zip(self._paths, self.beams, strict=False):
            if tokens is beam and not (self.open_choices or self._winner):
                return self._trie.watched(path.matches, path.last_token)
        return super().watched(tokens)

    def _search(self, candidates: list[list[Candidate]], max_length: int) -> None:
        assert self._trie
        paths = [path for path in self._paths if path.has_ended]
        for path in self._paths:
            if not path.has_ended:
                own, *listed = candidates[path.place]
                if own[0] in self.request.stop_tokens and not path.pursued:
                    listed = []  # A hotword may take the place of words, but not of silence.
                children = [extended(self._trie, path, own, own), *branches(self._trie, path, own, listed)]
                paths += filter(None, (child and self._checked(child, max_length) for child in children))
        paths = survivors(paths, self.beam_width)
        if len(paths) == len(self.beams) == 1 and not paths[0].has_ended:  # by far the most common step
            self._paths = paths
            self.tokens.append(paths[0].tokens[-1])
            self._report(paths[0].tokens, paths[0].logprobs)
            return
        live = [path for path in paths if not path.has_ended]
        if not live:
            self._finish(paths[0].tokens, paths[0].logprobs, self._reasons[paths[0]])
            return
        order = self._assign_beams([(path.place, path.tokens) for path in live])
        self._paths = [replace(live[index], place=beam) for beam, index in enumerate(order)]
        self._paths += [path for path in paths if path.has_ended]
        agreed = min(common_length(live[0].tokens, path.tokens) for path in paths)
        self._report(live[0].tokens[:agreed], live[0].logprobs[:agreed])

    def _checked(self, path: Path[int], max_length: int) -> Path[int] | None:
        """End the path if it has stopped, loops or is at a limit."""
        if not (reason := self._finish_reason(self._with_prompt(path.tokens), max_length)):
            return path
        if last := ended(path):
            self._reasons[last] = reason
        return last
