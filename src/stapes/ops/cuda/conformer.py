"""A FastConformer's convolutions in Triton, for all clips of a batch in one launch."""

import triton
import triton.language as tl


@triton.jit
def gated_depthwise(
    x,
    taps,
    bias,
    offsets,
    out,
    x_stride,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The grid is (blocks of ROWS in the longest sequence, blocks of COLUMNS, sequences)."""
    start, stop = tl.load(offsets + tl.program_id(2)), tl.load(offsets + tl.program_id(2) + 1)
    first = start + tl.program_id(0) * ROWS
    if first >= stop:
        return
    rows = (first + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    in_row = columns < WIDTH
    total = tl.zeros([ROWS, COLUMNS], tl.float32) + tl.load(bias + columns, in_row)
    for tap in tl.static_range(TAPS):
        read = rows + (tap - TAPS // 2)
        mask = (read >= start) & (read < stop) & in_row
        values = tl.load(x + read * x_stride + columns, mask, other=0.0).to(tl.float32)
        gates = tl.load(x + read * x_stride + WIDTH + columns, mask, other=0.0).to(tl.float32)
        total += values * tl.sigmoid(gates) * tl.load(taps + tap * WIDTH + columns, in_row)
    tl.store(out + rows * WIDTH + columns, total * tl.sigmoid(total), (rows < stop) & in_row)


@triton.jit
def halve(
    x,
    filters,
    offsets,
    out_offsets,
    out,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    IS_FIRST: tl.constexpr,
    PADDED_BINS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The grid is (output frames of the longest clip, blocks of channels, clips). Offsets count frames.

    The first convolution reads one channel for all of its own, and ends with a ReLU.
    """
    start, stop = tl.load(offsets + tl.program_id(2)), tl.load(offsets + tl.program_id(2) + 1)
    centre = start + 2 * tl.program_id(0)
    if centre >= stop:
        return
    bins = tl.arange(0, PADDED_BINS)[:, None]
    channels = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    is_channel = channels < CHANNELS
    total = tl.zeros([PADDED_BINS, BLOCK], tl.float32) + tl.load(
        filters + 9 * CHANNELS + channels, is_channel
    )
    for tap in tl.static_range(9):
        frame, read = centre + (tap // 3 - 1), 2 * bins + (tap % 3 - 1)
        mask = (frame >= start) & (frame < stop) & (read >= 0) & (read < BINS)
        if IS_FIRST:
            values = tl.load(x + frame * BINS + read, mask, other=0.0)
        else:
            values = tl.load(x + (frame * BINS + read) * CHANNELS + channels, mask & is_channel, other=0.0)
        total += values.to(tl.float32) * tl.load(filters + tap * CHANNELS + channels, is_channel)
    if IS_FIRST:
        total = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
    rows = (tl.load(out_offsets + tl.program_id(2)) + tl.program_id(0)) * (BINS // 2) + bins
    tl.store(out + rows * CHANNELS + channels, total, (bins < BINS // 2) & is_channel)
