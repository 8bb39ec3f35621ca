"""Every L1 distance between two sets of rows, and its gradient."""

from typing import NamedTuple

from gevit_kernels.cpu.jit import program
from gevit_kernels.cpu.memory import (
    Pointer,
    advance,
    load_where,
    registers,
    stay_rolled,
    store_where,
)
from gevit_kernels.cpu.panels import TILE_ROWS, add_gap, next_tile, pack_panels, sweep
from gevit_kernels.cpu.vectors import LANES, lane_numbers, splat, where

PULLED_ROWS = 8


class Plan(NamedTuple):
    lefts: int
    rights: int
    width: int
    group: int  # right rows in a unit


class Tensors(NamedTuple):
    out: Pointer
    left: Pointer
    right: Pointer
    weights: Pointer  # [lefts, rights]


@program
def all_distances(plan: Plan, t: Tensors, panels: Pointer, unit: int) -> None:
    """The right rows take the lanes, so that the results are stored as whole vectors."""
    first = unit * plan.group
    count = min(plan.group, plan.rights - first)
    pack_panels(panels, advance(t.right, first * plan.width), count, plan.width, 2 * LANES)
    for start in range(0, plan.lefts, TILE_ROWS):
        left, rest = advance(t.left, start * plan.width), plan.lefts - start
        for lane in range(0, count, 2 * LANES):
            tile = registers(TILE_ROWS, 2)
            panel, upcoming = advance(panels, lane * plan.width), next_tile(left, plan.width, 0)
            sweep(tile, add_gap, panel, left, rest, plan.width, 2, upcoming, 0, plan.width)
            for i in range(TILE_ROWS):
                out = advance(t.out, (start + min(i, rest - 1)) * plan.rights + first + lane)
                for v in range(2):
                    inside = lane_numbers() < count - lane - v * LANES
                    store_where(inside, advance(out, v * LANES), tile[i, v])


@program
def distance_gradient(plan: Plan, t: Tensors, _: Pointer, unit: int) -> None:
    """out[i] = sum over j of weights[i, j] * sign(left[i] - right[j]), for a few i."""
    first = unit * PULLED_ROWS
    rest = plan.lefts - first
    for column in range(0, plan.width, LANES):
        inside = lane_numbers() < plan.width - column
        ours, totals = registers(PULLED_ROWS, 1), registers(PULLED_ROWS, 1)
        for i in range(PULLED_ROWS):
            row = first + min(i, rest - 1)
            ours[i, 0] = load_where(inside, advance(t.left, row * plan.width + column))
        for j in range(plan.rights):
            stay_rolled()
            theirs = load_where(inside, advance(t.right, j * plan.width + column))
            for i in range(PULLED_ROWS):
                weight = splat(t.weights[(first + min(i, rest - 1)) * plan.rights + j])
                above, below = ours[i, 0] > theirs, ours[i, 0] < theirs
                totals[i, 0] = totals[i, 0] + (
                    where(above, weight, 0.0) - where(below, weight, 0.0)
                )
        for i in range(PULLED_ROWS):
            row = first + min(i, rest - 1)
            store_where(inside, advance(t.out, row * plan.width + column), totals[i, 0])
