"""The Numba kernels of a sparse autoencoder."""

from typing import NamedTuple

import numpy as np

from gevit_kernels.cpu.jit import inline, program
from gevit_kernels.cpu.launch import Constant
from gevit_kernels.cpu.memory import (
    Grid,
    Pointer,
    advance,
    grid,
    load_where,
    registers,
    stay_rolled,
    store_where,
)
from gevit_kernels.cpu.panels import TILE_ROWS, pack_panels, product, sweep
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
    sum_lanes,
    where,
)

ROWS = 16  # in a unit of the sparse products
STRIP = 8  # vectors that a sparse product keeps in registers


class SelectPlan(NamedTuple):
    rows: int
    width: int
    latents: int
    k: int
    group: int  # rows in a unit
    vectors: Constant


class SelectTensors(NamedTuple):
    columns: Pointer  # [rows, k]
    values: Pointer  # [rows, k]
    lengths: Pointer  # [rows], zeroed
    inputs: Pointer
    weight: Pointer
    bias: Pointer
    floors: Pointer


@program
def select(plan: SelectPlan, t: SelectTensors, scratch: Pointer, unit: int) -> None:
    """Scratch: the panels, and then the unit's activations, [vector of rows, latent, lane]."""
    first, lanes = unit * plan.group, plan.vectors * LANES
    count, stride = min(plan.group, plan.rows - first), (plan.latents + TILE_ROWS) * LANES
    activations = advance(scratch, plan.group * plan.width)
    pack_panels(scratch, advance(t.inputs, first * plan.width), count, plan.width, lanes)
    for start in range(0, plan.latents, TILE_ROWS):
        weights, rest = advance(t.weight, start * plan.width), plan.latents - start
        for lane in range(0, count, lanes):
            tile, panel = registers(TILE_ROWS, plan.vectors), advance(scratch, lane * plan.width)
            sweep(tile, product, panel, weights, rest, plan.width, plan.vectors)
            out = grid(advance(activations, lane // LANES * stride + start * LANES), LANES, stride)
            for i in range(TILE_ROWS):
                for v in range(plan.vectors):
                    out[i, v] = tile[i, v] + t.bias[start + min(i, rest - 1)]
    for lane in range(0, count, LANES):
        keep_largest(plan, t, advance(activations, lane // LANES * stride), first + lane)


@inline
def keep_largest(plan: SelectPlan, t: SelectTensors, activations: Pointer, first: int) -> None:
    """Write out the codes of one vector of rows, in the order of their latents."""
    by_latent, inside = grid(activations, 0, LANES), lane_numbers() < plan.rows - first
    cut, ties = splat(0.0), splat(0)
    if plan.k < plan.latents:
        cut = kth_largest(by_latent, plan.latents, plan.k)
        ties = plan.k - count_from(by_latent, plan.latents, reinterpret(reinterpret(cut) + 1))
    for latent in range(plan.latents):
        stay_rolled()
        value = by_latent[latent]
        is_kept = (value >= cut) & (value > t.floors[latent]) & inside
        if any_lane(is_kept):
            kept = lane_bits(is_kept & ((value > cut) | (ties > 0)))
            ties -= where(is_kept, where(value > cut, splat(0), 1), 0)
            while kept:
                lane = lowest_bit(kept)
                kept &= kept - 1
                place = (first + lane) * plan.k + t.lengths[first + lane]
                t.columns[place], t.values[place] = latent, activations[latent * LANES + lane]
                t.lengths[first + lane] += 1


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


class ProductPlan(NamedTuple):
    rows: int
    width: int


class GapTensors(NamedTuple):
    offsets: Pointer
    columns: Pointer
    values: Pointer
    padded_columns: Pointer  # [rows, width]
    padded_values: Pointer


@program
def close_gaps(plan: ProductPlan, t: GapTensors, _: Pointer, unit: int) -> None:
    for row in range(unit * ROWS, min((unit + 1) * ROWS, plan.rows)):
        shift = row * plan.width - t.offsets[row]
        for entry in range(t.offsets[row], t.offsets[row + 1]):
            t.columns[entry] = t.padded_columns[entry + shift]
            t.values[entry] = t.padded_values[entry + shift]


class ProductTensors(NamedTuple):
    offsets: Pointer
    columns: Pointer
    values: Pointer  # [entries]
    vectors: Pointer  # [columns, width]
    dense: Pointer  # [rows, width]


@program
def combine(plan: ProductPlan, t: ProductTensors, _: Pointer, unit: int) -> None:
    """dense = sparse @ vectors"""
    whole = plan.width - plan.width % (STRIP * LANES)
    for row in range(unit * ROWS, min((unit + 1) * ROWS, plan.rows)):
        entries, out = range(t.offsets[row], t.offsets[row + 1]), advance(t.dense, row * plan.width)
        for start in range(0, whole, STRIP * LANES):
            strip = registers(1, STRIP)
            for entry in entries:
                stay_rolled()
                vector = grid(advance(t.vectors, t.columns[entry] * plan.width + start), 0, LANES)
                for v in range(STRIP):
                    strip[v] = strip[v] + vector[v] * t.values[entry]
            for v in range(STRIP):
                grid(advance(out, start), 0, LANES)[v] = strip[v]
        for start in range(whole, plan.width, LANES):
            inside, total = lane_numbers() < plan.width - start, splat(0.0)
            for entry in entries:
                stay_rolled()
                source = advance(t.vectors, t.columns[entry] * plan.width + start)
                total += load_where(inside, source) * t.values[entry]
            store_where(inside, advance(out, start), total)


@program
def sample(plan: ProductPlan, t: ProductTensors, _: Pointer, unit: int) -> None:
    """values = dense @ vectors.T, at the entries."""
    whole = plan.width - plan.width % (4 * LANES)
    for row in range(unit * ROWS, min((unit + 1) * ROWS, plan.rows)):
        left = advance(t.dense, row * plan.width)
        for entry in range(t.offsets[row], t.offsets[row + 1]):
            right, totals = advance(t.vectors, t.columns[entry] * plan.width), registers(1, 4)
            ours, theirs = grid(left, 1, LANES), grid(right, 1, LANES)
            for start in range(0, whole, 4 * LANES):
                stay_rolled()
                for v in range(4):
                    totals[v] = totals[v] + ours[start, v] * theirs[start, v]
            total = (totals[0] + totals[1]) + (totals[2] + totals[3])
            for start in range(whole, plan.width, LANES):
                stay_rolled()
                inside = lane_numbers() < plan.width - start
                total += load_where(inside, advance(left, start)) * load_where(
                    inside, advance(right, start)
                )
            t.values[entry] = sum_lanes(total)
