"""Moves a span of pixels between the tensors and a thread's planes, and steps through its tiles."""

from math import inf
from typing import NamedTuple

from gevit_kernels.attention.cpu_plan import Plan
from gevit_kernels.attention.cpu_scratch import Sheets
from gevit_kernels.cpu.jit import inline
from gevit_kernels.cpu.memory import Pointer, advance, clear, copy_floats, grid, stay_rolled
from gevit_kernels.cpu.vectors import LANES, Vector, any_lane, lane_numbers, splat, where


class Span(NamedTuple):
    image: int
    head: int
    number: int  # among all spans of all maps
    start: int  # pixels of the flattened map
    stop: int


class Tile(NamedTuple):
    """Window rows that lie outside the image for the whole tile are left out. The sheets hold only
    the other offsets, from `first_tap` on."""

    plane: int  # image * heads + head
    pixels: Vector
    first_tap: int
    taps: int
    entries: int  # taps * G


class Maps(NamedTuple):
    """A head's part of a tensor, [D, elements, pixels]."""

    data: Pointer
    elements: int


@inline
def find_span(plan: Plan, unit: int) -> Span:
    plane = unit // plan.span_count
    index = plan.first_span + unit % plan.span_count * plan.span_step
    start, stop = index * plan.span, min((index + 1) * plan.span, plan.pixels)
    return Span(plane // plan.heads, plane % plan.heads, plane * plan.spans + index, start, stop)


@inline
def maps_in(plan: Plan, span: Span, tensor: Pointer, part: int, elements: int) -> Maps:
    """In a tensor of [parts, D, heads, elements, pixels]."""
    first = (part * plan.channels * plan.heads + span.head) * elements
    return Maps(advance(tensor, first * plan.pixels), elements)


@inline
def map_at(plan: Plan, maps: Maps, d: int, i: int, pixel: int) -> Pointer:
    return advance(maps.data, (d * plan.heads * maps.elements + i) * plan.pixels + pixel)


@inline
def plane_at(plan: Plan, planes: Pointer, d: int, i: int) -> Pointer:
    return advance(planes, d * plan.channel_stride + i * plan.plane_stride)


@inline
def clear_plane(plane: Pointer, start: int, stop: int) -> None:
    """Zero the vectors that hold the floats from `start` to `stop`."""
    first, end = start // LANES, (stop + LANES - 1) // LANES
    clear(grid(advance(plane, first * LANES), 0, LANES), end - first)


@inline
def load_span(plan: Plan, span: Span, planes: Pointer, maps: Maps, factor: float) -> None:
    """Copy in the span and its halo, with zeros beyond the map's ends."""
    start, stop = max(span.start - plan.halo, 0), min(span.stop + plan.halo, plan.pixels)
    first, count = plan.halo + start - span.start, stop - start
    for d in range(plan.channels):
        stay_rolled()
        for i in range(maps.elements):
            stay_rolled()
            plane, source = plane_at(plan, planes, d, i), map_at(plan, maps, d, i, start)
            clear_plane(plane, 0, first)
            clear_plane(plane, first + count, plan.span + 2 * plan.halo)
            copy_floats(advance(plane, first), source, count, splat(factor), False)


@inline
def store_span(
    plan: Plan, span: Span, planes: Pointer, maps: Maps, factor: float, shared: bool
) -> None:
    """Copy out the span. If it is `shared` with its neighbours, add it and its halo instead."""
    reach = plan.halo if shared else 0
    start, stop = max(span.start - reach, 0), min(span.stop + reach, plan.pixels)
    for d in range(plan.channels):
        stay_rolled()
        for i in range(maps.elements):
            stay_rolled()
            source = advance(plane_at(plan, planes, d, i), plan.halo + start - span.start)
            copy_floats(
                map_at(plan, maps, d, i, start), source, stop - start, splat(factor), shared
            )


@inline
def enter_tile(plan: Plan, sheets: Sheets, span: Span, pixel: int) -> Tile:
    """Fill in the mask and the offsets of the tile that starts `pixel` pixels into the span."""
    radius, first = plan.window // 2, span.start + pixel
    pixels, x = lane_numbers() + first, lane_numbers() + first % plan.width
    top = bottom = first // plan.width
    while any_lane(x >= plan.width):  # the lanes may run over several rows
        x = where(x < plan.width, x, x - plan.width)
        bottom = min(bottom + 1, plan.height - 1)
    first_row, stop_row = max(radius - bottom, 0), min(plan.height + radius - top, plan.window)

    t = 0
    for dy in range(first_row - radius, stop_row - radius):
        stay_rolled()
        # Lanes past the map's end keep every row, so that their softmax stays finite.
        target = pixels + dy * plan.width
        row = where((pixels < plan.pixels) & ((target < 0) | (target >= plan.pixels)), -inf, 0.0)
        for dx in range(-radius, radius + 1):
            sheets.mask[t] = where((x < -dx) | (x >= plan.width - dx), -inf, row)
            for m in range(plan.elements):
                sheets.offsets[t * plan.elements + m] = m * plan.plane_stride + dy * plan.width + dx
            t += 1

    to_embeddings = plan.elements * plan.plane_stride - plan.halo - pixel
    for slot in range(plan.slots):
        stay_rolled()
        sheets.offsets[t * plan.elements + slot] = to_embeddings + slot * LANES
    plane = span.image * plan.heads + span.head
    return Tile(plane, pixels, first_row * plan.window, t, t * plan.elements)
