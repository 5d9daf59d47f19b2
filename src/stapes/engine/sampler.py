"""Candidates for each row of logits, each by its own request's settings."""

import hashlib
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stapes.engine.sampling import Sampling
from stapes.engine.sequence import Candidate, Sequence


def sample(logits: Tensor, lanes: list[tuple[Sequence, list[int | None]]]) -> list[list[Candidate]]:
    """For each row, the token chosen and then the likeliest few, if any are wanted. A lane is a sequence
    and the tokens that its row follows.

    Log probabilities are at temperature 1, and NaN for non-finite logits. `logits` is overwritten. No
    row's result depends on another row.
    """
    if not lanes:
        return []
    sequences = [sequence for sequence, _ in lanes]
    for row, (sequence, before) in enumerate(lanes):
        request = sequence.request
        if (
            request.sampling.penalises or request.logit_bias or request.banned_phrases
        ) and not sequence.open_choices:
            _adjust(logits[row], sequence, before)
    vocabulary = logits.shape[1]
    generated = [len(before) - sequence.prompt_length for sequence, before in lanes]
    banned = [
        _banned(sequence, generated[row], vocabulary) + row * vocabulary
        for row, sequence in enumerate(sequences)
    ]
    logits.view(-1).index_fill_(0, torch.from_numpy(np.concatenate(banned)), -torch.inf)

    tokens = logits.numpy().argmax(1)  # Ten times faster than PyTorch's on a CPU.
    logprobs = logits.log_softmax(1).numpy()
    drawn = [i for i, s in enumerate(sequences) if s.request.sampling.temperature > 0 and not s.open_choices]
    if drawn:
        settings = [sequences[row].request.sampling for row in drawn]
        uniforms = [_uniform(sequences[row], generated[row]) for row in drawn]
        tokens[drawn] = _draw(logits[drawn], settings, uniforms).numpy()
    offers = [[token] for token in tokens.tolist()]
    for row, sequence in enumerate(sequences):
        if wanted := sequence.candidates_wanted:
            offers[row] += logits[row].topk(min(wanted, vocabulary)).indices.tolist()
    return [[(token, float(logprobs[row, token])) for token in offer] for row, offer in enumerate(offers)]


def _adjust(logits: Tensor, sequence: Sequence, tokens: list[int | None]) -> None:
    """Audio and embeddings have no token ids, so they give nothing to penalise."""
    request, sampling = sequence.request, sequence.request.sampling
    generated = tokens[sequence.prompt_length :]
    if request.logit_bias:
        biased, biases = zip(*request.logit_bias, strict=True)
        logits.numpy()[list(biased)] += np.array(biases, np.float32)
    seen = torch.tensor(
        list({*(tokens if request.penalise_prompt else generated)} - {None}), dtype=torch.int64
    )
    # Bounded, so that an extreme penalty cannot overflow.
    penalty, scores = max(sampling.repetition_penalty, 1e-20), logits[seen]
    logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    said, counts = torch.tensor(generated, dtype=torch.int64).unique(return_counts=True)
    logits[said] -= sampling.frequency_penalty * counts + sampling.presence_penalty
    for *opening, last in request.banned_phrases:
        if generated[len(generated) - len(opening) :] == opening:
            logits[last] = -torch.inf


def _banned(sequence: Sequence, generated: int, vocabulary: int) -> NDArray[np.int64]:
    if sequence.open_choices:
        return _all_but(sequence.open_choices[sequence.known].candidates, vocabulary)
    request = sequence.request
    banned = request.suppressed + request.suppressed_first * (generated == 0)
    banned += request.stop_tokens * (generated < request.min_tokens)
    if request.allowed:
        return np.concatenate([_as_array(banned), _all_but(request.allowed, vocabulary)])
    return _as_array(banned)


@lru_cache(maxsize=16)
def _as_array(tokens: tuple[int, ...]) -> NDArray[np.int64]:
    return np.array(tokens, np.int64)


@lru_cache(maxsize=4)
def _all_but(tokens: tuple[int, ...], vocabulary: int) -> NDArray[np.int64]:
    return np.delete(np.arange(vocabulary, dtype=np.int64), tokens)


def _uniform(sequence: Sequence, generated: int) -> float:
    """A number in [0, 1) that stays the same in any batch and after any recomputation."""
    key = (sequence.request.sampling.seed, *sequence.request.draw_key, generated)
    return (int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 11) / 2**53


def _draw(logits: Tensor, settings: list[Sampling], uniforms: list[float]) -> Tensor:
    def column(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64)[:, None]

    relative = logits.double() - logits.amax(1, keepdim=True)
    # The likeliest token has weight 1.
    weights = (relative / column([sampling.temperature for sampling in settings])).exp()
    for row, sampling in zip(weights, settings, strict=True):
        if 0 < sampling.top_k < len(row):
            row[row < row.topk(sampling.top_k).values[-1]] = 0
        if sampling.top_p < 1:
            ordered = row.sort(descending=True).values
            running = ordered.cumsum(0)
            row[row < ordered[(running < sampling.top_p * running[-1]).sum()]] = 0
    weights[weights < column([sampling.min_p for sampling in settings])] = 0
    running = weights.cumsum(1)
    return (running <= column(uniforms) * running[:, -1:]).sum(1).clamp(max=logits.shape[1] - 1)
