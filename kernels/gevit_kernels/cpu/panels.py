"""The inner loop of a matrix product, and of distances of the same shape.

A few rows of the left matrix are transposed into a panel, [depth, lanes], so that each has a lane.
The right matrix is read as it lies, one broadcast float at a time. Every pair is summed in the same
order wherever it falls, so no result depends on its batch or on the number of threads.

Where a product only has to rule pairs out, it is coarse: in int16, at twice the rate.
"""

from typing import Any

import torch

from gevit_kernels.cpu.jit import inline
from gevit_kernels.cpu.memory import Grid, Pointer, advance, grid, load_where, prefetch, stay_rolled
from gevit_kernels.cpu.vectors import (
    LANES,
    Vector,
    absolute,
    lane_numbers,
    minimum,
    multiply_pairs,
    reinterpret,
    splat,
    to_floats,
)
from gevit_kernels.sizes import ceil_div

TILE_ROWS = 5  # of the right matrix. With two vectors each, they take 10 of AVX2's 16 registers
COARSE_LENGTH = 32000.0  # so that each entry fits an int16, and each product of rows an int32
CACHED_FLOATS = 2**16  # of panels, in each core's second-level cache


def plan_panels(count: int, depth: int, share: bool = True) -> tuple[int, int]:
    """The vectors across a panel, and how many of `count` left rows make a unit of work. With
    `share`, that is few enough for every thread to have some."""
    vectors = 1 if count <= LANES else 2
    needed = ceil_div(count, vectors * LANES * (torch.get_num_threads() if share else 1))
    panels = min(max(CACHED_FLOATS // (vectors * LANES * depth), 4), 16, needed)
    return vectors, panels * vectors * LANES


def coarse_depth(depth: int) -> int:
    return ceil_div(depth, 2 * LANES) * LANES


def coarse_error(depth: int) -> float:
    """The most that a coarse product is off, over the product of its rows' lengths. Rounding moves
    a row by up to half a step along each axis; the rest is float32's own error."""
    shift = 0.51 * depth**0.5 / COARSE_LENGTH
    return 2 * shift + shift**2 + (depth + 8) * 2.0**-22


@inline
def coarsen(words: Pointer, row: Pointer, depth: int, inverse_length: float) -> None:
    """Scale a row to COARSE_LENGTH, and round it to int16s, two in each word."""
    scale = splat(COARSE_LENGTH * inverse_length)
    source = grid(row, 1, LANES)
    out = grid(words, 0, 1)
    whole = depth - depth % (2 * LANES)
    for j in range(0, whole, 2 * LANES):
        stay_rolled()
        out[j // 2] = as_pairs(source[j, 0] * scale, source[j, 1] * scale)
    if whole < depth:
        low = load_where(lane_numbers() < depth - whole, advance(row, whole))
        high = load_where(lane_numbers() < depth - whole - LANES, advance(row, whole + LANES))
        out[whole // 2] = as_pairs(low * scale, high * scale)


@inline
def as_pairs(low: Vector, high: Vector) -> Vector:
    rounder = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
    return reinterpret(reinterpret(low + rounder) & 0xFFFF | reinterpret(high + rounder) << 16)


@inline
def pack_row(panels: Pointer, i: int, row: Pointer, depth: int, lanes: int) -> None:
    column = advance(panels, (i - i % lanes) * depth + i % lanes)
    for j in range(depth):
        stay_rolled()
        column[j * lanes] = row[j]


@inline
def pack_panels(panels: Pointer, left: Pointer, count: int, depth: int, lanes: int) -> None:
    """Lanes past `count` repeat the last row."""
    for i in range((count + lanes - 1) // lanes * lanes):
        pack_row(panels, i, advance(left, min(i, count - 1) * depth), depth, lanes)


@inline
def pack_coarse_panels(
    panels: Pointer,
    spare: Pointer,
    left: Pointer,
    inverse_lengths: Pointer,
    count: int,
    depth: int,
    words: int,
    lanes: int,
) -> None:
    for i in range((count + lanes - 1) // lanes * lanes):
        row = min(i, count - 1)
        coarsen(spare, advance(left, row * depth), depth, inverse_lengths[row])
        pack_row(panels, i, spare, words, lanes)


@inline
def coarsen_tile(
    out: Pointer, right: Pointer, inverse_lengths: Pointer, count: int, depth: int, words: int
) -> None:
    for i in range(min(count, TILE_ROWS)):
        stay_rolled()
        coarsen(advance(out, i * words), advance(right, i * depth), depth, inverse_lengths[i])


@inline
def sweep(
    tile: Grid,
    add: Any,
    panel: Pointer,
    right: Pointer,
    count: int,
    depth: int,
    vectors: int,
    upcoming: Grid,
    first: int,
    last: int,
) -> None:
    """Apply `add` to tile[right row, vector], over a range of the depth. Rows past `count` repeat
    the last. Meanwhile, each step fetches an entry of `upcoming`."""
    left = grid(panel, vectors * LANES, LANES)
    for j in range(first, last):
        stay_rolled()
        prefetch(upcoming, j)
        for i in range(TILE_ROWS):
            value = splat(right[min(i, count - 1) * depth + j])
            for v in range(vectors):
                tile[i, v] = add(tile[i, v], left[j, v], value)


@inline
def next_tile(right: Pointer, depth: int, is_coarse: int) -> Grid:
    """For `sweep`: the rows after these, in as many steps as it takes."""
    return grid(advance(right, TILE_ROWS * depth), 0, TILE_ROWS * (1 + is_coarse))


@inline
def add_product(total: Vector, left: Vector, right: Vector) -> Vector:
    return total + left * right


@inline
def add_coarse_product(total: Vector, left: Vector, right: Vector) -> Vector:
    """All three hold integers in their bits."""
    return reinterpret(reinterpret(total) + multiply_pairs(reinterpret(left), reinterpret(right)))


@inline
def coarse_cosine(total: Vector) -> Vector:
    return to_floats(reinterpret(total)) * COARSE_LENGTH**-2


@inline
def add_overlap(total: Vector, left: Vector, right: Vector) -> Vector:
    return total + minimum(left, right)


@inline
def add_gap(total: Vector, left: Vector, right: Vector) -> Vector:
    return total + absolute(left - right)
