"""Products of sparse rows with a dense matrix."""

from typing import NamedTuple

from gevit_kernels.cpu.jit import inline, program
from gevit_kernels.cpu.memory import (
    Pointer,
    advance,
    grid,
    load_where,
    registers,
    stay_rolled,
    store_where,
)
from gevit_kernels.cpu.vectors import LANES, lane_numbers, splat, sum_lanes

ROWS = 16  # in a unit
STRIP = 8  # vectors that a sum keeps in registers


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
    for row in range(unit * ROWS, min((unit + 1) * ROWS, plan.rows)):
        for entry in range(t.offsets[row], t.offsets[row + 1]):
            vector = advance(t.vectors, t.columns[entry] * plan.width)
            t.values[entry] = dot(advance(t.dense, row * plan.width), vector, plan.width)


@inline
def dot(left: Pointer, right: Pointer, width: int) -> float:
    whole, totals = width - width % (4 * LANES), registers(1, 4)
    ours, theirs = grid(left, 1, LANES), grid(right, 1, LANES)
    for start in range(0, whole, 4 * LANES):
        stay_rolled()
        for v in range(4):
            totals[v] = totals[v] + ours[start, v] * theirs[start, v]
    total = (totals[0] + totals[1]) + (totals[2] + totals[3])
    for start in range(whole, width, LANES):
        stay_rolled()
        inside = lane_numbers() < width - start
        total += load_where(inside, advance(left, start)) * load_where(
            inside, advance(right, start)
        )
    return sum_lanes(total)
