"""The requests that an engine runs before it takes any."""

from dataclasses import replace

import numpy as np

from stapes.engine.decoder.scheduler import Limits
from stapes.engine.messages import GenerateRequest
from stapes.engine.probe import probe_clips
from stapes.engine.sampling import Sampling
from stapes.models.interfaces import DecoderSpec
from stapes.models.prompt import Audio, Part, Tokens

# Enough steps for the last of the requests to be admitted while the first still run.
_CROWDED_STEPS = 8
_DRAFT_TOKENS = 16


def short_request(spec: DecoderSpec, max_length: int) -> GenerateRequest:
    speech = _speech(spec)
    return GenerateRequest(
        [*[speech] * _fits(spec, max_length, len(speech.samples)), Tokens((0,))], max_tokens=2
    )


def heaviest_requests(spec: DecoderSpec, max_length: int, limits: Limits) -> list[GenerateRequest]:
    """They fill the encoder's budget, a step's positions, the batch and the drafts, and they draw."""
    prompts: list[list[Part]] = []
    # The longest clip that fits, to a tenth of a second.
    if samples := next((n for n in range(spec.window_samples, 0, -1600) if _fits(spec, max_length, n)), 0):
        window = Audio(np.resize(_speech(spec).samples, samples).tobytes())
        count = limits.encoder_rows_per_step // spec.audio_rows(samples, fold=False) + 2
        prompts += [[window, Tokens((0,))]] * min(count, limits.max_sequences)
    text = max(min(max_length - _CROWDED_STEPS, limits.tokens_per_step), 1)
    clip = [_speech(spec)] * spec.cross_attention
    prompts += [[*clip, Tokens((0,) * text)]] * min(limits.tokens_per_step // text + 1, limits.max_sequences)
    prompts += [short_request(spec, max_length).prompt] * limits.max_sequences
    requests = [GenerateRequest(prompt, _CROWDED_STEPS, Sampling(temperature=1)) for prompt in prompts]
    guessing = replace(requests[-1], max_tokens=_DRAFT_TOKENS + 1, draft=(0,) * _DRAFT_TOKENS)
    guesses = min(limits.drafted_per_step, limits.tokens_per_step) // _DRAFT_TOKENS + 1
    return requests + [guessing] * guesses


def _speech(spec: DecoderSpec) -> Audio:
    return Audio(min(probe_clips(), key=lambda clip: len(clip.text)).pcm(spec.window_samples), fold=True)


def _fits(spec: DecoderSpec, max_length: int, samples: int) -> bool:
    return spec.cross_attention or (samples > 0 and spec.audio_rows(samples, fold=False) + 2 < max_length)
