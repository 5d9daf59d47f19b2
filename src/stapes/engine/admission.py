"""Checks on a request, made before it can share a step with any other."""

from collections.abc import Iterable

import numpy as np

from stapes.engine.beams import BeamSearch
from stapes.engine.messages import Request
from stapes.engine.sequence import Sequence
from stapes.errors import InvalidRequestError
from stapes.models.family import ModelSpec
from stapes.models.prompt import Audio, Choice, Embeddings, Part, Tokens, Watch
from stapes.ops.pages import pages_for


def admit(request: Request, spec: ModelSpec, max_length: int, pool_pages: int) -> Sequence:
    for part in request.prompt:
        _check_part(part, spec)
    for name in ("stop_tokens", "suppressed", "suppressed_first", "allowed", "forced", "draft"):
        _check_ids(getattr(request, name), spec, name)
    _check_ids((token for token, _ in request.logit_bias), spec, "logit_bias")
    _check_ids((token for phrase in request.banned_phrases for token in phrase), spec, "bad_words")
    if request.max_tokens <= len(request.forced):
        raise InvalidRequestError("max_tokens leaves nothing to generate", param="max_tokens")
    if request.beams < 1:
        raise InvalidRequestError("a search needs at least one beam", param="beam_size")
    sequence = (BeamSearch if request.beams > 1 else Sequence)(request, spec)
    if spec.cross_attention and len(sequence.clips) != 1:
        raise InvalidRequestError(f"this model takes one clip, not {len(sequence.clips)}", param="prompt")
    endings = [ending for choice in sequence.open_choices.values() for ending in choice.endings]
    length = len(sequence.tokens) + max(map(len, endings), default=0)
    if length >= max_length:
        raise InvalidRequestError(
            f"the prompt takes {length} positions, which leaves no room for output within "
            f"the model's length of {max_length}",
            param="prompt",
        )
    room = (pool_pages - pages_for(sequence.cross_rows)) // pages_for(
        min(length + request.max_tokens, max_length)
    )
    if request.beams > room:
        raise InvalidRequestError(
            f"the cache has room for {room} beams, not {request.beams}; raise --kv-cache-memory-bytes",
            param="beam_size",
        )
    if request.beams == 1:
        sequence.draft = request.draft[
            : min(request.max_tokens - len(request.forced), max_length - length) - 1
        ]
    return sequence


def _check_part(part: Part, spec: ModelSpec) -> None:
    match part:
        case Tokens(ids):
            _check_ids(ids, spec, "prompt")
        case Choice(candidates):
            _require(bool(candidates), "a choice needs at least one candidate")
            _check_ids(candidates, spec, "prompt")
        case Watch(token):
            _check_ids([token], spec, "prompt")
        case Audio(pcm):
            _require(
                len(pcm) % 4 == 0 and 0 < len(part.samples) <= spec.window_samples,
                f"a clip must hold from 1 to {spec.window_samples} samples, not {len(pcm) / 4:.10g}",
            )
            _require(bool(np.isfinite(part.samples).all()), "the audio holds NaN or infinity")
        case Embeddings(data, width):
            _require(
                width == spec.hidden_size and bool(data) and len(data) % (4 * width) == 0,
                f"embeddings must be one or more rows of {spec.hidden_size} values",
            )
            _require(bool(np.isfinite(part.rows).all()), "the embeddings hold NaN or infinity")


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise InvalidRequestError(complaint, param="prompt")


def _check_ids(ids: Iterable[int], spec: ModelSpec, param: str) -> None:
    for token in ids:
        if not 0 <= token < spec.vocab_size:
            raise InvalidRequestError(
                f"token {token} is outside the vocabulary of {spec.vocab_size}", param=param
            )
