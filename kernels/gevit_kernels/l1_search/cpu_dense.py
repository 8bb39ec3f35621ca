"""Search among dense rows.

The search sums min(q, r), not |q - r|, which saves an instruction in three.
"""

from typing import NamedTuple

import numpy as np

from gevit_kernels.cpu.jit import inline, program, reduction
from gevit_kernels.cpu.launch import Constant
from gevit_kernels.cpu.memory import (
    Pointer,
    advance,
    grid,
    registers,
    stay_rolled,
)
from gevit_kernels.cpu.panels import TILE_ROWS, overlap, pack_panels, product, sweep
from gevit_kernels.cpu.vectors import LANES, lane_bits, lowest_bit
from gevit_kernels.l1_search.cpu_heap import cosine_distance, offer, score_to_beat


class Plan(NamedTuple):
    queries: int
    rows: int
    width: int
    k: int
    group: int  # queries in a unit
    parts: int  # of the rows
    farthest: int
    vectors: Constant
    cosine: Constant


class Tensors(NamedTuple):
    heaps: Pointer  # [queries, parts, k]
    queries: Pointer
    query_bases: Pointer
    query_scales: Pointer
    rows: Pointer
    bases: Pointer
    scales: Pointer


@program
def search_dense(plan: Plan, t: Tensors, scratch: Pointer, unit: int) -> None:
    """Scratch: for each query what a row has to beat, and its gain; then the panels."""
    group, part = divmod(unit, plan.parts)
    first, lanes = group * plan.group, plan.vectors * LANES
    count = min(plan.group, plan.queries - first)
    gains, panels = advance(scratch, plan.group), advance(scratch, 2 * plan.group)
    pack_panels(panels, advance(t.queries, first * plan.width), count, plan.width, lanes)
    gain = (1.0 if plan.cosine else 2.0) * (-1.0 if plan.farthest else 1.0)
    for i in range(plan.group):
        stay_rolled()
        scratch[i] = (
            needed(plan, t, first + i, part) if i < count else np.nan
        )  # which nothing beats
        gains[i] = gain * t.query_scales[first + i] if i < count else 0.0

    last = (part + 1) * plan.rows // plan.parts
    for start in range(part * plan.rows // plan.parts, last, TILE_ROWS):
        rows = advance(t.rows, start * plan.width)
        for lane in range(0, count, lanes):
            tile, panel = registers(TILE_ROWS, plan.vectors), advance(panels, lane * plan.width)
            if plan.cosine:
                sweep(tile, product, panel, rows, last - start, plan.width, plan.vectors)
            else:
                sweep(tile, overlap, panel, rows, last - start, plan.width, plan.vectors)
            bars = grid(advance(scratch, lane), plan.group, LANES)
            spilled, any_hopeful = grid(advance(panels, plan.group * plan.width), lanes, LANES), 0
            for i in range(TILE_ROWS):
                row = min(start + i, last - 1)
                for v in range(plan.vectors):
                    spilled[i, v] = tile[i, v] * (bars[1, v] * t.scales[row]) - t.bases[row]
                    any_hopeful |= lane_bits(spilled[i, v] >= bars[0, v])
            for place in range(min(TILE_ROWS, last - start) * plan.vectors if any_hopeful else 0):
                stay_rolled()
                i, v = divmod(place, plan.vectors)
                hopeful = lane_bits(spilled[i, v] >= bars[0, v])
                while hopeful:
                    own = lane + v * LANES + lowest_bit(hopeful)
                    hopeful &= hopeful - 1
                    score(plan, t, first + own, part, start + i)
                    scratch[own] = needed(plan, t, first + own, part)


@inline
def needed(plan: Plan, t: Tensors, query: int, part: int) -> float:
    return t.query_bases[query] - score_to_beat(
        advance(t.heaps, (query * plan.parts + part) * plan.k)
    )


@inline
def score(plan: Plan, t: Tensors, query: int, part: int, row: int) -> None:
    pair = advance(t.queries, query * plan.width), advance(t.rows, row * plan.width), plan.width
    distance = cosine_distance(*exact_products(*pair)) if plan.cosine else exact_l1(*pair)
    offer(
        advance(t.heaps, (query * plan.parts + part) * plan.k), plan.k, distance, row, plan.farthest
    )


@reduction
def exact_l1(query: Pointer, row: Pointer, width: int) -> float:
    total = 0.0
    for j in range(width):
        total += abs(np.float64(query[j]) - np.float64(row[j]))
    return total


@reduction
def exact_products(query: Pointer, row: Pointer, width: int) -> tuple[float, float, float]:
    dot, query_square, row_square = 0.0, 0.0, 0.0
    for j in range(width):
        ours, theirs = np.float64(query[j]), np.float64(row[j])
        dot += ours * theirs
        query_square += ours * ours
        row_square += theirs * theirs
    return dot, query_square, row_square
