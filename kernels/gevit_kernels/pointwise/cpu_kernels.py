"""Narrow products in Numba, with positions along the lanes. A unit of work is a run of one image's
positions. A block that would overhang the channels repeats the last one."""

from typing import NamedTuple

from gevit_kernels.cpu.jit import inline, program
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
from gevit_kernels.cpu.vectors import LANES, Vector, lane_numbers, splat, sum_lanes

SLAB = 32  # inputs that are packed together, and stay in the second-level cache
PANEL = 2 * LANES  # positions
ROWS = 5  # outputs that meet a panel in registers
TALL, WIDE = 4, 3  # a block of the weight's gradient


class Plan(NamedTuple):
    outputs: int
    inputs: int
    positions: int
    run: int  # positions in a unit: whole panels
    runs: int  # units in an image


class Tensors(NamedTuple):
    weight: Pointer  # [outputs, inputs + 1], the bias last. In `correlate`, each unit's gradient
    maps: Pointer  # [B, inputs, positions]
    out: Pointer  # [B, outputs, positions]. In `correlate`, its gradient


@inline
def find_run(plan: Plan, tensors: Tensors, unit: int) -> tuple[Pointer, Pointer, int]:
    """Where a unit starts in `maps` and in `out`, and how many positions it has."""
    image, start = unit // plan.runs, unit % plan.runs * plan.run
    maps = advance(tensors.maps, image * plan.inputs * plan.positions + start)
    out = advance(tensors.out, image * plan.outputs * plan.positions + start)
    return maps, out, min(plan.run, plan.positions - start)


@inline
def load_part(row: Pointer, p: int, count: int) -> Vector:
    """The vector at `p` of a row of `count` floats, with zeros past its end."""
    if p + LANES <= count:
        return grid(row, 0, 1)[p]
    return load_where(lane_numbers() < count - p, advance(row, p))


@inline
def store_part(row: Pointer, p: int, count: int, vector: Vector) -> None:
    if p + LANES <= count:
        grid(row, 0, 1)[p] = vector
    else:
        store_where(lane_numbers() < count - p, advance(row, p), vector)


@inline
def pack(plan: Plan, panels: Pointer, maps: Pointer, depth: int, count: int) -> None:
    """[depth, count] -> [panels, depth, PANEL]. In place, rows a power of two apart would evict
    each other from the cache."""
    for i in range(depth):
        row, packed = advance(maps, i * plan.positions), grid(advance(panels, i * PANEL), depth, 1)
        for p in range(0, count, PANEL):
            stay_rolled()
            for lane in range(0, PANEL, LANES):
                packed[p, lane] = load_part(row, p + lane, count)


@inline
def mix_panel(
    tile: Grid, panel: Grid, weights: Pointer, stride: int, last: int, depth: int
) -> None:
    for i in range(depth):
        stay_rolled()
        for o in range(ROWS):
            for v in range(2):
                tile[o, v] += panel[i, v] * weights[min(o, last) * stride + i]


@program
def mix(plan: Plan, tensors: Tensors, panels: Pointer, unit: int) -> None:
    """out[o, p] = bias[o] + Σ_i weight[o, i] maps[i, p], adding one slab of i after another."""
    maps, out, count = find_run(plan, tensors, unit)
    stride = plan.inputs + 1
    for start in range(0, plan.inputs, SLAB):
        depth = min(SLAB, plan.inputs - start)
        pack(plan, panels, advance(maps, start * plan.positions), depth, count)
        for first in range(0, plan.outputs, ROWS):
            weights, last = advance(tensors.weight, first * stride), plan.outputs - first - 1
            for p in range(0, count, PANEL):
                tile = registers(ROWS, 2)
                for o in range(ROWS):
                    row = advance(out, (first + min(o, last)) * plan.positions)
                    bias = splat(weights[min(o, last) * stride + plan.inputs])
                    for v in range(2):
                        tile[o, v] = load_part(row, p + v * LANES, count) if start else bias
                panel = grid(advance(panels, p * depth), PANEL, LANES)
                mix_panel(tile, panel, advance(weights, start), stride, last, depth)
                for o in range(ROWS):
                    row = advance(out, (first + min(o, last)) * plan.positions)
                    for v in range(2):
                        store_part(row, p + v * LANES, count, tile[o, v])


@inline
def add_block(
    plan: Plan, sums: Grid, rows: tuple[Pointer, ...], o0: int, i0: int, p: int, count: int
) -> None:
    """Add the vector at `p`, of which `count` positions exist."""
    grads, maps, ones = rows
    for o in range(TALL):
        grad = advance(grads, min(o0 + o, plan.outputs - 1) * plan.positions)
        for i in range(WIDE):
            row = advance(maps, (i0 + i) * plan.positions) if i0 + i < plan.inputs else ones
            sums[o, i] += load_part(advance(grad, p), 0, count) * load_part(
                advance(row, p), 0, count
            )


@program
def correlate(plan: Plan, tensors: Tensors, ones: Pointer, unit: int) -> None:
    """weight[o, i] = Σ_p out[o, p] maps[i, p], where the bias's input is a row of ones."""
    maps, grads, count = find_run(plan, tensors, unit)
    stride, whole = plan.inputs + 1, count - count % LANES
    share = advance(tensors.weight, unit * plan.outputs * stride)
    for p in range(0, count, LANES):
        stay_rolled()
        grid(ones, 0, 1)[p] = 1.0
    for o0 in range(0, plan.outputs, TALL):
        for i0 in range(0, stride, WIDE):
            sums, rows = registers(TALL, WIDE), (grads, maps, ones)
            for p in range(0, whole, LANES):
                stay_rolled()
                add_block(plan, sums, rows, o0, i0, p, LANES)
            if whole < count:
                add_block(plan, sums, rows, o0, i0, whole, count - whole)
            for o in range(TALL):
                for i in range(WIDE):
                    place = min(o0 + o, plan.outputs - 1) * stride + min(i0 + i, plan.inputs)
                    share[place] = sum_lanes(sums[o, i])
