"""A softmax row's position terms, its probabilities, and its dropout.

One of v and g is the thread's own element, and the other lies along a tile's first axis, where
padding repeats the last element. A GPU has its own unit for exponentials, so unlike the CPU kernels
these do not factorise them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gevit_kernels.attention import dropout
from gevit_kernels.attention.gpu_stencils import Place, Scratch, per_thread
from gevit_kernels.gpu import Pointer, Scalar, Tile, prefetch

MIX_FIRST = tl.constexpr(dropout.MIX_FIRST % 2**32)
MIX_SECOND = tl.constexpr(dropout.MIX_SECOND % 2**32)


class Rows(NamedTuple):
    """The softmax rows of one thread."""

    scratch: Scratch
    v: Tile
    g: Tile
    exists: Tile


@triton.jit
def rows_of_query(scratch: Scratch, at: Place, PLAN: tl.constexpr) -> Rows:
    v = tl.arange(0, PLAN.V_PAD)[:, None, None]
    return Rows(scratch, tl.minimum(v, PLAN.V - 1), at.element, v < PLAN.V)


@triton.jit
def rows_of_output(scratch: Scratch, at: Place, PLAN: tl.constexpr) -> Rows:
    g = tl.arange(0, PLAN.G_PAD)[:, None, None]
    return Rows(scratch, at.element, tl.minimum(g, PLAN.G - 1), g < PLAN.G)


@triton.jit
def key_block(block: Tile, PLAN: tl.constexpr) -> tuple[Tile, Tile]:
    """A block's elements m, and which of them exist."""
    m = block * PLAN.KEYS + tl.arange(0, PLAN.KEYS)[None, :, None]
    exists = (m < PLAN.G) | (PLAN.G % PLAN.KEYS == 0)
    return tl.where(exists, m, PLAN.G - 1), exists


@triton.jit
def entries(
    sheet: Pointer, row: Tile, element: Tile, ELEMENTS: tl.constexpr, PLAN: tl.constexpr
) -> Pointer:
    """Into a sheet [rows, ELEMENTS]."""
    return per_thread(sheet, (row * ELEMENTS + element) * PLAN.PIXELS)


@triton.jit
def tap_entries(
    sheet: Pointer, visit: Tile, element: Tile, ELEMENTS: tl.constexpr, PLAN: tl.constexpr
) -> Pointer:
    """Into a sheet [key block and tap, ELEMENTS]. The hints keep a block's keys in one thread, as
    one aligned vector: Triton ranks the axes by the contiguity that is claimed for them, takes the
    vector from the first, and spreads the threads over the second."""
    RUN: tl.constexpr = PLAN.PIXELS * PLAN.KEYS
    sheet += visit * (ELEMENTS * RUN)
    if PLAN.KEYS == 1:
        keys = per_thread(sheet, element * RUN)
    else:
        BYTES: tl.constexpr = 4 * PLAN.KEYS
        keys = sheet + element * RUN + tl.arange(0, PLAN.KEYS)[None, :, None]
        keys = tl.max_contiguous(tl.multiple_of(keys, [4, BYTES, 4]), [1, 4, 2])
    return keys


@triton.jit
def prefetch_next_tap(
    sheet: Pointer, visit: Scalar, at: Place, ELEMENTS: tl.constexpr, PLAN: tl.constexpr
) -> None:
    """The compiler spreads a tap's loads through the loop, and each batch of them would wait for
    memory in turn. Each thread fetches its own element, so together they fetch whole lines."""
    RUN: tl.constexpr = PLAN.PIXELS * PLAN.KEYS
    element = tl.minimum(at.element, ELEMENTS - 1)
    prefetch(sheet + visit * (ELEMENTS * RUN) + element * RUN + ELEMENTS * RUN)


@triton.jit
def row_entries(rows: Rows, SHEET: tl.constexpr, PLAN: tl.constexpr) -> Pointer:
    """Into a sheet [v, g]."""
    return entries(rows.scratch.rows + SHEET, rows.v, rows.g, PLAN.G, PLAN)


@triton.jit
def logits_at(rows: Rows, table: Pointer, PLAN: tl.constexpr) -> Pointer:
    """Clamped, since checking the tables on the host would wait for the GPU."""
    slot = tl.minimum(tl.load(table).to(tl.uint32), PLAN.SLOTS - 1).to(tl.int32)
    return entries(rows.scratch.rows + PLAN.logits, slot, rows.g, PLAN.G, PLAN)


@triton.jit
def angular_logits(rows: Rows, group_slots: Pointer, m: Tile, PLAN: tl.constexpr) -> Pointer:
    table = per_thread(group_slots, (rows.v * PLAN.G + rows.g) * PLAN.G + m)
    return logits_at(rows, table, PLAN)


@triton.jit
def spatial_logits(
    rows: Rows, window_slots: Pointer, t: Tile, PLAN: tl.constexpr
) -> tuple[Pointer, Pointer]:
    """The offset's row, and its column."""
    table = per_thread(window_slots + t, rows.v * (PLAN.K * PLAN.K))
    return logits_at(rows, table, PLAN), logits_at(rows, table + PLAN.V * PLAN.K * PLAN.K, PLAN)


@triton.jit
def angular_scores(
    rows: Rows, group_slots: Pointer, m: Tile, has_key: Tile, PLAN: tl.constexpr
) -> Tile:
    """-inf for the padding along m. With one key element, the softmax cancels this term."""
    angular = -0.0
    if PLAN.G > 1:
        angular = tl.load(angular_logits(rows, group_slots, m, PLAN))
        angular = tl.where(has_key, angular, -float("inf"))
    return angular


@triton.jit
def whole_scores(content: Tile, spatial: tl.tuple, angular: Tile) -> Tile:
    """Every pass adds in this order, so that a row's probabilities sum to 1 at any scale."""
    return content + (tl.load(spatial[0]) + tl.load(spatial[1])) + angular


@triton.jit
def mix(word: Tile) -> Tile:
    word = (word ^ (word >> 16)) * MIX_FIRST
    word = (word ^ (word >> 13)) * MIX_SECOND
    return word ^ (word >> 16)


@triton.jit
def row_words(keys: Pointer, rows: Rows, at: Place, PLAN: tl.constexpr) -> Tile:
    """See dropout.py."""
    words = 0
    if keys is not None:
        plane = at.image.to(tl.int32) * tl.num_programs(1) + tl.program_id(1)
        row = ((plane * PLAN.V + rows.v) * PLAN.G + rows.g + (tl.load(keys) | 1)).to(tl.uint32)
        words = (mix(mix(row) ^ at.pixel.to(tl.uint32)) | 1).to(tl.int32)
    return words


@triton.jit
def drop(values: Tile, keys: Pointer, words: Tile, threshold: Scalar, column: Tile) -> Tile:
    """`column` is t * G + m."""
    if keys is not None:
        values = tl.where(
            words * (tl.load(per_thread(keys + 1, column)) | 1) < threshold, 0.0, values
        )
    return values
