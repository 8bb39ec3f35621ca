"""Search among dense rows.

For L1 it sums min(q, r), not |q - r|, which saves an instruction in three. Cosines are coarse.
"""

from typing import NamedTuple

import numpy as np

from gevit_kernels.cpu.jit import inline, program, reduction
from gevit_kernels.cpu.launch import Constant
from gevit_kernels.cpu.memory import Grid, Pointer, advance, grid, registers, stay_rolled
from gevit_kernels.cpu.panels import (
    TILE_ROWS,
    add_coarse_product,
    add_overlap,
    coarse_cosine,
    coarsen_tile,
    next_tile,
    pack_coarse_panels,
    pack_panels,
    sweep,
)
from gevit_kernels.cpu.vectors import LANES, lane_bits, lowest_bit, splat
from gevit_kernels.l1_search.cpu_heap import cosine_distance, offer, score_to_beat

RUN = 256  # additions in a chain


class Plan(NamedTuple):
    queries: int
    rows: int
    width: int
    depth: int  # of a panel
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
    """Scratch: what a row needs for each query, a tile's results, its coarse rows, the panels."""
    group, part = divmod(unit, plan.parts)
    first, lanes, depth = group * plan.group, plan.vectors * LANES, plan.depth
    count, queries = min(plan.group, plan.queries - first), advance(t.queries, first * plan.width)
    results = grid(advance(scratch, plan.group), lanes, LANES)
    coarse = advance(scratch, plan.group + TILE_ROWS * lanes)
    panels = advance(coarse, TILE_ROWS * depth)
    if plan.cosine:
        scales = advance(t.query_scales, first)
        pack_coarse_panels(panels, coarse, queries, scales, count, plan.width, depth, lanes)
    else:
        pack_panels(panels, queries, count, depth, lanes)
    for i in range(plan.group):
        stay_rolled()
        scratch[i] = needed(plan, t, first + i, part) if i < count else np.nan  # nothing has that

    gain = splat((1.0 if plan.cosine else 2.0) * (-1.0 if plan.farthest else 1.0))
    last = (part + 1) * plan.rows // plan.parts
    for start in range(part * plan.rows // plan.parts, last, TILE_ROWS):
        rows, rest = advance(t.rows, start * plan.width), last - start
        upcoming = next_tile(rows, plan.width, plan.cosine)
        if plan.cosine:
            coarsen_tile(coarse, rows, advance(t.scales, start), rest, plan.width, depth)
        for lane in range(0, count, lanes):
            panel, bars = advance(panels, lane * depth), grid(advance(scratch, lane), 0, LANES)
            tile = registers(TILE_ROWS, plan.vectors)
            if plan.cosine:
                sweep(
                    tile,
                    add_coarse_product,
                    panel,
                    coarse,
                    rest,
                    depth,
                    plan.vectors,
                    upcoming,
                    0,
                    depth,
                )
            else:
                sum_overlaps(plan, tile, results, panel, rows, rest, upcoming)
            any_hopeful = 0
            for i in range(TILE_ROWS):
                for v in range(plan.vectors):
                    total = coarse_cosine(tile[i, v]) if plan.cosine else tile[i, v]
                    results[i, v] = total * gain - t.bases[start + min(i, rest - 1)]
                    any_hopeful |= lane_bits(results[i, v] >= bars[v])
            for place in range(min(TILE_ROWS, rest) * plan.vectors if any_hopeful else 0):
                stay_rolled()
                i, v = divmod(place, plan.vectors)
                hopeful = lane_bits(results[i, v] >= bars[v])
                while hopeful:
                    own = lane + v * LANES + lowest_bit(hopeful)
                    hopeful &= hopeful - 1
                    score(plan, t, first + own, part, start + i)
                    scratch[own] = needed(plan, t, first + own, part)


@inline
def sum_overlaps(
    plan: Plan, tile: Grid, earlier: Grid, panel: Pointer, rows: Pointer, count: int, upcoming: Grid
) -> None:
    """In runs, since the bound on a sum's rounding grows with its longest chain of additions."""
    for first in range(0, plan.depth, RUN):
        stay_rolled()
        last = min(first + RUN, plan.depth)
        sweep(
            tile, add_overlap, panel, rows, count, plan.depth, plan.vectors, upcoming, first, last
        )
        if plan.depth > RUN:
            for i in range(TILE_ROWS):
                for v in range(plan.vectors):
                    total = tile[i, v] + earlier[i, v] if first else tile[i, v]
                    earlier[i, v], tile[i, v] = total, total if last == plan.depth else splat(0.0)


@inline
def heap_of(plan: Plan, t: Tensors, query: int, part: int) -> Pointer:
    return advance(t.heaps, (query * plan.parts + part) * plan.k)


@inline
def needed(plan: Plan, t: Tensors, query: int, part: int) -> float:
    return t.query_bases[query] - score_to_beat(heap_of(plan, t, query, part))


@inline
def score(plan: Plan, t: Tensors, query: int, part: int, row: int) -> None:
    pair = advance(t.queries, query * plan.width), advance(t.rows, row * plan.width), plan.width
    distance = cosine_distance(*exact_products(*pair)) if plan.cosine else exact_l1(*pair)
    offer(heap_of(plan, t, query, part), plan.k, distance, row, plan.farthest)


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
