"""Where the sound lies that each of the encoder's rows stands for.

The encoder's late layers move sounds between rows, so that every token finds a row of its own. A token's
row can therefore be a quarter of a second early or late. A few attention heads do that moving, and where
they look shows where the sound came from.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stapes.ops.devices import upload


@dataclass(frozen=True)
class AlignmentHeads:
    """The heads of one checkpoint, and the line from the mean of where they look to a shift, in rows."""

    heads: tuple[tuple[int, int], ...]  # as (layer, head), at most one for each layer
    gain: float
    offset: float

    def shifts(self, centres: Sequence[Tensor]) -> Tensor:
        return self.gain * torch.stack([*centres]).mean(0) + self.offset


# Of all 192 heads, these three best predict the word starts of the AMI corpus's meeting ES2002a, from which
# the line is too.
TDT_V3 = AlignmentHeads(((17, 1), (19, 5), (20, 1)), gain=1.4, offset=-0.5)

# Such a head gives next to no weight to rows that are further away.
REACH = 4


def attention_centres(
    q: Tensor, k: Tensor, positions: Tensor, position_bias: Tensor, offsets: Tensor
) -> Tensor:
    """For each row, the mean distance to the nearby rows that one head attends to.

    The arguments are that head's part of those of `Backend.relative_attention`.
    """
    q, k = q.float(), k.float()
    middle = positions.shape[1] // 2
    nearby_keys = F.pad(k, (0, 0, REACH, REACH)).unfold(0, 2 * REACH + 1, 1)
    nearby_positions = positions[:, middle - REACH : middle + REACH + 1]
    scores = (q[:, :, None] * nearby_keys + (q + position_bias)[:, :, None] * nearby_positions).sum(1)
    clips = upload(torch.repeat_interleave(offsets.diff()), q.device)
    same_clip = F.pad(clips, (REACH, REACH), value=-1).unfold(0, 2 * REACH + 1, 1) == clips[:, None]
    weights = (scores * q.shape[1] ** -0.5).masked_fill(~same_clip, -torch.inf).softmax(1)
    return torch.sum(weights * torch.arange(-REACH, REACH + 1, device=q.device), 1)
