"""Attention in Triton: blocks of keys with a running softmax, in float32 whatever the operands are."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _update_softmax(scores, values, row_max, total, result):
    """Adds a block of keys to the running softmax. `scores` are scaled by log2(e), for exp2."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
    result = tl.dot(weights.to(values.dtype), values, result * rescale[:, None], input_precision="ieee")
    return new_max, total * rescale + tl.sum(weights, 1), result


@triton.jit
def _attend(
    queries,
    k,
    v,
    key_bias,
    k_stride,
    v_stride,
    count,
    in_head,
    row_max,
    total,
    result,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Adds `count` keys to the running softmax. `k` and `v` point at the head's columns in the first."""
    for block in range(0, count, KEYS):
        keys = block + tl.arange(0, KEYS)
        present = (keys < count)[:, None] & in_head
        block_keys = tl.load(k + keys[:, None] * k_stride, present, other=0.0)
        if key_bias is None:
            bias = tl.where(keys < count, 0.0, -float("inf"))
        else:
            bias = tl.load(key_bias + keys, keys < count, other=-float("inf")) * _LOG2_E
        scores = tl.dot(queries, tl.trans(block_keys), input_precision="ieee")
        scores = scores * (SIZE**-0.5 * _LOG2_E) + bias[None, :]
        values = tl.load(v + keys[:, None] * v_stride, present, other=0.0)
        row_max, total, result = _update_softmax(scores, values, row_max, total, result)
    return row_max, total, result


@triton.jit(do_not_specialize=["num_shared"])
def packed_attention(
    q,
    k,
    v,
    offsets,
    key_bias,
    out,
    shared_k,
    shared_v,
    shared_bias,
    shared_firsts,
    num_shared,
    q_stride,
    k_stride,
    v_stride,
    out_stride,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """The grid is (blocks of ROWS in the longest sequence, heads, sequences). Shared keys are optional."""
    start, stop = tl.load(offsets + tl.program_id(2)), tl.load(offsets + tl.program_id(2) + 1)
    first = start + tl.program_id(0) * ROWS
    if first >= stop:
        return
    rows, within = first + tl.arange(0, ROWS), tl.arange(0, PADDED)
    columns, in_head = (tl.program_id(1) * SIZE + within)[None, :], (within < SIZE)[None, :]
    mask = (rows < stop)[:, None] & in_head
    queries = tl.load(q + rows[:, None] * q_stride + columns, mask, other=0.0)

    row_max, total = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, PADDED], tl.float32)
    if key_bias is not None:
        key_bias += start
    k, v, count = k + start * k_stride + columns, v + start * v_stride + columns, (stop - start).to(tl.int32)
    row_max, total, result = _attend(
        queries, k, v, key_bias, k_stride, v_stride, count, in_head, row_max, total, result, SIZE, KEYS
    )
    if shared_k is not None:
        skipped = tl.load(shared_firsts + tl.program_id(2)).to(tl.int32)
        at, left = skipped * out_stride + columns, num_shared - skipped
        sk, sv, bias = shared_k + at, shared_v + at, shared_bias + skipped
        row_max, total, result = _attend(
            queries, sk, sv, bias, out_stride, out_stride, left, in_head, row_max, total, result, SIZE, KEYS
        )
    tl.store(out + rows[:, None] * out_stride + columns, result / total[:, None], mask)


@triton.jit
def relative_attention(
    q,
    k,
    v,
    positions,
    position_bias,
    offsets,
    out,
    q_stride,
    k_stride,
    v_stride,
    out_stride,
    DISTANCES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
):
    """The grid is as for `packed_attention`. `positions` has a row for each of the DISTANCES."""
    start, stop = tl.load(offsets + tl.program_id(2)), tl.load(offsets + tl.program_id(2) + 1)
    first = start + tl.program_id(0) * ROWS
    if first >= stop:
        return
    steps, within = tl.arange(0, ROWS), tl.arange(0, PADDED)
    columns, in_head = (tl.program_id(1) * SIZE + within)[None, :], (within < SIZE)[None, :]
    rows = first + steps
    mask = (rows < stop)[:, None] & in_head
    queries = tl.load(q + rows[:, None] * q_stride + columns, mask, other=0.0)
    moved = (queries + tl.load(position_bias + columns, in_head, other=0.0)).to(queries.dtype)
    # A square of queries and keys spans twice its side in distances. Each diagonal has one of them.
    diagonals = steps[None, :] - steps[:, None] + ROWS

    row_max, total = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, PADDED], tl.float32)
    for block in range(start, stop, ROWS):
        distances = (DISTANCES // 2 + block - first - ROWS + tl.arange(0, 2 * ROWS))[:, None]
        in_table = (distances >= 0) & (distances < DISTANCES) & in_head
        table = tl.load(positions + distances * out_stride + columns, in_table, other=0.0)
        scores = tl.gather(tl.dot(moved, tl.trans(table), input_precision="ieee"), diagonals, 1)
        keys = block + steps.to(tl.int64)
        present = (keys < stop)[:, None] & in_head
        block_keys = tl.load(k + keys[:, None] * k_stride + columns, present, other=0.0)
        scores = tl.dot(queries, tl.trans(block_keys), scores, input_precision="ieee")
        scores = tl.where((keys < stop)[None, :], scores * (SIZE**-0.5 * _LOG2_E), -float("inf"))
        values = tl.load(v + keys[:, None] * v_stride + columns, present, other=0.0)
        row_max, total, result = _update_softmax(scores, values, row_max, total, result)
    tl.store(out + rows[:, None] * out_stride + columns, result / total[:, None], mask)


@triton.jit
def paged_attention(
    q,
    layer,
    pages,
    page_starts,
    lengths,
    tiles,
    key_bias,
    out,
    q_stride,
    page_stride,
    out_stride,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    PAGE: tl.constexpr,
):
    """The grid is tiles times heads, so that heads which share their keys run side by side."""
    tile, head = tl.program_id(0) // (KEY_HEADS * GROUP), tl.program_id(0) % (KEY_HEADS * GROUP)
    if tiles is None:
        first = tile.to(tl.int64)
        stop = first + 1
    else:
        first, stop = tl.load(tiles + tile), tl.load(tiles + tile + 1)
    rows, within, in_page = first + tl.arange(0, ROWS), tl.arange(0, PADDED), tl.arange(0, PAGE)
    in_head = within < SIZE
    columns, mask = (head * SIZE + within)[None, :], (rows < stop)[:, None] & in_head[None, :]
    queries = tl.load(q + rows[:, None] * q_stride + columns, mask, other=0.0)
    context_lengths = tl.load(lengths + rows, rows < stop, other=1).to(tl.int32)
    longest, page_table = tl.max(context_lengths, 0), pages + tl.load(page_starts + first)

    row_max, total = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, PADDED], tl.float32)
    for index in range(tl.cdiv(longest, PAGE)):
        page, positions = tl.load(page_table + index), index * PAGE + in_page
        keys = layer + page * page_stride + head // GROUP * (PAGE * SIZE)
        # The keys' columns are read whole, which is faster. The rest of a page may hold anything, even NaN.
        page_keys = tl.load(keys + within[:, None] * PAGE + in_page[None, :], in_head[:, None], other=0.0)
        scores = tl.dot(queries, page_keys, input_precision="ieee") * (SIZE**-0.5 * _LOG2_E)
        if key_bias is not None:
            scores += tl.load(key_bias + page * PAGE + in_page)[None, :] * _LOG2_E
        scores = tl.where(positions[None, :] < context_lengths[:, None], scores, -float("inf"))
        values = tl.load(
            keys + KEY_HEADS * PAGE * SIZE + in_page[:, None] * SIZE + within[None, :],
            (positions < longest)[:, None] & in_head[None, :],
            other=0.0,
        )
        row_max, total, result = _update_softmax(scores, values, row_max, total, result)
    tl.store(out + rows[:, None] * out_stride + columns, result / total[:, None], mask)
