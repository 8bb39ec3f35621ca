"""The Numba kernels. A thread copies a span into its own planes, and walks it tile by tile."""

from math import inf, log
from typing import NamedTuple

from gevit_kernels.attention.cpu_plan import Plan, Tensors
from gevit_kernels.attention.cpu_scratch import (
    GRAD_KEY,
    GRAD_QUERY,
    GRAD_VALUE,
    KEY,
    OUT,
    QUERY,
    VALUE,
    Sheets,
    embeddings_in,
    planes_in,
    sheets_in,
    tile_at,
    window_at,
)
from gevit_kernels.attention.cpu_softmax import softmax_backward, softmax_forward
from gevit_kernels.attention.cpu_stencils import window_dot, window_spread, window_sum
from gevit_kernels.cpu.jit import inline, program
from gevit_kernels.cpu.memory import Pointer, advance, clear, copy_floats, grid, stay_rolled
from gevit_kernels.cpu.vectors import LANES, Vector, lane_numbers, splat, sum_lanes, where

LN_2 = log(2)


class Unit(NamedTuple):
    image: int
    head: int
    span: int
    start: int  # pixels of the flattened map
    stop: int


@inline
def find_unit(plan: Plan, number: int) -> Unit:
    plane = number // plan.span_count
    span = plan.first_span + number % plan.span_count * plan.span_step
    stop = min((span + 1) * plan.span, plan.height * plan.width)
    return Unit(plane // plan.heads, plane % plan.heads, span, span * plan.span, stop)


@inline
def map_in(
    plan: Plan, unit: Unit, tensor: Pointer, part: int, d: int, i: int, elements: int
) -> Pointer:
    """One of the unit's maps in a tensor of [parts, D, heads, elements, H, W]."""
    index = ((part * plan.channels + d) * plan.heads + unit.head) * elements + i
    return advance(tensor, index * plan.height * plan.width)


@inline
def used_vectors(plan: Plan) -> int:
    return (plan.span + 2 * plan.halo + LANES - 1) // LANES


@inline
def load_span(
    plan: Plan,
    unit: Unit,
    planes: Pointer,
    tensor: Pointer,
    part: int,
    elements: int,
    factor: float,
) -> None:
    """Copy in the span and its halo, with zeros beyond the map's ends."""
    start, stop = (
        max(unit.start - plan.halo, 0),
        min(unit.stop + plan.halo, plan.height * plan.width),
    )
    first = plan.halo + start - unit.start
    for d in range(plan.channels):
        stay_rolled()
        for i in range(elements):
            stay_rolled()
            plane = advance(planes, d * plan.channel_stride + i * plan.plane_stride)
            filled = (first + stop - start) // LANES
            clear(grid(plane, 0, LANES), (first + LANES - 1) // LANES)
            clear(grid(advance(plane, filled * LANES), 0, LANES), used_vectors(plan) - filled)
            source = advance(map_in(plan, unit, tensor, part, d, i, elements), start)
            copy_floats(advance(plane, first), source, stop - start, splat(factor), False)


@inline
def store_span(
    plan: Plan,
    unit: Unit,
    planes: Pointer,
    tensor: Pointer,
    part: int,
    elements: int,
    factor: float,
    shared: bool,
) -> None:
    """Copy out the span. If it is `shared` with its neighbours, add it and its halo instead."""
    reach = plan.halo if shared else 0
    start, stop = max(unit.start - reach, 0), min(unit.stop + reach, plan.height * plan.width)
    first = plan.halo + start - unit.start
    for d in range(plan.channels):
        stay_rolled()
        for i in range(elements):
            stay_rolled()
            source = advance(planes, d * plan.channel_stride + i * plan.plane_stride + first)
            target = advance(map_in(plan, unit, tensor, part, d, i, elements), start)
            copy_floats(target, source, stop - start, splat(factor), shared)


@inline
def enter_unit(plan: Plan, tensors: Tensors, scratch: Pointer, unit: Unit) -> None:
    """Load the queries, keys, values and embeddings, and fill in the window's offsets."""
    for part in range(3):
        stay_rolled()
        planes = planes_in(plan, scratch, part)
        factor = plan.log2_scale if part == QUERY else 1.0
        load_span(plan, unit, planes, tensors.qkv, 3 * unit.image + part, plan.elements, factor)
    table = advance(tensors.embeddings, unit.head * plan.slots * plan.channels)
    embeddings = embeddings_in(plan, planes_in(plan, scratch, KEY))
    for slot in range(plan.slots):
        for d in range(plan.channels):
            stay_rolled()
            embeddings[d, slot] = table[slot * plan.channels + d]

    sheets, radius = sheets_in(plan, scratch), plan.window // 2
    clear(sheets.zeros, plan.valued.entries)
    for t in range(plan.window * plan.window):
        stay_rolled()
        shift = (t // plan.window - radius) * plan.width + t % plan.window - radius
        for m in range(plan.elements):
            sheets.offsets[t * plan.elements + m] = m * plan.plane_stride + shift


@inline
def enter_tile(plan: Plan, sheets: Sheets, unit: Unit, pixel: int) -> Vector:
    """Fill in the tile's mask and its offsets to the embeddings. Return its pixels' numbers."""
    to_embeddings = advance(sheets.offsets, plan.window * plan.window * plan.elements)
    for slot in range(plan.slots):
        to_embeddings[slot] = plan.elements * plan.plane_stride + slot * LANES - plan.halo - pixel

    radius, size = plan.window // 2, plan.height * plan.width
    pixels = lane_numbers() + (unit.start + pixel)
    x = lane_numbers() + (unit.start + pixel) % plan.width
    for _ in range((LANES - 2) // plan.width + 1):  # the lanes may run over several rows
        stay_rolled()
        x = where(x < plan.width, x, x - plan.width)
    for dy in range(plan.window):
        stay_rolled()
        # Lanes past the map's end keep every row, so that their softmax stays finite.
        target = pixels + (dy - radius) * plan.width
        row = where((pixels < size) & ((target < 0) | (target >= size)), -inf, 0.0)
        for dx in range(plan.window):
            outside = (x < radius - dx) | (x >= plan.width + radius - dx)
            sheets.mask[dy * plan.window + dx] = where(outside, -inf, row)
    return pixels


@program
def attend(plan: Plan, tensors: Tensors, scratch: Pointer, number: int) -> None:
    unit, sheets = find_unit(plan, number), sheets_in(plan, scratch)
    query, key = planes_in(plan, scratch, QUERY), planes_in(plan, scratch, KEY)
    value, out = planes_in(plan, scratch, VALUE), planes_in(plan, scratch, OUT)
    enter_unit(plan, tensors, scratch, unit)

    for p in range(0, unit.stop - unit.start, LANES):
        pixels = enter_tile(plan, sheets, unit, p)
        window_dot(
            plan.keyed,
            sheets.scores,
            tile_at(plan, query, p),
            window_at(plan, key, p),
            sheets.offsets,
        )
        softmax_forward(plan, tensors, sheets, unit.image * plan.heads + unit.head, pixels)
        window_sum(
            plan.valued,
            tile_at(plan, out, p),
            sheets.weights,
            window_at(plan, value, p),
            sheets.offsets,
        )

    store_span(plan, unit, out, tensors.out, unit.image, plan.outputs, plan.kept_scale, False)


@program
def attend_backward(plan: Plan, tensors: Tensors, scratch: Pointer, number: int) -> None:
    unit, sheets = find_unit(plan, number), sheets_in(plan, scratch)
    query, grad_query = planes_in(plan, scratch, QUERY), planes_in(plan, scratch, GRAD_QUERY)
    key, grad_key = planes_in(plan, scratch, KEY), planes_in(plan, scratch, GRAD_KEY)
    value, grad_value = planes_in(plan, scratch, VALUE), planes_in(plan, scratch, GRAD_VALUE)
    grad_out = planes_in(plan, scratch, OUT)
    enter_unit(plan, tensors, scratch, unit)
    load_span(plan, unit, grad_out, tensors.out, unit.image, plan.outputs, plan.kept_scale)
    for d in range(2 * plan.channels):  # the keys' gradient, then the values'
        channel = advance(grad_key, d * plan.channel_stride)
        clear(embeddings_in(plan, channel), plan.slots)
        for m in range(plan.elements):
            stay_rolled()
            clear(grid(advance(channel, m * plan.plane_stride), 0, LANES), used_vectors(plan))

    plane, offsets = unit.image * plan.heads + unit.head, sheets.offsets
    for p in range(0, unit.stop - unit.start, LANES):
        pixels = enter_tile(plan, sheets, unit, p)
        queries, grad_outs = tile_at(plan, query, p), tile_at(plan, grad_out, p)
        keys = window_at(plan, key, p)
        window_dot(plan.keyed, sheets.scores, queries, keys, offsets)
        window_dot(plan.valued, sheets.grad_weights, grad_outs, window_at(plan, value, p), offsets)
        softmax_backward(plan, tensors, sheets, plane, pixels)
        window_spread(
            plan.valued, window_at(plan, grad_value, p), sheets.weights, grad_outs, offsets
        )
        window_spread(
            plan.keyed, window_at(plan, grad_key, p), sheets.grad_scores, queries, offsets
        )
        window_sum(plan.keyed, tile_at(plan, grad_query, p), sheets.grad_scores, keys, offsets)

    for part in range(3):
        stay_rolled()
        planes = planes_in(plan, scratch, GRAD_QUERY + part)
        factor = (plan.scale, LN_2, 1.0)[part]  # the queries came in scaled, to base 2
        shared = part != QUERY and plan.spans > 1
        store_span(
            plan,
            unit,
            planes,
            tensors.grad_qkv,
            3 * unit.image + part,
            plan.elements,
            factor,
            shared,
        )
    share = advance(
        tensors.grad_embeddings, (plane * plan.spans + unit.span) * plan.slots * plan.channels
    )
    for slot in range(plan.slots):
        for d in range(plan.channels):
            stay_rolled()
            share[slot * plan.channels + d] = (
                sum_lanes(embeddings_in(plan, grad_key)[d, slot]) * LN_2
            )
