"""Softmax, dropout and their gradient, for one tile of pixels.

A score is a[g, t, m] + b[v, g, t] + c[v, g, m], so its exponential is a product of a content, a
spatial and an angular factor. That takes one exponential per dot product instead of one per score.

A row of `scores` is indexed by j = t * G + m, and goes on with the query's dot product with each
position embedding. Its gradient is laid out alike.
"""

from math import inf

from gevit_kernels.attention.cpu_plan import Plan, Tensors
from gevit_kernels.attention.cpu_scratch import Sheets
from gevit_kernels.attention.cpu_spans import Tile
from gevit_kernels.attention.dropout import MIX_FIRST, MIX_SECOND
from gevit_kernels.cpu.jit import inline
from gevit_kernels.cpu.memory import Grid, Pointer, advance, clear, corner, registers, stay_rolled
from gevit_kernels.cpu.vectors import Vector, any_lane, exp2, maximum, splat, where

# Products under 2**-126 vanish. While a row's total stays above this, they are below its rounding.
SMALLEST_TOTAL = 2.0**-80


@inline
def mix(word: Vector) -> Vector:
    word = (word ^ (word >> 16)) * MIX_FIRST
    word = (word ^ (word >> 13)) * MIX_SECOND
    return word ^ (word >> 16)


@inline
def row_word(plan: Plan, tensors: Tensors, tile: Tile, v: int, g: int) -> Vector:
    row = (tile.plane * plan.outputs + v) * plan.elements + g
    return mix(mix(splat(row + tensors.keys[0])) ^ tile.pixels) | 1


@inline
def drop(plan: Plan, keys: Pointer, word: Vector, j: int, value: Vector) -> Vector:
    return where(word * keys[j] < plan.threshold, 0.0, value) if plan.dropout else value


@inline
def slots_of_row(plan: Plan, tensors: Tensors, tile: Tile, v: int, g: int) -> tuple[Pointer, ...]:
    """A softmax row's slots: of each tap's row, of each tap's column, and of each m."""
    tap = v * plan.window * plan.window + tile.first_tap
    turns = advance(tensors.group_slots, (v * plan.elements + g) * plan.elements)
    return advance(tensors.row_slots, tap), advance(tensors.column_slots, tap), turns


@inline
def factorise(plan: Plan, tensors: Tensors, sheets: Sheets, tile: Tile, scores: Grid) -> None:
    """Fill in one query's factors, each peaking at 1."""
    taps, elements = tile.taps, plan.elements
    peak = splat(-inf)
    for t in range(taps):
        stay_rolled()
        tap_peak = scores[t * elements]
        for m in range(1, elements):
            tap_peak = maximum(scores[t * elements + m], tap_peak)
        peak = maximum(tap_peak + sheets.mask[t], peak)
    for t in range(taps):
        stay_rolled()
        shift = sheets.mask[t] - peak
        for m in range(elements):
            sheets.content[t * elements + m] = exp2(scores[t * elements + m] + shift)

    logits = corner(scores, (0, tile.entries))
    for term in range(3 if elements > 1 else 2):
        start, stop = tensors.slot_ranges[2 * term], tensors.slot_ranges[2 * term + 1]
        peak = splat(-inf)
        for slot in range(start, stop):
            stay_rolled()
            peak = maximum(logits[slot], peak)
        for slot in range(start, stop):
            stay_rolled()
            sheets.position[term, slot] = exp2(logits[slot] - peak)


@inline
def normalise_row(
    plan: Plan,
    tensors: Tensors,
    sheets: Sheets,
    tile: Tile,
    scores: Grid,
    angular: Grid,
    v: int,
    g: int,
) -> Grid:
    """Return `content` such that P[t, m] = content[t * G + m] * sheets.spatial[t] * angular[m]."""
    taps, elements = tile.taps, plan.elements
    rows, columns, turns = slots_of_row(plan, tensors, tile, v, g)

    content, sums = sheets.content, registers(1, plan.elements)
    for t in range(taps):
        stay_rolled()
        spatial = sheets.position[0, rows[t]] * sheets.position[1, columns[t]]
        sheets.spatial[t] = spatial
        for m in range(elements):
            sums[m] += content[t * elements + m] * spatial
    total = splat(0.0)
    for m in range(elements):
        angular[m] = sheets.position[2, turns[m]] if elements > 1 else splat(1.0)
        total += angular[m] * sums[m]

    if any_lane(total < SMALLEST_TOTAL):
        # The factors peak at different entries. Shift the whole score by its own peak instead.
        content, logits, peak = sheets.joint, corner(scores, (0, tile.entries)), splat(-inf)
        for t in range(taps):
            stay_rolled()
            spatial = logits[rows[t]] + logits[columns[t]] + sheets.mask[t]
            sheets.spatial[t] = 1.0
            for m in range(elements):
                score = scores[t * elements + m] + spatial
                if elements > 1:
                    score += logits[turns[m]]
                content[t * elements + m] = score
                peak = maximum(score, peak)
        total = splat(0.0)
        for j in range(tile.entries):
            stay_rolled()
            content[j] = exp2(content[j] - peak)
            total += content[j]
        for m in range(elements):
            angular[m] = 1.0

    inverse = 1.0 / total
    for m in range(elements):
        angular[m] *= inverse
    return content


@inline
def softmax_forward(plan: Plan, tensors: Tensors, sheets: Sheets, tile: Tile) -> None:
    """From `scores`, fill `weights`. The caller applies the scale of the kept entries."""
    taps, elements = tile.taps, plan.elements
    keys = advance(tensors.keys, 1 + tile.first_tap * elements)
    for g in range(elements):
        scores = corner(sheets.scores, (g, 0))
        factorise(plan, tensors, sheets, tile, scores)
        for v in range(plan.outputs):
            angular = registers(1, plan.elements)
            content = normalise_row(plan, tensors, sheets, tile, scores, angular, v, g)
            word = row_word(plan, tensors, tile, v, g)
            weights_so_far = corner(sheets.weights, (v, 0)) if g else sheets.zeros
            for t in range(taps):
                stay_rolled()
                spatial = sheets.spatial[t]
                for m in range(elements):
                    j = t * elements + m
                    kept = drop(plan, keys, word, j, content[j] * spatial)
                    sheets.weights[v, j] = weights_so_far[j] + kept * angular[m]


@inline
def softmax_backward(plan: Plan, tensors: Tensors, sheets: Sheets, tile: Tile) -> None:
    """From `scores` and `grad_weights`, fill `weights` and `grad_scores`.

    The caller applies the scale of the kept entries, and that of the scores.
    """
    taps, elements = tile.taps, plan.elements
    keys = advance(tensors.keys, 1 + tile.first_tap * elements)
    for g in range(elements):
        scores, grad_scores = corner(sheets.scores, (g, 0)), corner(sheets.grad_scores, (g, 0))
        grad_logits = corner(grad_scores, (0, tile.entries))
        clear(grad_logits, plan.slots)
        factorise(plan, tensors, sheets, tile, scores)
        for v in range(plan.outputs):
            angular = registers(1, plan.elements)
            content = normalise_row(plan, tensors, sheets, tile, scores, angular, v, g)
            word = row_word(plan, tensors, tile, v, g)
            weights_so_far = corner(sheets.weights, (v, 0)) if g else sheets.zeros

            # Δ = Σ P dP. The output sums over g, so flash attention's Δ = dout · out does not hold.
            delta = splat(0.0)
            for t in range(taps):
                stay_rolled()
                spatial, tap_delta = sheets.spatial[t], splat(0.0)
                for m in range(elements):
                    j = t * elements + m
                    kept = drop(plan, keys, word, j, content[j] * spatial * angular[m])
                    pull = kept * sheets.grad_weights[v, j]
                    sheets.weights[v, j] = weights_so_far[j] + kept
                    sheets.pulls[j] = pull
                    tap_delta = tap_delta + pull if m else pull
                delta += tap_delta

            # dS = P dP - P Δ, summed over v, m and t for the content, spatial and angular terms.
            rows, columns, turns = slots_of_row(plan, tensors, tile, v, g)
            grad_so_far = grad_scores if v else sheets.zeros
            grad_angular = registers(1, plan.elements)
            for m in range(elements):
                angular[m] *= delta
            for t in range(taps):
                stay_rolled()
                spatial, grad_spatial = sheets.spatial[t], splat(0.0)
                for m in range(elements):
                    j = t * elements + m
                    grad = sheets.pulls[j] - content[j] * spatial * angular[m]
                    grad_scores[j] = grad_so_far[j] + grad
                    grad_angular[m] += grad
                    grad_spatial = grad_spatial + grad if m else grad
                grad_logits[rows[t]] += grad_spatial
                grad_logits[columns[t]] += grad_spatial
            if elements > 1:
                for m in range(elements):
                    grad_logits[turns[m]] += grad_angular[m]
