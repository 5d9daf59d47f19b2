"""Sampling a token from each row of logits, by the settings of the row's own request."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from stapes.engine.decoder.sequence import Sequence
from stapes.engine.hotwords.paths import promising
from stapes.engine.sampling import Candidate, Sampling
from stapes.ops.devices import CPU, Download, indices, upload

# A sequence, and the tokens that its row follows.
SampledRow = tuple[Sequence, list[int | None]]

# Each sequence's bans after its first tokens. Whisper bans some 1,600, and hashing those for the cache of
# `_banned_ids` would take longer than the rest of a row's sampling.
_STEADY_BANS: WeakKeyDictionary[Sequence, Tensor] = WeakKeyDictionary()
# Logits are divided by the penalty, and a smaller one could make them overflow.
_MIN_REPETITION_PENALTY = 1e-20
# The lists of banned ids that are kept on the device. A model's requests use only a few different ones.
_CACHED_BANS = 16


class Sampled:
    """For each row, the token chosen and then the likeliest few, if any are wanted.

    Log probabilities are at temperature 1, and NaN for non-finite logits. `logits` is overwritten. No row's
    result depends on another row. The work is done on the logits' device, and only `candidates` waits for it.
    """

    def __init__(self, logits: Tensor, sampled_rows: list[SampledRow]) -> None:
        device, sequences = logits.device, [sequence for sequence, _ in sampled_rows]
        generated = [len(tokens) - sequence.prompt_length for sequence, tokens in sampled_rows]
        _adjust(logits, sampled_rows)
        bans = [
            _bans_of_row(sequence, count, logits)
            for sequence, count in zip(sequences, generated, strict=True)
        ]
        # One fill for all rows that have the same bans.
        for rows in _rows_by(map(id, bans)).values():
            flat_indices = indices(rows, device)[:, None] * logits.shape[1] + bans[rows[0]]
            logits.view(-1).index_fill_(0, flat_indices.view(-1), -torch.inf)

        # NumPy's argmax is ten times faster than PyTorch's on a CPU.
        self.tokens = torch.from_numpy(logits.numpy().argmax(1)) if device == CPU else logits.argmax(1)
        logprobs = logits.log_softmax(1)
        if rows := [row for row, sequence in enumerate(sequences) if _draws_randomly(sequence)]:
            settings = [sequences[row].request.sampling for row in rows]
            uniforms = [_uniform(sequences[row], generated[row]) for row in rows]
            drawn = indices(rows, device)
            self.tokens.index_copy_(0, drawn, _draw(logits[drawn], settings, uniforms))

        # Pairs of tokens and log probabilities: the chosen ones, then one for each number of top tokens.
        results = [self.tokens[:, None], logprobs.gather(1, self.tokens[:, None])]
        self._rows = [list(range(len(sampled_rows)))]  # the rows that each pair is for
        for count, rows in _rows_by(sequence.num_top_tokens for sequence in sequences).items():
            if count:
                selected = indices(rows, device)
                top_tokens = logits[selected].topk(min(count, logits.shape[1])).indices
                results += [top_tokens, logprobs[selected[:, None], top_tokens]]
                self._rows.append(rows)
        self._watched = [
            (row, watched)
            for row, (sequence, tokens) in enumerate(sampled_rows)
            for watched in sequence.watched(tokens)
        ]
        if self._watched:
            places = np.concatenate([row * logprobs.shape[1] + each.tokens for row, each in self._watched])
            results.append(logprobs.flatten().index_select(0, indices(places, device)))
        self._results = Download(results, device)

    def candidates(self) -> list[list[Candidate]]:
        """Wait for the device, and give each row's chosen token and then its top and watched ones."""
        candidates: list[list[Candidate]] = [[] for _ in self._rows[0]]
        tensors = self._results.wait()
        results = [result.tolist() for result in tensors[: 2 * len(self._rows)]]
        for part in zip(self._rows, results[::2], results[1::2], strict=True):
            for row, tokens, logprobs in zip(*part, strict=True):
                candidates[row] += zip(tokens, logprobs, strict=True)
        first, values = 0, tensors[-1].numpy()
        for row, watched in self._watched:
            own = values[first : (first := first + len(watched.tokens))]
            candidates[row] += promising(watched, own, candidates[row][0][1])
        return candidates


def _draws_randomly(sequence: Sequence) -> bool:
    return sequence.request.sampling.temperature > 0 and not sequence.open_choices


def _rows_by(keys: Iterable[int]) -> dict[int, list[int]]:
    """The indices at which each key occurs."""
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows


def _adjust(logits: Tensor, sampled_rows: list[SampledRow]) -> None:
    """Apply the biases, the penalties and the banned phrases, in place, with one operation for all rows.

    Audio and embeddings have no token ids, so they give nothing to penalise.
    """
    # Each maps an index into the flattened logits to a number.
    biases: dict[int, float] = {}
    divisors: dict[int, float] = {}
    costs: dict[int, float] = {}
    for row, (sequence, tokens) in enumerate(sampled_rows):
        request, sampling, start = sequence.request, sequence.request.sampling, row * logits.shape[1]
        if not request.adjusts_logits or sequence.open_choices:
            continue
        generated = [token for token in tokens[sequence.prompt_length :] if token is not None]
        biases |= {start + token: bias for token, bias in request.logit_bias}
        penalty = max(sampling.repetition_penalty, _MIN_REPETITION_PENALTY)
        penalised = tokens if request.penalise_prompt else generated
        divisors |= {start + token: penalty for token in penalised if token is not None}
        for token, count in Counter(generated).items():
            costs[start + token] = sampling.frequency_penalty * count + sampling.presence_penalty
        for *prefix, last in request.banned_phrases:
            if generated[len(generated) - len(prefix) :] == prefix:
                costs[start + last] = torch.inf
    _update(logits, biases, torch.add)
    _update(logits, divisors, lambda scores, by: torch.where(scores > 0, scores / by, scores * by))
    _update(logits, costs, torch.sub)


def _update(logits: Tensor, numbers: dict[int, float], combine: Callable[[Tensor, Tensor], Tensor]) -> None:
    if numbers:
        flat, places = logits.view(-1), indices([*numbers], logits.device)
        values = upload(torch.tensor([*numbers.values()], dtype=logits.dtype), logits.device)
        flat.index_copy_(0, places, combine(flat.index_select(0, places), values))


def _bans_of_row(sequence: Sequence, generated: int, logits: Tensor) -> Tensor:
    """The ids that a row may not take. Rows with the same bans get the same tensor."""
    request, vocab_size, device = sequence.request, logits.shape[1], logits.device
    if sequence.open_choices:
        return _banned_ids((), sequence.open_choices[sequence.num_known].candidates, vocab_size, device)
    early = request.suppressed_first if generated == 0 else ()
    if generated < request.min_tokens:
        early += request.stop_tokens
    if early:
        return _banned_ids(request.suppressed + early, request.allowed, vocab_size, device)
    if sequence not in _STEADY_BANS:
        _STEADY_BANS[sequence] = _banned_ids(request.suppressed, request.allowed, vocab_size, device)
    return _STEADY_BANS[sequence]


@lru_cache(maxsize=_CACHED_BANS)
def _banned_ids(
    banned: tuple[int, ...], allowed: tuple[int, ...], vocab_size: int, device: torch.device
) -> Tensor:
    """The ids that are `banned` or, if any are `allowed`, not among those."""
    mask = np.full(vocab_size, bool(allowed))
    mask[list(allowed)] = False
    mask[list(banned)] = True
    return upload(torch.from_numpy(np.flatnonzero(mask)), device)


def _uniform(sequence: Sequence, generated: int) -> float:
    """A number in [0, 1) that stays the same in any batch and after any recomputation."""
    key = (sequence.request.sampling.seed, *sequence.request.seed_key, generated)
    bits = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest())
    return (bits >> 11) / 2**53  # A float holds 53 of the 64 exactly.


def _draw(logits: Tensor, settings: list[Sampling], uniforms: list[float]) -> Tensor:
    """A token for each row, by inverting its cumulative distribution after top-k, top-p and min-p."""

    def column(values: list[float]) -> Tensor:
        return upload(torch.tensor(values, dtype=torch.float64), logits.device)[:, None]

    relative = logits.double() - logits.amax(1, keepdim=True)
    # The likeliest token has weight 1.
    weights = (relative / column([sampling.temperature for sampling in settings])).exp()
    top_ks = {row: s.top_k for row, s in enumerate(settings) if 0 < s.top_k < logits.shape[1]}
    if top_ks:
        rows = indices([*top_ks], logits.device)
        own = weights.index_select(0, rows)
        ranks = indices([*top_ks.values()], logits.device)[:, None] - 1
        least = own.topk(max(top_ks.values())).values.gather(1, ranks)
        weights.index_copy_(0, rows, own.masked_fill_(own < least, 0))
    if top_ps := {row: sampling.top_p for row, sampling in enumerate(settings) if sampling.top_p < 1}:
        rows = indices([*top_ps], logits.device)
        own = weights.index_select(0, rows)
        ordered = own.sort(descending=True).values
        cumulative = ordered.cumsum(1)
        last = (cumulative < column([*top_ps.values()]) * cumulative[:, -1:]).sum(1, keepdim=True)
        weights.index_copy_(0, rows, own.masked_fill_(own < ordered.gather(1, last), 0))
    weights.masked_fill_(weights < column([sampling.min_p for sampling in settings]), 0)
    cumulative = weights.cumsum(1)
    return (cumulative <= column(uniforms) * cumulative[:, -1:]).sum(1).clamp(max=logits.shape[1] - 1)
