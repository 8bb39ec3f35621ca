"""The three stencils that carry all the work along the channels, for one tile of pixels.

`tile[i, d]` holds channel d of group element i at the tile's pixels. `planes[d, offsets[j]]` holds
channel d of window entry j. `weights[i, j]` pairs them. Each stencil contracts one of i, j and d,
and keeps a block over the other two in registers. A last block that would overhang is moved back.
"""

from functools import cache
from math import gcd
from typing import NamedTuple

from gevit_kernels.cpu.jit import inline
from gevit_kernels.cpu.launch import Constant
from gevit_kernels.cpu.memory import Grid, Pointer, registers, stay_rolled
from gevit_kernels.cpu.vectors import REGISTERS
from gevit_kernels.sizes import ceil_div


class Window(NamedTuple):
    planes: Grid
    offsets: Pointer
    entries: int


class Stencil(NamedTuple):
    """The sizes of i and d, and the register blocks."""

    rows: Constant
    channels: Constant
    block_rows: Constant
    dot_entries: Constant
    sum_channels: Constant
    spread_entries: Constant
    spread_channels: Constant


@cache
def make_stencil(rows: int, channels: int, elements: int, window: int, slots: int) -> Stencil:
    """For one or more rows of the window, of `elements` entries an offset, and `slots` more."""
    block_rows = _block(rows, 4)
    # It divides every count of entries, and a pair lies in two planes, so its sums cannot overlap.
    spread_entries = gcd(2, elements, slots)
    return Stencil(
        rows,
        channels,
        block_rows,
        dot_entries=min(_most_beside(block_rows), window * elements + slots),
        sum_channels=_block(channels, _most_beside(block_rows)),
        spread_entries=spread_entries,
        spread_channels=_block(channels, _most_beside(spread_entries)),
    )


def _block(count: int, largest: int) -> int:
    """The block that covers `count` fastest: a step costs its size, plus about one."""
    sizes = range(min(count, largest), 0, -1)
    return min(sizes, key=lambda size: ceil_div(count, size) * (size + 1))


def _most_beside(side: int) -> int:
    """The longest other side of a block of sums, leaving registers for the operands."""
    fitting = max((REGISTERS - 1 - side) // side, (REGISTERS - 1) // (side + 1))
    return min(fitting, 8)


@inline
def window_dot(s: Stencil, weights: Grid, tile: Grid, window: Window) -> None:
    """weights[i, j] = Σ_d tile[i, d] planes[d, j]"""
    planes, offsets, entries = window
    for entry in range(0, entries, s.dot_entries):
        stay_rolled()
        j0 = min(entry, entries - s.dot_entries)
        for row in range(0, s.rows, s.block_rows):
            i0 = min(row, s.rows - s.block_rows)
            sums = registers(s.block_rows, s.dot_entries)
            for d in range(s.channels):
                for i in range(s.block_rows):
                    for j in range(s.dot_entries):
                        sums[i, j] += tile[i0 + i, d] * planes[d, offsets[j0 + j]]
            for i in range(s.block_rows):
                for j in range(s.dot_entries):
                    weights[i0 + i, j0 + j] = sums[i, j]


@inline
def window_sum(s: Stencil, tile: Grid, weights: Grid, window: Window) -> None:
    """tile[i, d] = Σ_j weights[i, j] planes[d, j]"""
    planes, offsets, entries = window
    for row in range(0, s.rows, s.block_rows):
        i0 = min(row, s.rows - s.block_rows)
        for channel in range(0, s.channels, s.sum_channels):
            d0 = min(channel, s.channels - s.sum_channels)
            sums = registers(s.block_rows, s.sum_channels)
            for j in range(entries):
                stay_rolled()
                for i in range(s.block_rows):
                    for d in range(s.sum_channels):
                        sums[i, d] += weights[i0 + i, j] * planes[d0 + d, offsets[j]]
            for i in range(s.block_rows):
                for d in range(s.sum_channels):
                    tile[i0 + i, d0 + d] = sums[i, d]


@inline
def window_spread(s: Stencil, window: Window, weights: Grid, tile: Grid) -> None:
    """planes[d, j] += Σ_i weights[i, j] tile[i, d]"""
    planes, offsets, entries = window
    for j0 in range(0, entries, s.spread_entries):
        stay_rolled()
        for channel in range(0, s.channels, s.spread_channels):
            d0 = min(channel, s.channels - s.spread_channels)
            sums = registers(s.spread_entries, s.spread_channels)
            places = offsets[j0], offsets[j0 + s.spread_entries - 1]
            for j in range(s.spread_entries):
                for d in range(s.spread_channels):
                    sums[j, d] = planes[d0 + d, places[j]]
            for i in range(s.rows):
                for d in range(s.spread_channels):
                    for j in range(s.spread_entries):
                        sums[j, d] += weights[i, j0 + j] * tile[i, d0 + d]
            for j in range(s.spread_entries):
                for d in range(s.spread_channels):
                    if d0 + d >= channel:  # not what a moved block repeats
                        planes[d0 + d, places[j]] = sums[j, d]
