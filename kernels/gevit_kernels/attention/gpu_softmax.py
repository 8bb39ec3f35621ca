"""Triton softmax, dropout and their gradient. The G³K² scores exist only in registers.

Tiles are [m, g, v, pixel], for one window offset t at a time. Threads fill the last axes first, so
a row's sum over m stays inside a thread. A GPU has its own unit for exponentials, so unlike the CPU
kernels these do not factorise them. A chunk's buffers are:

    scores          [planes, G, T, G, count]     in base 2, and -inf outside the image
    logits          [planes, G, slots, count]    the queries times the embeddings, in base 2
    weights         [planes, V, T, G, count]     the probabilities after dropout, summed over g
    grad_position   [planes, G, V, T + G, count] the gradients of the spatial and angular terms
"""

import triton
import triton.language as tl

from gevit_kernels.attention import dropout
from gevit_kernels.attention.gpu_stencils import Pointer, Scalar, Tile, locate

MIX_FIRST = tl.constexpr(dropout.MIX_FIRST % 2**32)
MIX_SECOND = tl.constexpr(dropout.MIX_SECOND % 2**32)
LOWEST = tl.constexpr(-3.0e38)  # finite, so that a masked score less the peak is -inf and not NaN

SIZES = ["threshold", "slots", "first_plane", "start", "count"]


@triton.jit
def mix(word: Tile) -> Tile:
    word = (word ^ (word >> 16)) * MIX_FIRST
    word = (word ^ (word >> 13)) * MIX_SECOND
    return word ^ (word >> 16)


@triton.jit
def row_words(
    keys: Pointer, plane: Scalar, pixel: Tile, v: Tile, g: Tile, V: tl.constexpr, G: tl.constexpr
) -> Tile:
    """[1, g, v, pixel]; see dropout.py."""
    words = 0
    if keys is not None:
        row = ((plane * V + v) * G + g + tl.load(keys)).to(tl.uint32)
        words = (mix(mix(row) ^ pixel.to(tl.uint32)) | 1).to(tl.int32)
    return words


@triton.jit
def drop(
    values: Tile, keys: Pointer, words: Tile, threshold: Scalar, t: Scalar, m: Tile, G: tl.constexpr
) -> Tile:
    if keys is not None:
        key = tl.load(keys + 1 + t * G + m, m < G, other=1)
        values = tl.where(words * key < threshold, 0.0, values)
    return values


@triton.jit
def axes(
    count: Scalar, G_BLOCK: tl.constexpr, V_BLOCK: tl.constexpr, PIXELS: tl.constexpr
) -> tuple[Tile, ...]:
    plane, column = locate(count, PIXELS)
    m = tl.arange(0, G_BLOCK)[:, None, None, None]
    g = tl.arange(0, G_BLOCK)[None, :, None, None]
    return plane, m, g, tl.arange(0, V_BLOCK)[None, None, :, None], column[None, None, None, :]


@triton.jit
def look_up(logits: Pointer, table: Pointer, present: Tile, slots: Scalar, count: Scalar) -> Tile:
    """The logits at the slots that `table` points to. `logits` is already at the query."""
    slot = tl.load(table).to(tl.int32)
    return tl.load(logits + slot * count, present & (slot >= 0) & (slot < slots), other=0.0)


@triton.jit
def angular_scores(
    logits: Pointer,
    group_slots: Pointer,
    present: Tile,
    slots: Scalar,
    count: Scalar,
    v: Tile,
    g: Tile,
    m: Tile,
    V: tl.constexpr,
    G: tl.constexpr,
) -> Tile:
    """[m, g, v, pixel], and -inf for the padding along m."""
    angular = 0.0
    if G > 1:
        entry = (tl.minimum(v, V - 1) * G + tl.minimum(g, G - 1)) * G + tl.minimum(m, G - 1)
        angular = look_up(logits, group_slots + entry, present, slots, count)
        angular = tl.where(m < G, angular, -float("inf"))
    return angular


@triton.jit
def tap_scores(
    scores: Pointer,
    logits: Pointer,
    window_slots: Pointer,
    angular: Tile,
    present: Tile,
    slots: Scalar,
    count: Scalar,
    v: Tile,
    t: Scalar,
    m: Tile,
    V: tl.constexpr,
    G: tl.constexpr,
    T: tl.constexpr,
) -> Tile:
    """[m, g, v, pixel]"""
    content = tl.load(scores + (t * G + m) * count, present & (m < G), other=0.0)
    entry = window_slots + tl.minimum(v, V - 1) * T + t
    spatial = look_up(logits, entry, present, slots, count)
    spatial += look_up(logits, entry + V * T, present, slots, count)
    return content + spatial + angular


@triton.jit
def accumulate(score: Tile, peak: Tile, total: Tile) -> tuple[Tile, ...]:
    """One step of the online softmax. Returns the terms, and what rescales the earlier ones."""
    new_peak = tl.maximum(peak, tl.max(score, 0, keep_dims=True))
    terms, decay = tl.exp2(score - new_peak), tl.exp2(peak - new_peak)
    return terms, decay, new_peak, total * decay + tl.sum(terms, 0, keep_dims=True)


@triton.jit(do_not_specialize=SIZES)
def softmax_forward(
    weights: Pointer,
    scores: Pointer,
    logits: Pointer,
    window_slots: Pointer,
    group_slots: Pointer,
    keys: Pointer,
    threshold: Scalar,
    slots: Scalar,
    first_plane: Scalar,
    start: Scalar,
    count: Scalar,
    V: tl.constexpr,
    G: tl.constexpr,
    T: tl.constexpr,
    G_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Fill `weights`. The caller applies the scale of the kept entries."""
    plane, m, g, v, column = axes(count, G_BLOCK, V_BLOCK, PIXELS)
    v += tl.program_id(1) * V_BLOCK
    present = (g < G) & (column < count)
    scores += (plane * G + g) * (T * G) * count + column
    logits += (plane * G + g) * slots * count + column
    weights += (plane * V + v) * (T * G) * count + column
    angular = angular_scores(logits, group_slots, present, slots, count, v, g, m, V, G)

    total = tl.zeros((1, G_BLOCK, V_BLOCK, PIXELS), tl.float32)
    peak = total + LOWEST
    for t in range(T):
        score = tap_scores(
            scores, logits, window_slots, angular, present, slots, count, v, t, m, V, G, T
        )
        _, _, peak, total = accumulate(score, peak, total)

    inverse = tl.where(g < G, 1 / total, 0.0)
    words = row_words(keys, first_plane + plane, start + column, v, g, V, G)
    for t in range(T):
        score = tap_scores(
            scores, logits, window_slots, angular, present, slots, count, v, t, m, V, G, T
        )
        kept = drop(tl.exp2(score - peak), keys, words, threshold, t, m, G)
        tl.store(
            weights + (t * G + m) * count,
            tl.sum(kept * inverse, 1, keep_dims=True),
            (v < V) & (m < G) & (column < count),
        )


@triton.jit(do_not_specialize=SIZES)
def softmax_backward(
    weights: Pointer,
    grad_scores: Pointer,
    grad_position: Pointer,
    scores: Pointer,
    logits: Pointer,
    window_slots: Pointer,
    group_slots: Pointer,
    keys: Pointer,
    threshold: Scalar,
    slots: Scalar,
    first_plane: Scalar,
    start: Scalar,
    count: Scalar,
    V: tl.constexpr,
    G: tl.constexpr,
    T: tl.constexpr,
    G_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Fill `grad_scores` and `grad_position`. `weights` comes in holding their gradient, and is
    overwritten with the weights themselves. With one block of v, `grad_scores` may be `scores`."""
    plane, m, g, v_block, column = axes(count, G_BLOCK, V_BLOCK, PIXELS)
    present = (g < G) & (column < count)
    scores += (plane * G + g) * (T * G) * count + column
    grad_scores += (plane * G + g) * (T * G) * count + column
    logits += (plane * G + g) * slots * count + column

    for first in range(0, V, V_BLOCK):
        v = first + v_block
        own_weights = weights + (plane * V + v) * (T * G) * count + column
        has_weight = (v < V) & (m < G) & (column < count)
        own_position = grad_position + ((plane * G + g) * V + v) * (T + G) * count + column
        angular = angular_scores(logits, group_slots, present, slots, count, v, g, m, V, G)
        words = row_words(keys, first_plane + plane, start + column, v, g, V, G)

        # Δ = Σ P dP. The output sums over g, so flash attention's Δ = dout · out does not hold.
        total = tl.zeros((1, G_BLOCK, V_BLOCK, PIXELS), tl.float32)
        peak, delta = total + LOWEST, total
        for t in range(T):
            score = tap_scores(
                scores, logits, window_slots, angular, present, slots, count, v, t, m, V, G, T
            )
            terms, decay, peak, total = accumulate(score, peak, total)
            grad_weight = tl.load(own_weights + (t * G + m) * count, has_weight, other=0.0)
            pulls = drop(terms, keys, words, threshold, t, m, G) * grad_weight
            delta = delta * decay + tl.sum(pulls, 0, keep_dims=True)
        inverse = tl.where(g < G, 1 / total, 0.0)
        delta *= inverse

        # dS = P dP - P Δ, summed over v, m and t for the content, spatial and angular terms.
        grad_angular = tl.zeros((G_BLOCK, G_BLOCK, V_BLOCK, PIXELS), tl.float32)
        for t in range(T):
            entry = (t * G + m) * count
            score = tap_scores(
                scores, logits, window_slots, angular, present, slots, count, v, t, m, V, G, T
            )
            probability = tl.exp2(score - peak) * inverse
            kept = drop(probability, keys, words, threshold, t, m, G)
            grad = kept * tl.load(own_weights + entry, has_weight, other=0.0) - probability * delta
            grad_angular += grad
            weight, grad_content = tl.sum(kept, 1, keep_dims=True), tl.sum(grad, 2, keep_dims=True)
            if V > V_BLOCK:
                grad_content += tl.load(
                    grad_scores + entry, present & (m < G) & (first > 0), other=0.0
                )
            tl.store(own_position + t * count, tl.sum(grad, 0, keep_dims=True), present & (v < V))
            tl.debug_barrier()  # every thread has read what the next two stores replace
            tl.store(own_weights + entry, weight, has_weight)
            tl.store(grad_scores + entry, grad_content, present & (m < G))
        if G == 1:  # the softmax cancels the angular term, so this is rounding noise
            grad_angular = tl.zeros_like(grad_angular)
        tl.store(own_position + (T + m) * count, grad_angular, present & has_weight)
        tl.debug_barrier()  # the next block of v reads `grad_scores`
