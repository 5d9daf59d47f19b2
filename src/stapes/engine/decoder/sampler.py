"""Sampling a token from each row of logits, by the settings of the row's own request."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from stapes.engine.decoder.sequence import Candidate, Sequence
from stapes.engine.sampling import Sampling
from stapes.ops.devices import CPU, Download, indices, upload

# A sequence, and the tokens that its row follows.
SampledRow = tuple[Sequence, list[int | None]]

# Whisper bans some 1,600 tokens, and looking those up would take longer than the rest of a row's sampling.
_USUAL_BANS: WeakKeyDictionary[Sequence, Tensor] = WeakKeyDictionary()
# Logits are divided by the penalty, and a smaller one could make them overflow.
_MIN_REPETITION_PENALTY = 1e-20


class Sampled:
    """For each row, the token chosen and then the likeliest few, if any are wanted.

    Log probabilities are at temperature 1, and NaN for non-finite logits. `logits` is overwritten. No row's
    result depends on another row. The work is done on the logits' device, and only `candidates` waits for it.
    """

    def __init__(self, logits: Tensor, contexts: list[SampledRow]) -> None:
        device, sequences = logits.device, [sequence for sequence, _ in contexts]
        generated = [len(before) - sequence.prompt_length for sequence, before in contexts]
        for row, (sequence, before) in enumerate(contexts):
            if sequence.request.adjusts_logits and not sequence.open_choices:
                _adjust(logits[row], sequence, before)
        bans = [_banned(*each, logits) for each in zip(sequences, generated, strict=True)]
        for rows in _rows_by(map(id, bans)).values():
            places = indices(rows, device)[:, None] * logits.shape[1] + bans[rows[0]]
            logits.view(-1).index_fill_(0, places.view(-1), -torch.inf)

        # NumPy's is ten times faster than PyTorch's on a CPU.
        self.tokens = torch.from_numpy(logits.numpy().argmax(1)) if device == CPU else logits.argmax(1)
        logprobs = logits.log_softmax(1)
        if rows := [row for row, sequence in enumerate(sequences) if _draws_randomly(sequence)]:
            settings = [sequences[row].request.sampling for row in rows]
            uniforms = [_uniform(sequences[row], generated[row]) for row in rows]
            drawn = indices(rows, device)
            self.tokens.index_copy_(0, drawn, _draw(logits[drawn], settings, uniforms))

        results = [self.tokens[:, None], logprobs.gather(1, self.tokens[:, None])]
        self._rows = [list(range(len(contexts)))]  # of each pair of results
        for wanted, rows in _rows_by(sequence.candidates_wanted for sequence in sequences).items():
            if wanted:
                own = indices(rows, device)
                likeliest = logits[own].topk(min(wanted, logits.shape[1])).indices
                results += [likeliest, logprobs[own[:, None], likeliest]]
                self._rows.append(rows)
        self._results = Download(results, device)

    def candidates(self) -> list[list[Candidate]]:
        candidates: list[list[Candidate]] = [[] for _ in self._rows[0]]
        results = [result.tolist() for result in self._results.wait()]
        for part in zip(self._rows, results[::2], results[1::2], strict=True):
            for row, tokens, logprobs in zip(*part, strict=True):
                candidates[row] += zip(tokens, logprobs, strict=True)
        return candidates


def _draws_randomly(sequence: Sequence) -> bool:
    return sequence.request.sampling.temperature > 0 and not sequence.open_choices


def _rows_by(keys: Iterable[int]) -> dict[int, list[int]]:
    """The indices at which each key occurs."""
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows


def _adjust(logits: Tensor, sequence: Sequence, tokens: list[int | None]) -> None:
    """Apply the bias, the penalties and the banned phrases to one row, in place.

    Audio and embeddings have no token ids, so they give nothing to penalise.
    """
    request, sampling, device = sequence.request, sequence.request.sampling, logits.device
    generated = tokens[sequence.prompt_length :]
    if request.logit_bias:
        biased, biases = zip(*request.logit_bias, strict=True)
        logits[indices(biased, device)] += upload(torch.tensor(biases, dtype=torch.float32), device)
    seen = indices(
        [t for t in {*(tokens if request.penalise_prompt else generated)} if t is not None], device
    )
    penalty, scores = max(sampling.repetition_penalty, _MIN_REPETITION_PENALTY), logits[seen]
    logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    tokens_used, counts = torch.tensor(generated, dtype=torch.int64).unique(return_counts=True)
    penalties = sampling.frequency_penalty * counts + sampling.presence_penalty
    logits[upload(tokens_used, device)] -= upload(penalties, device)
    for *prefix, last in request.banned_phrases:
        if generated[len(generated) - len(prefix) :] == prefix:
            logits[last].fill_(-torch.inf)


def _banned(sequence: Sequence, generated: int, logits: Tensor) -> Tensor:
    """The ids that a row may not take. Rows with the same bans get the same tensor."""
    request, where = sequence.request, (logits.shape[1], logits.device)
    if sequence.open_choices:
        return _ban((), sequence.open_choices[sequence.known].candidates, *where)
    early = request.suppressed_first if generated == 0 else ()
    if generated < request.min_tokens:
        early += request.stop_tokens
    if early:
        return _ban(request.suppressed + early, request.allowed, *where)
    if sequence not in _USUAL_BANS:
        _USUAL_BANS[sequence] = _ban(request.suppressed, request.allowed, *where)
    return _USUAL_BANS[sequence]


@lru_cache(maxsize=16)
def _ban(banned: tuple[int, ...], allowed: tuple[int, ...], vocabulary: int, device: torch.device) -> Tensor:
    mask = np.full(vocabulary, bool(allowed))
    mask[list(allowed)], mask[list(banned)] = False, True
    return upload(torch.from_numpy(np.flatnonzero(mask)), device)


def _uniform(sequence: Sequence, generated: int) -> float:
    """A number in [0, 1) that stays the same in any batch and after any recomputation."""
    key = (sequence.request.sampling.seed, *sequence.request.seed_key, generated)
    return (int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 11) / 2**53


def _draw(logits: Tensor, settings: list[Sampling], uniforms: list[float]) -> Tensor:
    """A token for each row, by inverting its cumulative distribution after top-k, top-p and min-p."""

    def column(values: list[float]) -> Tensor:
        return upload(torch.tensor(values, dtype=torch.float64), logits.device)[:, None]

    relative = logits.double() - logits.amax(1, keepdim=True)
    # The likeliest token has weight 1.
    weights = (relative / column([sampling.temperature for sampling in settings])).exp()
    for row, sampling in zip(weights, settings, strict=True):
        if 0 < sampling.top_k < len(row):
            row.masked_fill_(row < row.topk(sampling.top_k).values[-1], 0)
        if sampling.top_p < 1:
            ordered = row.sort(descending=True).values
            cumulative = ordered.cumsum(0)
            last = (cumulative < sampling.top_p * cumulative[-1]).sum(0, keepdim=True)
            row.masked_fill_(row < ordered.gather(0, last), 0)
    weights.masked_fill_(weights < column([sampling.min_p for sampling in settings]), 0)
    cumulative = weights.cumsum(1)
    return (cumulative <= column(uniforms) * cumulative[:, -1:]).sum(1).clamp(max=logits.shape[1] - 1)
