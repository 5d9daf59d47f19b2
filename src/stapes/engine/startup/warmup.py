"""The requests that a decoder runs before it takes any: to warm up, and to measure its heaviest step."""

from dataclasses import replace

import numpy as np

from stapes.engine.decoder.scheduler import Limits
from stapes.engine.messages import GenerateRequest
from stapes.engine.probe import probe_clips
from stapes.engine.sampling import Sampling
from stapes.models.interfaces import DecoderSpec
from stapes.models.prompt import Audio, Part, Tokens

# Enough steps for the last of the heaviest requests to be admitted while the first still run.
_HEAVY_STEPS = 8
# The draft of one request. Enough such requests are sent to fill a step's budget of drafted tokens.
_DRAFT_TOKENS = 16
# The longest clip that fits is found to a tenth of a second.
_CLIP_STEP_SAMPLES = 1600


def short_request(spec: DecoderSpec, max_length: int) -> GenerateRequest:
    """Two tokens for a short clip, or without audio if the model takes none or has no room for it."""
    speech = _speech(spec)
    audio = [speech] if _fits(spec, max_length, len(speech.samples)) else []
    return GenerateRequest([*audio, Tokens((0,))], max_tokens=2)


def heaviest_requests(spec: DecoderSpec, max_length: int, limits: Limits) -> list[GenerateRequest]:
    """Requests that fill the encoder's budget, a step's positions, the batch and the drafts, and sample."""
    prompts: list[list[Part]] = []
    lengths = range(spec.window_samples, 0, -_CLIP_STEP_SAMPLES)
    if samples := next((length for length in lengths if _fits(spec, max_length, length)), 0):
        window = Audio(np.resize(_speech(spec).samples, samples).tobytes())
        count = limits.encoder_rows_per_step // spec.audio_rows(samples, fold=False) + 2
        prompts += [[window, Tokens((0,))]] * min(count, limits.max_sequences)

    tokens = max(min(max_length - _HEAVY_STEPS, limits.tokens_per_step), 1)
    audio = [_speech(spec)] if spec.cross_attention else []
    count = limits.tokens_per_step // tokens + 1
    prompts += [[*audio, Tokens((0,) * tokens)]] * min(count, limits.max_sequences)

    prompts += [list(short_request(spec, max_length).prompt)] * limits.max_sequences
    requests = [GenerateRequest(prompt, _HEAVY_STEPS, Sampling(temperature=1)) for prompt in prompts]

    drafting = replace(requests[-1], max_tokens=_DRAFT_TOKENS + 1, draft=(0,) * _DRAFT_TOKENS)
    count = min(limits.draft_tokens_per_step, limits.tokens_per_step) // _DRAFT_TOKENS + 1
    return requests + [drafting] * count


def _speech(spec: DecoderSpec) -> Audio:
    return Audio(min(probe_clips(), key=lambda clip: len(clip.text)).pcm(spec.window_samples), fold=True)


def _fits(spec: DecoderSpec, max_length: int, samples: int) -> bool:
    """Whether a clip leaves room for a token of prompt and some output."""
    return spec.cross_attention or (samples > 0 and spec.audio_rows(samples, fold=False) + 2 < max_length)
