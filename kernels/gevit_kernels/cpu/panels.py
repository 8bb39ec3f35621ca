"""The inner loop of a matrix product, and of distances of the same shape.

A few rows of the left matrix are transposed into a panel, [depth, lanes], so that each has a lane.
The right matrix is read as it lies, one broadcast float at a time. Every pair is summed in the same
order wherever it falls, so no result depends on its batch or on the number of threads.
"""

from typing import Any

import torch

from gevit_kernels.cpu.jit import inline
from gevit_kernels.cpu.memory import Grid, Pointer, advance, grid, prefetch, stay_rolled
from gevit_kernels.cpu.vectors import LANES, Vector, absolute, minimum, splat
from gevit_kernels.sizes import ceil_div

TILE_ROWS = 5  # of the right matrix. With two vectors each, they take 10 of AVX2's 16 registers
CACHED_FLOATS = 2**16  # of panels, in each core's second-level cache


def plan_panels(count: int, depth: int, share: bool = True) -> tuple[int, int]:
    """The vectors across a panel, and how many of `count` left rows make a unit of work. With
    `share`, that is few enough for every thread to have some."""
    vectors = 1 if count <= LANES else 2
    needed = ceil_div(count, vectors * LANES * (torch.get_num_threads() if share else 1))
    panels = min(max(CACHED_FLOATS // (vectors * LANES * depth), 4), 16, needed)
    return vectors, panels * vectors * LANES


@inline
def pack_panels(panels: Pointer, left: Pointer, count: int, depth: int, lanes: int) -> None:
    """Lanes past `count` repeat the last row."""
    for i in range((count + lanes - 1) // lanes * lanes):
        row = advance(left, min(i, count - 1) * depth)
        column = advance(panels, (i - i % lanes) * depth + i % lanes)
        for j in range(depth):
            stay_rolled()
            column[j * lanes] = row[j]


@inline
def sweep(
    tile: Grid, term: Any, panel: Pointer, right: Pointer, count: int, depth: int, vectors: int
) -> None:
    """Add term(left, right) over the depth to tile[right row, vector]. Rows past `count` repeat."""
    left = grid(panel, vectors * LANES, LANES)
    for j in range(depth):
        stay_rolled()
        prefetch(advance(right, TILE_ROWS * (depth + j)))  # the next tile's rows
        for i in range(TILE_ROWS):
            value = splat(right[min(i, count - 1) * depth + j])
            for v in range(vectors):
                tile[i, v] = tile[i, v] + term(left[j, v], value)


@inline
def product(left: Vector, right: Vector) -> Vector:
    return left * right


@inline
def overlap(left: Vector, right: Vector) -> Vector:
    return minimum(left, right)


@inline
def gap(left: Vector, right: Vector) -> Vector:
    return absolute(left - right)
