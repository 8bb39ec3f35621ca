"""From inputs to sparse codes. Each input has a lane, so the selection is vector code too.

For a small k, a coarse product draws up a shortlist, and only that is worked out in float32.
"""

from typing import NamedTuple

import numpy as np

from gevit_kernels.cpu.jit import inline, program
from gevit_kernels.cpu.launch import Constant
from gevit_kernels.cpu.memory import (
    Grid,
    Pointer,
    advance,
    as_integers,
    clear,
    grid,
    load_where,
    registers,
    stay_rolled,
)
from gevit_kernels.cpu.panels import (
    TILE_ROWS,
    add_coarse_product,
    add_product,
    coarse_cosine,
    coarsen_tile,
    next_tile,
    pack_coarse_panels,
    pack_panels,
    sweep,
)
from gevit_kernels.cpu.vectors import (
    LANES,
    Vector,
    any_lane,
    lane_bits,
    lane_numbers,
    lowest_bit,
    maximum,
    minimum,
    reinterpret,
    splat,
    where,
)
from gevit_kernels.sae_encode.cpu_products import dot

FEW_ROWS = 2  # for which every latent is shortlisted, as a sweep would waste most of its lanes


class Plan(NamedTuple):
    rows: int
    width: int
    depth: int  # of a panel
    latents: int
    k: int
    group: int  # rows in a unit
    vectors: Constant
    coarse: Constant


class Tensors(NamedTuple):
    columns: Pointer  # [rows, k]
    values: Pointer  # [rows, k]
    counts: Pointer  # [rows], zeroed
    inputs: Pointer
    weight: Pointer
    bias: Pointer
    floors: Pointer  # all 0 if k is below the number of latents
    # For a coarse product.
    input_scales: Pointer  # 1 over a row's length
    weight_scales: Pointer
    margins: Pointer  # [rows]: the most that an activation is off


@program
def select(plan: Plan, t: Tensors, scratch: Pointer, unit: int) -> None:
    """Scratch: activations [vector of rows, latent, lane], a shortlist, coarse weights, panels."""
    first, stride = unit * plan.group, (plan.latents + TILE_ROWS + 1) // 2 * 2 * LANES
    count, rest = min(plan.group, plan.rows - first), advance(scratch, plan.group // LANES * stride)
    if not (plan.coarse and plan.rows <= FEW_ROWS):
        activate(plan, t, grid(scratch, LANES, stride), advance(rest, 2 * stride), first, count)
    for lane in range(0, count, LANES):
        activations, names = advance(scratch, lane // LANES * stride), as_integers(rest)
        slots = (
            shortlist(plan, t, activations, names, first + lane) if plan.coarse else plan.latents
        )
        keep_largest(plan, t, activations, names, slots, first + lane)


@inline
def activate(plan: Plan, t: Tensors, out: Grid, coarse: Pointer, first: int, count: int) -> None:
    lanes, depth, inputs = plan.vectors * LANES, plan.depth, advance(t.inputs, first * plan.width)
    lengths = advance(coarse, TILE_ROWS * depth)
    panels = advance(lengths, plan.group)
    if plan.coarse:
        scales = advance(t.input_scales, first)
        pack_coarse_panels(panels, coarse, inputs, scales, count, plan.width, depth, lanes)
        for i in range(plan.group):
            stay_rolled()
            lengths[i] = 1 / scales[min(i, count - 1)]
    else:
        pack_panels(panels, inputs, count, depth, lanes)
    for start in range(0, plan.latents, TILE_ROWS):
        weights, rest = advance(t.weight, start * plan.width), plan.latents - start
        upcoming = next_tile(weights, plan.width, plan.coarse)
        if plan.coarse:
            coarsen_tile(coarse, weights, advance(t.weight_scales, start), rest, plan.width, depth)
        for lane in range(0, count, lanes):
            tile, panel = registers(TILE_ROWS, plan.vectors), advance(panels, lane * depth)
            if plan.coarse:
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
                sweep(
                    tile, add_product, panel, weights, rest, depth, plan.vectors, upcoming, 0, depth
                )
            for i in range(TILE_ROWS):
                latent = start + min(i, rest - 1)
                length = np.float32(1) / t.weight_scales[latent] if plan.coarse else np.float32(1)
                for v in range(plan.vectors):
                    total = tile[i, v]
                    if plan.coarse:
                        total = coarse_cosine(total) * grid(lengths, 1, LANES)[lane, v] * length
                    out[start + i, lane // LANES + v] = total + t.bias[latent]


@inline
def shortlist(plan: Plan, t: Tensors, activations: Pointer, names: Pointer, first: int) -> int:
    """Each lane's possible winners move to its first slots, with exact values, and their latents to
    `names`. Returns how many slots the longest list takes."""
    by_latent, inside = grid(activations, 0, LANES), lane_numbers() < plan.rows - first
    is_swept, bar, counts = plan.rows > FEW_ROWS, splat(0.0), advance(t.counts, first)
    if is_swept:
        margin = load_where(inside, advance(t.margins, first))
        bar = kth_largest(by_latent, plan.latents, plan.k) - 2.0 * margin
    for latent in range(plan.latents):
        stay_rolled()
        hopeful = lane_bits((by_latent[latent] >= bar) & inside if is_swept else inside)
        while hopeful:
            lane = lowest_bit(hopeful)
            hopeful &= hopeful - 1
            names[counts[lane] * LANES + lane] = latent
            counts[lane] += 1
    slots, lanes = 0, min(LANES, plan.rows - first)
    for lane in range(lanes):
        stay_rolled()
        slots = max(slots, counts[lane])
    clear(by_latent, slots)
    for lane in range(lanes):
        row = advance(t.inputs, (first + lane) * plan.width)
        for place in range(lane, counts[lane] * LANES, LANES):
            weights = advance(t.weight, names[place] * plan.width)
            activations[place] = dot(row, weights, plan.width) + t.bias[names[place]]
        counts[lane] = 0
    return slots


@inline
def keep_largest(
    plan: Plan, t: Tensors, activations: Pointer, names: Pointer, slots: int, first: int
) -> None:
    """Write out the codes of one vector of rows, in the order of their latents."""
    by_slot, inside = grid(activations, 0, LANES), lane_numbers() < plan.rows - first
    cut, ties = splat(0.0), splat(0)
    if plan.k < slots:
        cut = kth_largest(by_slot, slots, plan.k)
        ties = plan.k - count_from(by_slot, slots, reinterpret(reinterpret(cut) + 1))
    for slot in range(slots):
        stay_rolled()
        value = by_slot[slot]
        is_kept = (value >= cut) & (value > t.floors[slot]) & inside
        if any_lane(is_kept):
            kept = lane_bits(is_kept & ((value > cut) | (ties > 0)))
            ties -= where(is_kept, where(value > cut, splat(0), 1), 0)
            while kept:
                lane = lowest_bit(kept)
                kept &= kept - 1
                entry, place = (first + lane) * plan.k + t.counts[first + lane], slot * LANES + lane
                t.columns[entry] = names[place] if plan.coarse else slot
                t.values[entry] = activations[place]
                t.counts[first + lane] += 1


@inline
def kth_largest(by_latent: Grid, latents: int, k: int) -> Vector:
    """In each lane, a cut with at most k values above it and, unless it is 0, k or more from it.

    It bisects the bits of the floats, which rise with them, and stops once exactly k are left.
    """
    low, high = splat(np.inf), splat(0.0)
    for part in range(k):  # the maxima of k parts are k values, so the least of them is a start
        most = splat(0.0)
        for latent in range(part * latents // k, (part + 1) * latents // k):
            stay_rolled()
            most = maximum(by_latent[latent], most)
        low, high = minimum(low, most), maximum(high, most)
    below, above = reinterpret(low), reinterpret(high) + 1
    while any_lane(above - below > 1):
        middle = below + ((above - below) >> 1)
        found = count_from(by_latent, latents, reinterpret(middle))
        below = where(found >= k, middle, below)
        above = where(found > k, above, where(found < k, middle, middle + 1))
    return reinterpret(below)


@inline
def count_from(by_latent: Grid, latents: int, cut: Vector) -> Vector:
    count = splat(0)
    for latent in range(latents):
        count += where(by_latent[latent] >= cut, splat(1), 0)
    return count
