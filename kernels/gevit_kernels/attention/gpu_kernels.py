"""The Triton kernels of the softmax. A thread has the element that none of its sums runs over.

    kernel            a thread has   sums over     leaves
    normalise         g              m, t          scores, logits, peaks, inverses
    weigh             v              g, m, t       the output; in backward the weights, their
                                                   gradient, and the deltas
    differentiate     g              v, m, t       the gradients of the scores, logits and queries

The G³K² probabilities exist only in registers. The grid's second axis is the head.
"""

import triton
import triton.language as tl

from gevit_kernels.attention.gpu_softmax import (
    angular_logits,
    angular_scores,
    drop,
    entries,
    key_block,
    prefetch_next_tap,
    row_entries,
    row_words,
    rows_of_output,
    rows_of_query,
    spatial_logits,
    tap_entries,
    whole_scores,
)
from gevit_kernels.attention.gpu_stencils import (
    KEY,
    QUERY,
    VALUE,
    add_weighted,
    dot,
    first_channel,
    load_channels,
    locate,
    own_scratch,
    part_of,
    per_thread,
    store_channels,
    tap_at,
    threads,
    zero_channels,
)
from gevit_kernels.gpu import Pointer, Scalar, Tile, kernel, zeros_like

LOWEST = tl.constexpr(-3.0e38)  # finite, so that a masked score less the peak is -inf and not NaN


@kernel
def normalise(
    scratch: Pointer,
    qkv: Pointer,
    start: Scalar,
    stop: Scalar,
    height: Scalar,
    width: Scalar,
    block_floats: Scalar,
    window_slots: Pointer,
    group_slots: Pointer,
    embeddings: Pointer,
    log2_scale: Scalar,
    PLAN: tl.constexpr,
) -> None:
    at = locate(threads(PLAN), start, stop, height, width, PLAN.G, PLAN)
    scratch = own_scratch(scratch, at.index, block_floats, PLAN)
    rows = rows_of_query(scratch, at, PLAN)
    queries, stride = part_of(qkv, QUERY, rows.g, at, PLAN)
    query = load_channels(queries, stride, log2_scale, at, PLAN.D)

    embeddings += tl.program_id(1) * (PLAN.SLOTS * PLAN.D)
    for slot in range(PLAN.SLOTS):
        logit = dot(query, embeddings + slot * PLAN.D, 1)
        tl.store(entries(scratch.rows + PLAN.logits, slot, rows.g, PLAN.G, PLAN), logit)
    tl.debug_barrier()

    total = zeros_like(rows.v + rows.g)
    peak = total + LOWEST
    for block in range(PLAN.KEY_BLOCKS):
        m, has_key = key_block(block, PLAN)
        keys, stride = part_of(qkv, KEY, m, at, PLAN)
        angular = angular_scores(rows, group_slots, m, has_key, PLAN)
        for step in range(PLAN.TAPS):
            tap, visit = tap_at(at, step, PLAN), block * PLAN.TAPS + step
            content = dot(query, per_thread(keys, tap.shift), stride)
            content = tl.where(tap.inside, content, -float("inf"))
            score = whole_scores(content, spatial_logits(rows, window_slots, tap.t, PLAN), angular)
            tl.store(tap_entries(scratch.taps + PLAN.scores, visit, rows.g, PLAN.G, PLAN), content)
            new_peak = tl.maximum(peak, tl.max(score, 1, keep_dims=True))
            total *= tl.exp2(peak - new_peak)
            total += tl.sum(tl.exp2(score - new_peak), 1, keep_dims=True)
            peak = new_peak
    tl.store(row_entries(rows, PLAN.peaks, PLAN), peak)
    tl.store(row_entries(rows, PLAN.inverses, PLAN), 1 / total)


@kernel
def weigh(
    scratch: Pointer,
    qkv: Pointer,
    start: Scalar,
    stop: Scalar,
    height: Scalar,
    width: Scalar,
    block_floats: Scalar,
    window_slots: Pointer,
    group_slots: Pointer,
    out: Pointer,
    dropout_keys: Pointer,
    threshold: Scalar,
    kept_scale: Scalar,
    PLAN: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """In backward, `out` holds the output's gradient."""
    at = locate(threads(PLAN), start, stop, height, width, PLAN.V, PLAN)
    scratch = own_scratch(scratch, at.index, block_floats, PLAN)
    rows = rows_of_output(scratch, at, PLAN)
    words = row_words(dropout_keys, rows, at, PLAN)
    peak = tl.load(row_entries(rows, PLAN.peaks, PLAN))
    inverse = tl.load(row_entries(rows, PLAN.inverses, PLAN), rows.exists, other=0.0)
    out, out_stride = first_channel(out, at.image, rows.v, at, PLAN.V, PLAN.D)
    if BACKWARD:
        grad_out = load_channels(out, out_stride, kept_scale, at, PLAN.D)
        delta = zeros_like(peak)
    else:
        sums = zero_channels(rows.v, PLAN.D)

    for block in range(PLAN.KEY_BLOCKS):
        m, has_key = key_block(block, PLAN)
        values, stride = part_of(qkv, VALUE, m, at, PLAN)
        angular = angular_scores(rows, group_slots, m, has_key, PLAN)
        for step in range(PLAN.TAPS):
            tap, visit = tap_at(at, step, PLAN), block * PLAN.TAPS + step
            prefetch_next_tap(scratch.taps + PLAN.scores, visit, at, PLAN.G, PLAN)
            content = tl.load(tap_entries(scratch.taps + PLAN.scores, visit, rows.g, PLAN.G, PLAN))
            score = whole_scores(content, spatial_logits(rows, window_slots, tap.t, PLAN), angular)
            kept = drop(tl.exp2(score - peak), dropout_keys, words, threshold, tap.t * PLAN.G + m)
            weight = tl.sum(kept * inverse, 0, keep_dims=True)
            if BACKWARD:
                # The output sums over g, so flash attention's Δ = dout · out does not hold.
                grad_weight = dot(grad_out, per_thread(values, tap.shift), stride)
                delta += tl.sum(kept * grad_weight, 1, keep_dims=True)
                weights, grads = scratch.taps + PLAN.weights, scratch.taps + PLAN.grad_weights
                tl.store(tap_entries(weights, visit, rows.v, PLAN.V, PLAN), weight)
                tl.store(tap_entries(grads, visit, rows.v, PLAN.V, PLAN), grad_weight)
            else:
                sums = add_weighted(sums, weight, per_thread(values, tap.shift), stride, True)

    if BACKWARD:
        tl.store(row_entries(rows, PLAN.deltas, PLAN), delta * inverse, rows.exists)
    else:
        store_channels(out, out_stride, sums, kept_scale, at.exists, False)


@triton.jit
def add_to_gradient(logits: Pointer, gradient: Tile, mask: Tile, PLAN: tl.constexpr) -> None:
    """Only this thread adds to these entries, so the order is fixed. The atomic is for speed: it
    does not wait for the old value."""
    mask &= tl.full(gradient.shape, 1, tl.int1)  # the interpreter misreads a mask that is broadcast
    tl.atomic_add(logits + (PLAN.grad_logits - PLAN.logits), gradient, mask, sem="relaxed")


@kernel
def differentiate(
    scratch: Pointer,
    qkv: Pointer,
    start: Scalar,
    stop: Scalar,
    height: Scalar,
    width: Scalar,
    block_floats: Scalar,
    window_slots: Pointer,
    group_slots: Pointer,
    embeddings: Pointer,
    grad_qkv: Pointer,
    dropout_keys: Pointer,
    threshold: Scalar,
    scale: Scalar,
    PLAN: tl.constexpr,
) -> None:
    at = locate(threads(PLAN), start, stop, height, width, PLAN.G, PLAN)
    scratch = own_scratch(scratch, at.index, block_floats, PLAN)
    rows = rows_of_query(scratch, at, PLAN)
    words = row_words(dropout_keys, rows, at, PLAN)
    peak = tl.load(row_entries(rows, PLAN.peaks, PLAN))
    inverse = tl.load(row_entries(rows, PLAN.inverses, PLAN), rows.exists, other=0.0)
    delta = tl.load(row_entries(rows, PLAN.deltas, PLAN)) * inverse
    for slot in range(PLAN.SLOTS):
        tl.store(entries(scratch.rows + PLAN.grad_logits, slot, rows.g, PLAN.G, PLAN), 0.0)
    tl.debug_barrier()

    # dS = P (dP - Δ), summed over v, m and t for the content, spatial and angular terms.
    grad_query = zero_channels(rows.g, PLAN.D)
    for block in range(PLAN.KEY_BLOCKS):
        m, has_key = key_block(block, PLAN)
        keys, stride = part_of(qkv, KEY, m, at, PLAN)
        angular = angular_scores(rows, group_slots, m, has_key, PLAN)
        grad_angular = zeros_like(peak + m)
        for step in range(PLAN.TAPS):
            tap, visit = tap_at(at, step, PLAN), block * PLAN.TAPS + step
            prefetch_next_tap(scratch.taps + PLAN.scores, visit, at, PLAN.G, PLAN)
            prefetch_next_tap(scratch.taps + PLAN.grad_weights, visit, at, PLAN.V, PLAN)
            scores = tap_entries(scratch.taps + PLAN.scores, visit, rows.g, PLAN.G, PLAN)
            content = tl.load(scores)
            pull = tl.load(
                tap_entries(scratch.taps + PLAN.grad_weights, visit, rows.v, PLAN.V, PLAN)
            )
            spatial = spatial_logits(rows, window_slots, tap.t, PLAN)
            score = whole_scores(content, spatial, angular)
            pull = drop(pull, dropout_keys, words, threshold, tap.t * PLAN.G + m)
            grad = tl.exp2(score - peak) * (pull * inverse - delta)

            grad_angular += grad
            grad_content = tl.sum(grad, 0, keep_dims=True)
            grad_spatial = tl.sum(grad, 1, keep_dims=True)
            grad_query = add_weighted(
                grad_query, grad_content, per_thread(keys, tap.shift), stride, True
            )
            tl.store(scores, grad_content)
            add_to_gradient(spatial[0], grad_spatial, rows.exists, PLAN)
            add_to_gradient(spatial[1], grad_spatial, rows.exists, PLAN)
        if PLAN.G > 1:
            logits = angular_logits(rows, group_slots, m, PLAN)
            add_to_gradient(logits, grad_angular, rows.exists & has_key, PLAN)
    tl.debug_barrier()

    embeddings += tl.program_id(1) * (PLAN.SLOTS * PLAN.D)
    for slot in range(PLAN.SLOTS):
        grad_logits = entries(scratch.rows + PLAN.grad_logits, slot, rows.g, PLAN.G, PLAN)
        grad_logit = tl.load(grad_logits, cache_modifier=".cg")  # atomics go past the L1 cache
        embedding = embeddings + slot * PLAN.D
        grad_query = add_weighted(grad_query, grad_logit, embedding, 1, False)
    grad_queries, stride = part_of(grad_qkv, QUERY, rows.g, at, PLAN)
    store_channels(grad_queries, stride, grad_query, scale, at.exists, False)
