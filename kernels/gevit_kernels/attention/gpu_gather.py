"""The Triton kernels for the gradients that sum over pixels: of keys, values and embeddings.

Each key gathers from the queries that saw it, so the order of its sum is fixed.
"""

import triton
import triton.language as tl

from gevit_kernels.attention.gpu_softmax import entries, key_block, tap_entries
from gevit_kernels.attention.gpu_stencils import (
    KEY,
    QUERY,
    VALUE,
    Channels,
    Place,
    add_weighted,
    first_channel,
    locate,
    own_scratch,
    part_of,
    per_thread,
    store_channels,
    tap_at,
    threads,
    zero_channels,
)
from gevit_kernels.gpu import Pointer, Scalar, Tile, add_product, kernel

SIDE = tl.constexpr(16)  # of the smallest matrix product
STEP = tl.constexpr(32)


@triton.jit
def transposed_sum(
    sheet: Pointer,
    maps: Pointer,
    stride: Scalar,
    m: Tile,
    at: Place,
    index: Tile,
    count: Scalar,
    block_floats: Scalar,
    ELEMENTS: tl.constexpr,
    PLAN: tl.constexpr,
) -> Channels:
    """Σ_(t, i) sheet[p - t](m, t, i) maps[d, i, p - t], over the chunk's `count` pixels. The
    thread's own pixel p is number `index` of them, or lies before or past them."""
    sums = zero_channels(m + index, PLAN.D)
    for step in range(PLAN.TAPS):
        tap = tap_at(at, step, PLAN)
        inside = tap.inside & (index + tap.shift >= 0) & (index + tap.shift < count)
        theirs = own_scratch(sheet, index + tap.shift, block_floats, PLAN).taps
        visit, source = at.element * PLAN.TAPS + tap.back, per_thread(maps, tap.shift)
        for i in tl.range(ELEMENTS, loop_unroll_factor=PLAN.GATHER_UNROLL):
            weight = tl.load(tap_entries(theirs, visit, i, ELEMENTS, PLAN), inside, other=0.0)
            sums = add_weighted(sums, weight, source, stride, False)
            source += at.height * at.width
    return sums


@kernel
def gather_keys_and_values(
    scratch: Pointer,
    qkv: Pointer,
    start: Scalar,
    stop: Scalar,
    height: Scalar,
    width: Scalar,
    block_floats: Scalar,
    grad_out: Pointer,
    grad_qkv: Pointer,
    first_key: Scalar,
    last_key: Scalar,
    scale: Scalar,
    kept_scale: Scalar,
    PLAN: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """A thread has one pixel and one block of m. The grid's third axis picks keys or values."""
    at = locate(threads(PLAN), first_key, last_key + 1, height, width, PLAN.KEY_BLOCKS, PLAN)
    m, has_key = key_block(at.element, PLAN)
    index, count = at.index + (first_key - start).to(tl.int32), (stop - start).to(tl.int32)
    if tl.program_id(2) == 0:
        sheet = scratch + PLAN.scores
        maps, stride = part_of(qkv, QUERY, 0, at, PLAN)
        sums = transposed_sum(sheet, maps, stride, m, at, index, count, block_floats, PLAN.G, PLAN)
        targets, stride = part_of(grad_qkv, KEY, m, at, PLAN)
        store_channels(targets, stride, sums, scale, at.exists & has_key, ADD)
    else:
        sheet = scratch + PLAN.weights
        grads, stride = first_channel(grad_out, at.image, 0, at, PLAN.V, PLAN.D)
        sums = transposed_sum(sheet, grads, stride, m, at, index, count, block_floats, PLAN.V, PLAN)
        targets, stride = part_of(grad_qkv, VALUE, m, at, PLAN)
        store_channels(targets, stride, sums, kept_scale, at.exists & has_key, ADD)


@kernel
def gather_embeddings(
    scratch: Pointer,
    qkv: Pointer,
    start: Scalar,
    stop: Scalar,
    height: Scalar,
    width: Scalar,
    block_floats: Scalar,
    shares: Pointer,
    scale: Scalar,
    steps: Scalar,
    PLAN: tl.constexpr,
) -> None:
    """Σ_(p, g) grad_logits[slot] query[d], for `steps` runs of queries and one tile of [slot, d].
    `shares` is [programs, heads, slots, D]."""
    across: tl.constexpr = (PLAN.D + SIDE - 1) // SIDE
    slot = tl.program_id(2) // across * SIDE + tl.arange(0, SIDE)[:, None, None]
    d = tl.program_id(2) % across * SIDE + tl.arange(0, SIDE)[:, None, None]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(steps):
        thread = (tl.program_id(0) * steps + step) * STEP + tl.arange(0, STEP)[None, None, :]
        at = locate(thread, start, stop, height, width, PLAN.G, PLAN)
        sheet = own_scratch(scratch, at.index, block_floats, PLAN).rows + PLAN.grad_logits
        grad_logits = entries(sheet, slot, at.element, PLAN.G, PLAN)
        grads = tl.load(grad_logits, at.exists & (slot < PLAN.SLOTS), other=0.0)
        queries, stride = part_of(qkv, QUERY, at.element, at, PLAN)
        query = tl.load(per_thread(queries, d * stride), at.exists & (d < PLAN.D), other=0.0)
        total = add_product(total, grads.reshape(SIDE, STEP), query.reshape(SIDE, STEP).T)
    slot, d = slot.reshape(SIDE, 1), d.reshape(1, SIDE)
    share = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    shares += (share * PLAN.SLOTS + slot) * PLAN.D + d
    tl.store(shares, total * scale, (slot < PLAN.SLOTS) & (d < PLAN.D))
