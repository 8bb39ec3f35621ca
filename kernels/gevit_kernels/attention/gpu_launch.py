"""Grids and block sizes for the Triton kernels, on one chunk of a call."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from triton import cdiv, next_power_of_2

from gevit_kernels.attention import gpu_softmax, gpu_stencils
from gevit_kernels.attention.problem import Problem

SCRATCH_FLOATS = 96 * 2**20  # 384 MiB. Less means more launches, and emptier ones.
WARP = 32
STENCIL_WARPS = 2
FUSE = {"enable_fp_fusion": True}  # multiply-adds, which Triton 3.10 no longer fuses by default


@dataclass(frozen=True)
class Chunk:
    """Pixels `start` to `start + count` of some planes. A plane is one head of one image."""

    problem: Problem
    first_plane: int
    planes: int
    start: int
    count: int

    def empty(self, rows: int, entries: int) -> Tensor:
        return self.problem.embeddings.new_empty(self.planes, rows, entries, self.count)

    def of(self, tensor: Tensor) -> Tensor:
        """Its part of a tensor with planes on the first axis and pixels on the last."""
        return tensor[self.plane_range, ..., self.start : self.start + self.count]

    @property
    def plane_range(self) -> slice:
        return slice(self.first_plane, self.first_plane + self.planes)

    @property
    def is_whole_maps(self) -> bool:
        return self.count == self.problem.pixels


def chunks(problem: Problem, backward: bool) -> Iterator[Chunk]:
    """Cover the call with chunks of about equal size, whose buffers fit in `SCRATCH_FLOATS`."""
    elements, outputs, entries = problem.elements, problem.outputs, problem.taps * problem.elements
    floats = (elements + outputs) * entries + elements * problem.slots  # for each pixel
    if backward:
        floats += elements * outputs * (problem.taps + elements)
        floats += elements * entries * (softmax_blocks(problem)["V_BLOCK"] < outputs)
    fitting = max(SCRATCH_FLOATS // floats, 1)
    all_planes, pixels = problem.batch * problem.heads, problem.pixels
    planes = cdiv(all_planes, cdiv(all_planes, max(fitting // pixels, 1)))
    count = cdiv(pixels, cdiv(pixels, fitting))
    for first in range(0, all_planes, planes):
        for start in range(0, pixels, count):
            yield Chunk(
                problem, first, min(planes, all_planes - first), start, min(count, pixels - start)
            )


def window_dot(
    chunk: Chunk, centres: Tensor, windows: Tensor, scale: float, outside: float
) -> Tensor:
    problem, rows = chunk.problem, centres.shape[3]
    weights = chunk.empty(rows, problem.taps * problem.elements)
    row_block, key_block = _block(rows), _block(problem.elements)
    pixels = WARP * STENCIL_WARPS
    blocks = cdiv(rows, row_block) * cdiv(problem.elements, key_block)
    gpu_stencils.window_dot[chunk.planes * cdiv(chunk.count, pixels), problem.window, blocks](
        weights,
        centres,
        windows,
        centres.stride(0),
        windows.stride(0),
        scale,
        outside,
        **_stencil_sizes(chunk, rows),
        ROW_BLOCK=row_block,
        KEY_BLOCK=key_block,
        PIXELS=pixels,
        num_warps=STENCIL_WARPS,
        **FUSE,
    )
    return weights


def window_sum(
    chunk: Chunk,
    targets: Tensor,
    weights: Tensor,
    sources: Tensor,
    scale: float,
    transposed: bool = False,
) -> None:
    """Transposed, a chunk that is part of a map reaches past itself, and adds to `targets`."""
    problem = chunk.problem
    reach = problem.halo if transposed else 0
    start, stop = (
        max(chunk.start - reach, 0),
        min(chunk.start + chunk.count + reach, problem.pixels),
    )
    # Each channel costs a pointer as well as its sums. Larger blocks than these spill.
    channel_block = next_power_of_2(problem.channels) if problem.channels <= 12 else 8
    row_block = min(next_power_of_2(targets.shape[3]), 4 if channel_block <= 8 else 2)
    pixels = WARP * STENCIL_WARPS
    grid = (
        chunk.planes * cdiv(stop - start, pixels),
        cdiv(targets.shape[3], row_block),
        cdiv(problem.channels, channel_block),
    )
    gpu_stencils.window_sum[grid](
        targets,
        weights,
        sources,
        targets.stride(0),
        sources.stride(0),
        scale,
        start,
        stop - start,
        **_stencil_sizes(chunk, weights.shape[1]),
        TRANSPOSED=transposed,
        ADD=transposed and not chunk.is_whole_maps,
        ROW_BLOCK=row_block,
        CHANNEL_BLOCK=channel_block,
        PIXELS=pixels,
        num_warps=STENCIL_WARPS,
        **FUSE,
    )


def softmax_forward(chunk: Chunk, scores: Tensor, logits: Tensor) -> Tensor:
    problem = chunk.problem
    weights = chunk.empty(problem.outputs, scores.shape[2])
    blocks = softmax_blocks(problem)
    grid = (
        chunk.planes * cdiv(chunk.count, blocks["PIXELS"]),
        cdiv(problem.outputs, blocks["V_BLOCK"]),
    )
    gpu_softmax.softmax_forward[grid](weights, scores, logits, *_softmax_arguments(chunk), **blocks)
    return weights


def softmax_backward(
    chunk: Chunk, scores: Tensor, logits: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the scores and the position terms. `weights` changes from their
    gradient to the weights themselves, and `scores` may be overwritten."""
    problem = chunk.problem
    blocks = softmax_blocks(problem)
    grad_scores = (
        scores if blocks["V_BLOCK"] >= problem.outputs else chunk.empty(*scores.shape[1:3])
    )
    grad_position = chunk.empty(
        problem.elements, problem.outputs * (problem.taps + problem.elements)
    )
    gpu_softmax.softmax_backward[(chunk.planes * cdiv(chunk.count, blocks["PIXELS"]),)](
        weights,
        grad_scores,
        grad_position,
        scores,
        logits,
        *_softmax_arguments(chunk),
        **blocks,
        maxnreg=255,  # left to itself, ptxas spills a little to get down to 128
    )
    return grad_scores, grad_position


def softmax_blocks(problem: Problem) -> dict[str, int]:
    """16 scores a thread: twice as many spill in backward. A block of v reads the scores once for
    all its members, and eight pixels fill a memory sector."""
    g_block = next_power_of_2(problem.elements)
    v_block = min(next_power_of_2(problem.outputs), 4, max(512 // g_block**2, 1))
    per_pixel, per_warp = g_block**2 * v_block, 16 * WARP
    warps = min(max(8 * per_pixel // per_warp, 1), 8)
    pixels = min(max(warps * per_warp // per_pixel, 1), WARP)
    return {"G_BLOCK": g_block, "V_BLOCK": v_block, "PIXELS": pixels, "num_warps": warps, **FUSE}


def _block(elements: int) -> int:
    return 8 if elements % 8 == 0 else min(next_power_of_2(elements), 4)


def _stencil_sizes(chunk: Chunk, rows: int) -> dict[str, int]:
    problem = chunk.problem
    return {
        "heads": problem.heads,
        "height": problem.height,
        "width": problem.width,
        "first_plane": chunk.first_plane,
        "start": chunk.start,
        "count": chunk.count,
        "ROWS": rows,
        "G": problem.elements,
        "D": problem.channels,
        "K": problem.window,
    }


def _softmax_arguments(chunk: Chunk) -> tuple[Tensor | int | None, ...]:
    problem = chunk.problem
    tables = (
        problem.window_slots,
        problem.group_slots,
        problem.keys,
        problem.threshold,
        problem.slots,
    )
    return (
        *tables,
        chunk.first_plane,
        chunk.start,
        chunk.count,
        problem.outputs,
        problem.elements,
        problem.taps,
    )
