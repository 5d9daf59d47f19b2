"""The int8 scheme in plain PyTorch. csrc/kernels/quantize.h is its fast twin.

Weights and activations both get one scale per row. First each block of 128 columns is rotated by a
Hadamard matrix. The two rotations cancel in the product, and meanwhile an outlier is spread over its block
instead of setting the scale for the whole row.

The scale then keeps three limits, which let a CPU without VNNI sum in 16 bits and still be exact:
no value passes 127; no pair of activations sums past 128, so `vpmaddubsw` cannot saturate; and the 32
values that share a 16-bit SIMD lane have a norm under 181, so by Cauchy-Schwarz their dot product fits.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stapes.ops.backend import LinearWeights

# Raise this when quantisation, calibration, folding or the probe speech changes. Cached weights and verdicts
# are then made again, and engine/startup/verdicts.json must be too (tools/measure_verdicts.py).
NUMERICS_VERSION = 2

ROTATION_BLOCK = 128
_MAX_VALUE = 127
_MAX_LANE_NORM = 178  # Rounding 32 values adds at most 2.83, which keeps it under 181.
# Bounds how far the weights of a channel that is nearly unused are scaled up.
_MIN_BALANCE_FACTOR = 1e-2


def padded_columns(columns: int) -> int:
    """Round up to a whole number of rotation blocks."""
    return -(-columns // ROTATION_BLOCK) * ROTATION_BLOCK


@dataclass(frozen=True)
class Balance:
    """Factors per input channel that leave the product unchanged and make both sides easier to round."""

    activation_scale: Tensor
    weight_scale: Tensor
    bias: Tensor | None


def balance(weights: LinearWeights) -> Balance:
    """Fold the norm's weight and bias into the layer, then split each channel's size between both sides.

    The sums are NumPy's, because PyTorch's depend on the thread count.
    """
    weight, bias = weights.weight.float().numpy(), weights.bias
    gain = np.ones(weight.shape[1], np.float32)
    if weights.norm is not None:
        gain = weights.norm.weight.float().numpy()
        shift = torch.from_numpy(np.einsum("oi,i->o", weight, weights.norm.bias.float().numpy()))
        bias = shift if bias is None else shift + bias
    sizes = np.sqrt(np.einsum("oi,oi->i", weight, weight)) * np.abs(gain)
    if weights.input_sizes is not None:
        sizes /= weights.input_sizes
    factors = np.sqrt(sizes / (sizes.mean() + 1e-30)).clip(min=_MIN_BALANCE_FACTOR)
    # The signs are random, or the rotation would gather a row's mean into one outlier.
    factors *= np.random.RandomState(0).choice(np.array([-1, 1], np.float32), len(factors))
    return Balance(
        torch.from_numpy(factors), torch.from_numpy(gain / factors), None if bias is None else bias.float()
    )


@cache
def _hadamard() -> Tensor:
    indices = range(ROTATION_BLOCK)
    return torch.tensor([[(-1.0) ** (i & j).bit_count() for j in indices] for i in indices])


def _quantize(x: Tensor, *, limit_pairs: bool) -> tuple[Tensor, Tensor]:
    """Rotate and round each row. Returns the int8 values and a scale per row."""
    rows, columns = x.shape
    blocks = F.pad(x, (0, padded_columns(columns) - columns)).view(rows, -1, ROTATION_BLOCK)
    rotated = (blocks @ _hadamard()).flatten(1)
    peak = rotated.abs().amax(1)
    if limit_pairs:
        peak = peak.maximum(rotated.view(rows, -1, 2).sum(2).abs().amax(1))
    lane_norms = rotated.view(rows, -1, 16, 2, 2).square().sum((2, 4)).sqrt()
    scales = (peak / _MAX_VALUE).maximum(lane_norms.amax((1, 2)) / _MAX_LANE_NORM).clamp(min=1e-15)
    return (rotated / scales[:, None]).round().to(torch.int8), scales


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise activations. Returns the int8 values and a scale per row."""
    return _quantize(x, limit_pairs=True)


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise a weight matrix. Its scales also undo the gain of the two rotations."""
    values, scales = _quantize(weight, limit_pairs=False)
    return values, scales / ROTATION_BLOCK
