"""Search among sparse rows through an inverted index.

Only the columns that a query and a row share add to their `total` (see `bounds`). For each block
of rows and each column, a list of postings says which rows have it. A posting is one 32-bit word:
the entry's magnitude as a float, rounded up, with the row in the low bits of its mantissa. So the
same word serves as an address and as an upper bound on the value.
"""

from typing import NamedTuple

import numpy as np

from gevit_kernels.cpu.jit import inline, program
from gevit_kernels.cpu.launch import Constant
from gevit_kernels.cpu.memory import Pointer, advance, clear, grid, prefetch, stay_rolled
from gevit_kernels.cpu.vectors import (
    CACHE_LINE,
    LANES,
    any_lane,
    lane_bits,
    lowest_bit,
    maximum,
    splat,
)
from gevit_kernels.l1_search.cpu_heap import cosine_distance, offer, score_to_beat

BLOCK = 8192  # rows, whose totals stay in the first-level cache
MOST_LISTS = 2**16  # wider rows share lists, which only loosens the bound
UNROLLED = 8  # postings to each branch
STRIDE = 4 * LANES  # rows to each branch of the scan


class IndexPlan(NamedTuple):
    rows: int
    lists: int


class IndexTensors(NamedTuple):
    starts: Pointer  # [blocks, lists + 1], from the block's first entry. Zeroed
    postings: Pointer  # [entries]
    offsets: Pointer
    columns: Pointer
    values: Pointer
    scales: Pointer


@program
def build_postings(plan: IndexPlan, t: IndexTensors, _: Pointer, block: int) -> None:
    """A counting sort of one block's entries by column."""
    first, last = block * BLOCK, min((block + 1) * BLOCK, plan.rows)
    starts = advance(t.starts, block * (plan.lists + 1))
    postings = advance(t.postings, t.offsets[first])
    for entry in range(t.offsets[first], t.offsets[last]):
        starts[t.columns[entry] & (MOST_LISTS - 1)] += 1
    for column in range(plan.lists):
        starts[column + 1] += starts[column]
    for row in range(last - 1, first - 1, -1):  # filling from the ends leaves the starts
        for entry in range(t.offsets[row], t.offsets[row + 1]):
            column = t.columns[entry] & (MOST_LISTS - 1)
            starts[column] -= 1
            bits = np.float32(abs(t.values[entry]) * t.scales[row]).view(np.int32)
            postings[starts[column]] = (bits | (BLOCK - 1)) + 1 + row - first


class Plan(NamedTuple):
    queries: int
    rows: int
    width: int
    lists: int
    k: int
    group: int  # queries in a unit
    parts: int  # of the rows
    farthest: int
    cosine: Constant


class Tensors(NamedTuple):
    heaps: Pointer  # [queries, parts, k]
    query_offsets: Pointer
    query_columns: Pointer
    query_values: Pointer
    query_bases: Pointer
    query_scales: Pointer
    offsets: Pointer
    columns: Pointer
    values: Pointer
    bases: Pointer  # padded to whole strides
    starts: Pointer
    postings: Pointer
    magnitudes: Pointer  # the postings again, as floats


@program
def search_sparse(plan: Plan, t: Tensors, scratch: Pointer, unit: int) -> None:
    """Scratch: a block's totals, and then a query as a dense vector."""
    group, part = divmod(unit, plan.parts)
    blocks = (plan.rows + BLOCK - 1) // BLOCK
    clear(grid(scratch, 0, LANES), (BLOCK + plan.width + LANES - 1) // LANES)
    for block in range(part * blocks // plan.parts, (part + 1) * blocks // plan.parts):
        for query in range(group * plan.group, min((group + 1) * plan.group, plan.queries)):
            heap = advance(t.heaps, (query * plan.parts + part) * plan.k)
            base = t.query_bases[query]
            if not plan.farthest:
                add_totals(plan, t, scratch, block, query)
            elif plan.cosine:  # signed rows may be as far as 2; by L1, no overlap is the farthest
                base -= np.float32(1)
            scan(plan, t, scratch, block, query, base, heap)


@inline
def add_totals(plan: Plan, t: Tensors, totals: Pointer, block: int, query: int) -> None:
    starts, first = advance(t.starts, block * (plan.lists + 1)), t.offsets[block * BLOCK]
    postings, magnitudes = advance(t.postings, first), advance(t.magnitudes, first)
    entries = range(t.query_offsets[query], t.query_offsets[query + 1])
    for entry in entries:
        stay_rolled()
        head = advance(postings, starts[t.query_columns[entry] & (MOST_LISTS - 1)])
        prefetch(head, 0)
        prefetch(head, CACHE_LINE)
    for entry in entries:
        column = t.query_columns[entry] & (MOST_LISTS - 1)
        ours = abs(t.query_values[entry]) * t.query_scales[query]
        p, end = np.int64(starts[column]), np.int64(starts[column + 1])
        while p + UNROLLED <= end:
            stay_rolled()
            for step in range(UNROLLED):
                add_posting(plan, totals, postings[p + step], magnitudes[p + step], ours)
            p += UNROLLED
        # The rest takes no loop, whose end would be mispredicted. What lies past it adds 0.
        for step in range(UNROLLED - 1):
            weight = ours * np.float32(p + step < end)
            add_posting(plan, totals, postings[p + step], magnitudes[p + step], weight)


@inline
def add_posting(plan: Plan, totals: Pointer, word: int, theirs: float, ours: float) -> None:
    totals[word & (BLOCK - 1)] += (
        ours * theirs if plan.cosine else ours if ours < theirs else theirs
    )


@inline
def scan(
    plan: Plan, t: Tensors, scratch: Pointer, block: int, query: int, base: float, heap: Pointer
) -> None:
    """Score the rows that their bounds do not rule out, and zero the totals."""
    first, dense = block * BLOCK, advance(scratch, BLOCK)
    totals, bases = grid(scratch, 1, LANES), grid(advance(t.bases, first), 1, LANES)
    gain = splat(1.0 if plan.cosine else 2.0)
    needed, size = splat(base - score_to_beat(heap)), -1.0
    for start in range(0, min(BLOCK, plan.rows - first), STRIDE):
        most = gain * totals[start, 0] - bases[start, 0]
        for v in range(1, STRIDE // LANES):
            most = maximum(most, gain * totals[start, v] - bases[start, v])
        if any_lane(most >= needed):
            size = spread(plan, t, dense, query) if size < 0 else size
            hopeful = 0
            for v in range(STRIDE // LANES):
                hopeful |= (
                    lane_bits(gain * totals[start, v] - bases[start, v] >= needed) << v * LANES
                )
            while hopeful:
                row = first + start + lowest_bit(hopeful)
                hopeful &= hopeful - 1
                if row < plan.rows:
                    offer(heap, plan.k, distance(plan, t, dense, size, row), row, plan.farthest)
            needed = splat(base - score_to_beat(heap))
        for v in range(STRIDE // LANES):
            totals[start, v] = 0.0
    if size >= 0:
        for entry in range(t.query_offsets[query], t.query_offsets[query + 1]):
            stay_rolled()
            dense[t.query_columns[entry]] = 0.0


@inline
def spread(plan: Plan, t: Tensors, dense: Pointer, query: int) -> float:
    """Write the query out. Returns its L1 norm, or for cosine its sum of squares."""
    size = 0.0
    for entry in range(t.query_offsets[query], t.query_offsets[query + 1]):
        stay_rolled()
        dense[t.query_columns[entry]] = t.query_values[entry]
        value = np.float64(t.query_values[entry])
        size += value * value if plan.cosine else abs(value)
    return size


@inline
def distance(plan: Plan, t: Tensors, dense: Pointer, size: float, row: int) -> float:
    """A duplicate repeats the sum in `spread` term by term, so it comes to exactly 0."""
    paired, alone = 0.0, 0.0
    for entry in range(t.offsets[row], t.offsets[row + 1]):
        stay_rolled()
        ours, theirs = np.float64(dense[t.columns[entry]]), np.float64(t.values[entry])
        paired += ours * theirs if plan.cosine else abs(ours - theirs)
        alone += theirs * theirs if plan.cosine else abs(ours)
    if plan.cosine:
        return cosine_distance(paired, size, alone)
    return paired + max(size - alone, 0.0)  # the query's columns that the row lacks
