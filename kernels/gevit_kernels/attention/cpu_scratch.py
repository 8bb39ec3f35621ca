"""A thread's working memory: planes for a span of pixels, and sheets for a tile.

In a set of planes, channel d of element i at the span's pixel p lies `d * channel_stride + i *
plane_stride + halo + p` floats in. Rows are not padded, so a window wraps around the image's sides,
and the mask removes what it meets there. The position embeddings follow the keys' planes, the same
in every lane: to the stencils they are just more keys.
"""

from typing import NamedTuple

from gevit_kernels.attention.cpu_plan import Plan
from gevit_kernels.cpu.jit import inline
from gevit_kernels.cpu.memory import Grid, Pointer, advance, as_integers, corner, grid
from gevit_kernels.cpu.vectors import LANES


class Sheets(NamedTuple):
    """A tile's vectors. J = T * G counts the window's entries, in the order t * G + m."""

    scores: Grid  # [G, J + slots]
    grad_scores: Grid  # [G, J + slots]
    weights: Grid  # [V, J]: the probabilities after dropout, summed over g
    grad_weights: Grid  # [V, J]
    mask: Grid  # [T]: 0 inside the image, -inf outside
    content: Grid  # [J]: factors of the current g
    spatial: Grid  # [T]: factors of the current (v, g)
    joint: Grid  # [J]: stands in for `content` in a row whose factors underflow
    pulls: Grid  # [J]: kept probability times its gradient, of the current (v, g)
    zeros: Grid  # [J]: where sums start from, so that they need no clearing
    position: Grid  # [3, slots]: row, column and group factors of the current g
    offsets: Pointer  # [J + slots] integers: from the tile to each key


QUERY, KEY, VALUE, OUT, GRAD_QUERY, GRAD_KEY, GRAD_VALUE = range(7)  # the sets of planes


def scratch_floats(plan: Plan, plane_sets: int) -> int:
    return plan.sheet_rows * plan.sheet_stride + plane_sets * plan.channels * plan.channel_stride


@inline
def sheets_in(plan: Plan, scratch: Pointer) -> Sheets:
    top = grid(scratch, plan.sheet_stride, LANES)
    by_output = corner(top, (2 * plan.elements, 0))
    single = corner(by_output, (2 * plan.outputs, 0))
    return Sheets(
        scores=top,
        grad_scores=corner(top, (plan.elements, 0)),
        weights=by_output,
        grad_weights=corner(by_output, (plan.outputs, 0)),
        mask=single,
        content=corner(single, (1, 0)),
        spatial=corner(single, (2, 0)),
        joint=corner(single, (3, 0)),
        pulls=corner(single, (4, 0)),
        zeros=corner(single, (5, 0)),
        position=corner(single, (6, 0)),
        offsets=as_integers(advance(scratch, (plan.sheet_rows - 1) * plan.sheet_stride)),
    )


@inline
def planes_in(plan: Plan, scratch: Pointer, which: int) -> Pointer:
    sheets = plan.sheet_rows * plan.sheet_stride
    return advance(scratch, sheets + which * plan.channels * plan.channel_stride)


@inline
def tile_at(plan: Plan, planes: Pointer, pixel: int) -> Grid:
    """[element, D]"""
    return grid(advance(planes, plan.halo + pixel), plan.plane_stride, plan.channel_stride)


@inline
def window_at(plan: Plan, planes: Pointer, pixel: int) -> Grid:
    """[D, offset]"""
    return grid(advance(planes, plan.halo + pixel), plan.channel_stride, 1)


@inline
def embeddings_in(plan: Plan, planes: Pointer) -> Grid:
    """[D, slots]"""
    return grid(advance(planes, plan.elements * plan.plane_stride), plan.channel_stride, LANES)
