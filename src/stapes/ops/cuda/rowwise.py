"""The steps between the products, in Triton. Each computes in float32 and rounds once, as it stores."""

import triton
import triton.language as tl


@triton.jit
def normalise(x, weight, bias, out, x_stride, epsilon, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """A layer norm, or without `bias` an RMS norm. The grid is the rows."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    own = columns < WIDTH
    values = tl.load(x + row * x_stride + columns, own, other=0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(own, values - tl.sum(values, 0) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon) * tl.load(weight + columns, own)
    if bias is not None:
        values += tl.load(bias + columns, own)
    tl.store(out + row * WIDTH + columns, values, own)


@triton.jit
def gated_silu(x, out, x_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The grid is (rows, blocks of a row of `out`)."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = columns < WIDTH
    gate = tl.load(x + row * x_stride + columns, own).to(tl.float32)
    up = tl.load(x + row * x_stride + WIDTH + columns, own).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, own)


@triton.jit
def rotate_heads(
    x,
    turns,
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
    columns, own = heads * (2 * HALF) + within, (heads < HEADS) & in_half
    low = tl.load(x + row * x_stride + columns, own, other=0.0).to(tl.float32)
    high = tl.load(x + row * x_stride + HALF + columns, own, other=0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= scale * tl.load(weight + within, in_half)
        high *= scale * tl.load(weight + HALF + within, in_half)
    cosine = tl.load(turns + row * (2 * HALF) + within, in_half)
    sine = tl.load(turns + row * (2 * HALF) + HALF + within, in_half)
    places = out + row * (HEADS * 2 * HALF) + columns
    tl.store(places, low * cosine - high * sine, own)
    tl.store(places + HALF, high * cosine + low * sine, own)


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
    own, slot = (rows < count) & (within < SIZE), tl.load(slots + rows, rows < count, other=0)
    keys, place = layer + slot // PAGE * page_stride + head * (PAGE * SIZE), slot % PAGE
    tl.store(keys + within * PAGE + place, tl.load(k + rows * k_stride + head * SIZE + within, own), own)
    values = keys + HEADS * PAGE * SIZE
    tl.store(values + place * SIZE + within, tl.load(v + rows * v_stride + head * SIZE + within, own), own)
