"""Checking a request for everything that could make it fail later, in a batch with others."""

from collections.abc import Iterable

import numpy as np

from stapes.engine.decoder.beam_search import BeamSearch
from stapes.engine.decoder.hotword_search import HotwordSearch
from stapes.engine.decoder.sequence import Sequence
from stapes.engine.hotwords.trie import make_trie
from stapes.engine.messages import GenerateRequest
from stapes.errors import InvalidRequestError
from stapes.models.interfaces import DecoderSpec
from stapes.models.prompt import Audio, Choice, Embeddings, Part, SpanProbe, TokenProbe, Tokens
from stapes.ops.pages import pages_for


def admit(request: GenerateRequest, spec: DecoderSpec, max_length: int, pool_pages: int) -> Sequence:
    """The request's sequence. Raises InvalidRequestError if the model or the pool could not run it."""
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
    trie = make_trie(request.boosts, spec.vocab_size) if request.boosts else None
    sequence: Sequence
    if request.beams > 1:
        sequence = BeamSearch(request, spec, trie)
    else:
        sequence = HotwordSearch(request, spec, trie) if trie else Sequence(request, spec)
    if spec.cross_attention and len(sequence.clips) != 1:
        raise InvalidRequestError(f"this model takes one clip, not {len(sequence.clips)}", param="prompt")
    for start, stop in sequence.span_probe.spans if sequence.span_probe else ():
        _require(0 <= start < stop <= len(sequence.clips[0].samples), "a probe's span must lie in the clip")
    endings = [ending for choice in sequence.open_choices.values() for ending in choice.endings]
    length = len(sequence.tokens) + max(map(len, endings), default=0)
    if length >= max_length:
        raise InvalidRequestError(
            f"the prompt takes {length} positions, which leaves no room for output within "
            f"the model's length of {max_length}",
            param="prompt",
        )
    pages_per_beam = pages_for(min(length + request.max_tokens, max_length))
    max_beams = (pool_pages - pages_for(sequence.cross_rows)) // pages_per_beam
    if request.beams > max_beams:
        raise InvalidRequestError(
            f"the cache has room for {max_beams} beams, not {request.beams}; raise --kv-cache-memory-bytes",
            param="beam_size",
        )
    if request.beams == 1:
        sequence.beam_width = min(sequence.beam_width, max_beams)  # Hotwords make do with the room there is.
        # A draft that is right gives one token more than it holds.
        tokens_left = min(request.max_tokens - len(request.forced), max_length - length)
        sequence.draft = request.draft[: tokens_left - 1]
    return sequence


def _check_part(part: Part, spec: DecoderSpec) -> None:
    match part:
        case Tokens(ids):
            _check_ids(ids, spec, "prompt")
        case Choice(candidates):
            _require(bool(candidates), "a choice needs at least one candidate")
            _check_ids(candidates, spec, "prompt")
        case TokenProbe(token):
            _check_ids([token], spec, "prompt")
        case SpanProbe(token, candidates, spans):
            _require(spec.cross_attention, "this model cannot listen to a part of a clip")
            _require(bool(candidates and spans), "a probe needs at least one candidate and one span")
            _check_ids([token, *candidates], spec, "prompt")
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


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidRequestError(message, param="prompt")


def _check_ids(ids: Iterable[int], spec: DecoderSpec, param: str) -> None:
    for token in ids:
        if not 0 <= token < spec.vocab_size:
            raise InvalidRequestError(
                f"token {token} is outside the vocabulary of {spec.vocab_size}", param=param
            )
