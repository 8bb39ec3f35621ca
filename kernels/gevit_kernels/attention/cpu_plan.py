"""How the CPU kernels cut up a call.

A map is flattened, so that a window offset is a constant shift. A unit of work is one span of
pixels of one head of one image. A tile is `LANES` of those pixels, one on each vector lane.
"""

from typing import NamedTuple

import torch

from gevit_kernels.attention.cpu_stencils import Stencil, make_stencil
from gevit_kernels.attention.problem import Problem
from gevit_kernels.cpu.launch import Constant
from gevit_kernels.cpu.memory import Pointer
from gevit_kernels.cpu.vectors import CACHE_LINE, LANES
from gevit_kernels.sizes import ceil_div

UNITS_PER_THREAD = 4


class Plan(NamedTuple):
    elements: Constant
    window: Constant
    dropout: Constant  # 0 or 1
    keyed: Stencil  # queries against keys and embeddings
    valued: Stencil  # outputs against values
    sheet_rows: Constant
    sheet_stride: Constant
    plane_stride: Constant
    channel_stride: Constant

    channels: int
    outputs: int
    slots: int
    heads: int
    height: int
    width: int
    pixels: int
    span: int  # pixels in a unit
    spans: int  # units in a map
    halo: int
    scale: float
    log2_scale: float
    threshold: int
    kept_scale: float
    # A launch covers `span_count` spans of each map: `first_span`, and every `span_step`-th after.
    first_span: int
    span_step: int
    span_count: int


class Tensors(NamedTuple):
    qkv: Pointer
    embeddings: Pointer
    row_slots: Pointer  # [V, T]
    column_slots: Pointer  # [V, T]
    group_slots: Pointer  # [V, G, G]
    slot_ranges: Pointer  # [3, 2]: where the slots of each of those three start and stop
    keys: Pointer  # see dropout.py
    out: Pointer  # in backward, its gradient
    grad_qkv: Pointer
    grad_embeddings: Pointer  # [B, heads, spans, slots, D]: each unit's share


def make_plan(problem: Problem) -> Plan:
    halo = ceil_div(problem.halo, LANES) * LANES  # so that tiles are aligned
    capacity = _capacity(halo)
    span = _span(problem, halo, capacity)
    spans = ceil_div(problem.pixels, span)
    plane_stride = _odd_lines(capacity)
    planes = max(problem.elements, problem.outputs)
    entries = problem.taps * problem.elements
    sizes = problem.channels, problem.elements, problem.window
    return Plan(
        channels=problem.channels,
        outputs=problem.outputs,
        elements=problem.elements,
        window=problem.window,
        slots=problem.slots,
        dropout=int(problem.keys is not None),
        keyed=make_stencil(problem.elements, *sizes, problem.slots),
        valued=make_stencil(problem.outputs, *sizes, 0),
        sheet_rows=2 * (problem.elements + problem.outputs) + 10,  # see cpu_scratch.Sheets
        sheet_stride=_odd_lines((entries + problem.slots) * LANES),
        heads=problem.heads,
        height=problem.height,
        width=problem.width,
        pixels=problem.pixels,
        span=span,
        spans=spans,
        halo=halo,
        plane_stride=plane_stride,
        channel_stride=_odd_lines(planes * plane_stride + problem.slots * LANES),
        scale=problem.scale,
        log2_scale=problem.log2_scale,
        threshold=problem.threshold,
        kept_scale=problem.kept_scale,
        first_span=0,
        span_step=1,
        span_count=spans,
    )


def _capacity(halo: int) -> int:
    """The pixels that a scratch plane holds. A constant stride frees the stencils' address
    registers, and doubling lets one kernel serve most image sizes."""
    capacity = 1024
    while capacity < 4 * halo + LANES:
        capacity *= 2
    return capacity


def _span(problem: Problem, halo: int, capacity: int) -> int:
    """As long as fits, since each span copies its halos, unless threads would go short of work.
    At least two halos long, so that every other span touches different keys."""
    tiles = ceil_div(problem.pixels, LANES)
    to_fit = ceil_div(tiles, (capacity - 2 * halo) // LANES)
    to_share = ceil_div(UNITS_PER_THREAD * torch.get_num_threads(), problem.batch * problem.heads)
    spans = max(to_fit, to_share)
    return max(ceil_div(tiles, spans), ceil_div(2 * halo, LANES)) * LANES


def _odd_lines(floats: int) -> int:
    """Round up to an odd number of cache lines, so that successive rows use different sets."""
    return (ceil_div(floats, CACHE_LINE) | 1) * CACHE_LINE
