"""The Numba kernels: for each tile of a span, stencils, softmax, stencils."""

from math import log

from gevit_kernels.attention.cpu_plan import Plan, Tensors
from gevit_kernels.attention.cpu_scratch import (
    GRAD_KEY,
    GRAD_QUERY,
    GRAD_VALUE,
    KEY,
    OUT,
    QUERY,
    VALUE,
    embeddings_in,
    planes_in,
    sheets_in,
    tile_at,
    window_at,
)
from gevit_kernels.attention.cpu_softmax import softmax_backward, softmax_forward
from gevit_kernels.attention.cpu_spans import (
    Span,
    clear_plane,
    enter_tile,
    find_span,
    load_span,
    maps_in,
    plane_at,
    store_span,
)
from gevit_kernels.attention.cpu_stencils import Window, window_dot, window_spread, window_sum
from gevit_kernels.cpu.jit import inline, program
from gevit_kernels.cpu.memory import Pointer, advance, clear, stay_rolled
from gevit_kernels.cpu.vectors import LANES, sum_lanes

LN_2 = log(2)


@inline
def load_inputs(plan: Plan, tensors: Tensors, scratch: Pointer, span: Span) -> None:
    """The queries come in scaled, so that their dot products are scores in base 2."""
    for part in range(3):
        stay_rolled()
        maps = maps_in(plan, span, tensors.qkv, 3 * span.image + part, plan.elements)
        factor = plan.log2_scale if part == QUERY else 1.0
        load_span(plan, span, planes_in(plan, scratch, part), maps, factor)
    table = advance(tensors.embeddings, span.head * plan.slots * plan.channels)
    embeddings = embeddings_in(plan, planes_in(plan, scratch, KEY))
    for slot in range(plan.slots):
        for d in range(plan.channels):
            stay_rolled()
            embeddings[d, slot] = table[slot * plan.channels + d]
    clear(sheets_in(plan, scratch).zeros, plan.window * plan.window * plan.elements)


@inline
def clear_gradient(plan: Plan, planes: Pointer) -> None:
    for d in range(plan.channels):
        stay_rolled()
        clear(embeddings_in(plan, plane_at(plan, planes, d, 0)), plan.slots)
        for m in range(plan.elements):
            stay_rolled()
            clear_plane(plane_at(plan, planes, d, m), 0, plan.span + 2 * plan.halo)


@inline
def store_gradients(plan: Plan, tensors: Tensors, scratch: Pointer, span: Span) -> None:
    for part in range(3):
        stay_rolled()
        maps = maps_in(plan, span, tensors.grad_qkv, 3 * span.image + part, plan.elements)
        factor = (plan.scale, LN_2, 1.0)[part]  # the keys' was summed from the scaled queries
        shared = part != QUERY and plan.spans > 1
        store_span(plan, span, planes_in(plan, scratch, GRAD_QUERY + part), maps, factor, shared)
    share = advance(tensors.grad_embeddings, span.number * plan.slots * plan.channels)
    gradient = embeddings_in(plan, planes_in(plan, scratch, GRAD_KEY))
    for slot in range(plan.slots):
        for d in range(plan.channels):
            stay_rolled()
            share[slot * plan.channels + d] = sum_lanes(gradient[d, slot]) * LN_2


@program
def attend(plan: Plan, tensors: Tensors, scratch: Pointer, unit: int) -> None:
    span, sheets = find_span(plan, unit), sheets_in(plan, scratch)
    query, key = planes_in(plan, scratch, QUERY), planes_in(plan, scratch, KEY)
    value, out = planes_in(plan, scratch, VALUE), planes_in(plan, scratch, OUT)
    load_inputs(plan, tensors, scratch, span)

    for p in range(0, span.stop - span.start, LANES):
        tile = enter_tile(plan, sheets, span, p)
        keys = Window(window_at(plan, key, p), sheets.offsets, tile.entries + plan.slots)
        values = Window(window_at(plan, value, p), sheets.offsets, tile.entries)
        window_dot(plan.keyed, sheets.scores, tile_at(plan, query, p), keys)
        softmax_forward(plan, tensors, sheets, tile)
        window_sum(plan.valued, tile_at(plan, out, p), sheets.weights, values)

    maps = maps_in(plan, span, tensors.out, span.image, plan.outputs)
    store_span(plan, span, out, maps, plan.kept_scale, False)


@program
def attend_backward(plan: Plan, tensors: Tensors, scratch: Pointer, unit: int) -> None:
    span, sheets = find_span(plan, unit), sheets_in(plan, scratch)
    query, grad_query = planes_in(plan, scratch, QUERY), planes_in(plan, scratch, GRAD_QUERY)
    key, grad_key = planes_in(plan, scratch, KEY), planes_in(plan, scratch, GRAD_KEY)
    value, grad_value = planes_in(plan, scratch, VALUE), planes_in(plan, scratch, GRAD_VALUE)
    grad_out = planes_in(plan, scratch, OUT)
    load_inputs(plan, tensors, scratch, span)
    maps = maps_in(plan, span, tensors.out, span.image, plan.outputs)
    load_span(plan, span, grad_out, maps, plan.kept_scale)
    clear_gradient(plan, grad_key)
    clear_gradient(plan, grad_value)

    for p in range(0, span.stop - span.start, LANES):
        tile = enter_tile(plan, sheets, span, p)
        queries, grad_outs = tile_at(plan, query, p), tile_at(plan, grad_out, p)
        keys = Window(window_at(plan, key, p), sheets.offsets, tile.entries + plan.slots)
        values = Window(window_at(plan, value, p), sheets.offsets, tile.entries)
        grad_keys = Window(window_at(plan, grad_key, p), keys.offsets, keys.entries)
        grad_values = Window(window_at(plan, grad_value, p), values.offsets, values.entries)

        window_dot(plan.keyed, sheets.scores, queries, keys)
        window_dot(plan.valued, sheets.grad_weights, grad_outs, values)
        softmax_backward(plan, tensors, sheets, tile)
        window_spread(plan.valued, grad_values, sheets.weights, grad_outs)
        window_spread(plan.keyed, grad_keys, sheets.grad_scores, queries)
        window_sum(plan.keyed, tile_at(plan, grad_query, p), sheets.grad_scores, keys)

    store_gradients(plan, tensors, scratch, span)
