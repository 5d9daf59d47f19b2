"""The steps between the matrix products, in Triton. Each computes in float32 and rounds once, on storing."""

import triton
import triton.language as tl


@triton.jit
def normalise(x, weight, bias, out, x_stride, epsilon, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """A layer norm, or without `bias` an RMS norm. The grid is the rows."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    mask = columns < WIDTH
    values = tl.load(x + row * x_stride + columns, mask, other=0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values, 0) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon) * tl.load(weight + columns, mask)
    if bias is not None:
        values += tl.load(bias + columns, mask)
    tl.store(out + row * WIDTH + columns, values, mask)


@triton.jit
def gated_silu(x, out, x_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The grid is (rows, blocks of a row of `out`)."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate = tl.load(x + row * x_stride + columns, mask).to(tl.float32)
    up = tl.load(x + row * x_stride + WIDTH + columns, mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask)


@triton.jit
def rotate_heads(
    x,
    cos_sin,
    weight,
    out,
    x_stride,
    epsilon,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
):
    """The grid is the rows."""
    row, heads = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HEADS)[:, None]
    within = tl.arange(0, PADDED_HALF)[None, :]
    in_half = within < HALF
    columns, mask = heads * (2 * HALF) + within, (heads < HEADS) & in_half
    low = tl.load(x + row * x_stride + columns, mask, other=0.0).to(tl.float32)
    high = tl.load(x + row * x_stride + HALF + columns, mask, other=0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= scale * tl.load(weight + within, in_half)
        high *= scale * tl.load(weight + HALF + within, in_half)
    cosine = tl.load(cos_sin + row * (2 * HALF) + within, in_half)
    sine = tl.load(cos_sin + row * (2 * HALF) + HALF + within, in_half)
    targets = out + row * (HEADS * 2 * HALF) + columns
    tl.store(targets, low * cosine - high * sine, mask)
    tl.store(targets + HALF, high * cosine + low * sine, mask)


@triton.jit(do_not_specialize=["count"])
def write_cache(
    k,
    v,
    slots,
    layer,
    count,
    k_stride,
    v_stride,
    page_stride,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    PAGE: tl.constexpr,
):
    """The grid is (blocks of ROWS, heads). Keys are stored transposed, so neighbouring rows go together."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    head, within = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    mask, slot = (rows < count) & (within < SIZE), tl.load(slots + rows, rows < count, other=0)
    keys, in_page = layer + slot // PAGE * page_stride + head * (PAGE * SIZE), slot % PAGE
    tl.store(keys + within * PAGE + in_page, tl.load(k + rows * k_stride + head * SIZE + within, mask), mask)
    values = keys + HEADS * PAGE * SIZE
    tl.store(
        values + in_page * SIZE + within, tl.load(v + rows * v_stride + head * SIZE + within, mask), mask
    )
