"""The Triton back end: allocates for the kernels, and launches them on one chunk at a time.

Between kernels a chunk holds G²K² numbers for each pixel, never G³K².
"""

from typing import Any

import torch
from torch import Tensor

from gevit_kernels.attention.gpu_gather import SIDE, STEP, gather_embeddings, gather_keys_and_values
from gevit_kernels.attention.gpu_kernels import differentiate, normalise, weigh
from gevit_kernels.attention.gpu_plan import WARP, Chunk, chunks, make_plans, register_limit
from gevit_kernels.attention.problem import Problem
from gevit_kernels.gpu import launch
from gevit_kernels.sizes import ceil_div

EMBEDDING_STEPS = 8
SMALL_QUERIES = 50_000


def forward(problem: Problem) -> Tensor:
    out = problem.qkv.new_empty(problem.out_shape)
    run = _Pass(problem, backward=False)
    for chunk in run.chunks:
        run.weigh(chunk, out)
    return out


def backward(problem: Problem, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    run = _Pass(problem, backward=True)
    if run.chunks[0].splits_images:  # neighbouring chunks then add to the same keys and values
        grad_qkv = torch.zeros_like(problem.qkv, dtype=torch.float32)
    else:
        grad_qkv = torch.empty_like(problem.qkv)
    grad_embeddings = None
    for chunk in run.chunks:
        run.weigh(chunk, grad_out)
        run.differentiate(chunk, grad_qkv)
        run.gather_keys_and_values(chunk, grad_out, grad_qkv)
        share = run.gather_embeddings(chunk)
        grad_embeddings = share if grad_embeddings is None else grad_embeddings.add_(share)
    assert grad_embeddings is not None
    return grad_qkv.to(problem.qkv.dtype), grad_embeddings


class _Pass:
    """The launches of a forward or a backward pass, and the scratch that they share."""

    def __init__(self, problem: Problem, backward: bool) -> None:
        self.problem, self.backward = problem, backward
        self.plan, self.fixed_plan = make_plans(problem)
        self.block_floats = self.plan.end if backward else self.plan.deltas
        self.chunks = list(chunks(problem, self.plan, self.block_floats))
        self.scratch = problem.embeddings.new_empty(
            self.chunks[0].blocks * problem.heads * self.block_floats
        )

    def weigh(self, chunk: Chunk, out: Tensor) -> None:
        problem = self.problem
        tables = problem.window_slots, problem.group_slots
        queries, outputs = (self._grid(chunk.blocks, n) for n in (self.plan.G, self.plan.V))
        self._launch(normalise, queries, chunk, *tables, problem.embeddings, problem.log2_scale)
        dropout = problem.keys, problem.threshold, problem.kept_scale
        self._launch(weigh, outputs, chunk, *tables, out, *dropout, BACKWARD=self.backward)

    def differentiate(self, chunk: Chunk, grad_qkv: Tensor) -> None:
        problem = self.problem
        self._launch(
            differentiate,
            self._grid(chunk.blocks, self.plan.G),
            chunk,
            problem.window_slots,
            problem.group_slots,
            problem.embeddings,
            grad_qkv,
            problem.keys,
            problem.threshold,
            problem.scale,
        )

    def gather_keys_and_values(self, chunk: Chunk, grad_out: Tensor, grad_qkv: Tensor) -> None:
        problem = self.problem
        reach = problem.halo if chunk.splits_images else 0
        first = max(chunk.start - reach, 0)
        last = min(chunk.stop + reach, problem.batch * problem.pixels) - 1
        blocks = ceil_div(last + 1 - first, self.plan.PIXELS)
        self._launch(
            gather_keys_and_values,
            (*self._grid(blocks, self.plan.KEY_BLOCKS), 2),
            chunk,
            grad_out,
            grad_qkv,
            first,
            last,
            problem.scale,
            problem.kept_scale,
            ADD=chunk.splits_images,
        )

    def gather_embeddings(self, chunk: Chunk) -> Tensor:
        problem, plan = self.problem, self.plan
        programs = ceil_div(chunk.blocks * plan.PIXELS * plan.G, STEP.value * EMBEDDING_STEPS)
        tiles = ceil_div(plan.SLOTS, SIDE.value) * ceil_div(plan.D, SIDE.value)
        shares = problem.embeddings.new_empty(programs, *problem.embeddings.shape)
        grid = programs, problem.heads, tiles
        self._launch(
            gather_embeddings, grid, chunk, shares, problem.scale, EMBEDDING_STEPS, num_warps=1
        )
        return shares.sum(0)

    def _grid(self, blocks: int, elements: int) -> tuple[int, int]:
        return ceil_div(blocks * self.plan.PIXELS * elements, self.plan.LANES), self.problem.heads

    def _launch(
        self, kernel: Any, grid: tuple[int, ...], chunk: Chunk, *arguments: Any, **options: Any
    ) -> None:
        problem = self.problem
        place = chunk.start, chunk.stop, problem.height, problem.width, self.block_floats
        # A small call waits for its launches, so it compiles fewer kernels for its own size.
        is_small = problem.qkv.numel() < SMALL_QUERIES * 3 * problem.channels
        is_light = is_small and problem.channels <= 16 and problem.elements <= 4
        may_share = is_light and kernel in (weigh, gather_keys_and_values)
        plan = self.plan if may_share or kernel is gather_embeddings else self.fixed_plan
        options.setdefault("num_warps", plan.LANES // WARP)
        options["maxnreg"] = register_limit(kernel.fn.__name__, plan)
        launch(kernel, grid, self.scratch, problem.qkv, *place, *arguments, PLAN=plan, **options)
