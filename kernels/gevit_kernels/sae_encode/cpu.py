"""Launches the Numba kernels of a sparse autoencoder. `reference` defines each function."""

from typing import Any

import torch
from torch import Tensor

from gevit_kernels.cpu.launch import launch
from gevit_kernels.cpu.panels import TILE_ROWS, coarse_depth, coarse_error, plan_panels
from gevit_kernels.cpu.vectors import LANES
from gevit_kernels.pages import empty_floats
from gevit_kernels.sae_encode import cpu_products as kernels
from gevit_kernels.sae_encode import cpu_select
from gevit_kernels.sizes import ceil_div
from gevit_kernels.sparse import TINY_NORM, SparseRows, column_dtype, offsets_of

COARSE_SHARE = 1 / 16  # of the latents; a longer shortlist costs more than it saves


def select(inputs: Tensor, weight: Tensor, bias: Tensor, floors: Tensor, k: int) -> SparseRows:
    (count, width), latents = inputs.shape, len(weight)
    is_coarse = k <= COARSE_SHARE * latents
    depth, bounds = coarse_depth(width) if is_coarse else width, (bias, bias, bias)  # not read
    if is_coarse and count > cpu_select.FEW_ROWS:
        ours, theirs = (matrix.norm(dim=1).clamp(min=TINY_NORM) for matrix in (inputs, weight))
        margins = coarse_error(width) * theirs.max() * ours + 2**-21 * bias.abs().max()
        bounds = 1 / ours, 1 / theirs, margins
    vectors, group = plan_panels(count, max(depth, latents // 8))
    columns = inputs.new_empty(count, k, dtype=column_dtype(latents))
    values = inputs.new_empty(count, k)
    lengths = inputs.new_zeros(count, dtype=torch.int64)
    launch(
        cpu_select.select,
        cpu_select.Plan(count, width, depth, latents, k, group, vectors, int(is_coarse)),
        cpu_select.Tensors(columns, values, lengths, inputs, weight, bias, floors, *bounds),
        ceil_div(count, group),
        (group + 2 * LANES) * (depth + latents + TILE_ROWS + 2),
    )
    offsets = offsets_of(lengths)
    if (entries := int(offsets[-1])) < count * k:
        padded = columns, values
        columns, values = columns.new_empty(entries), empty_floats([entries])
        tensors = kernels.GapTensors(offsets, columns, values, *padded)
        launch(
            kernels.close_gaps,
            kernels.ProductPlan(count, k),
            tensors,
            ceil_div(count, kernels.ROWS),
            0,
        )
    return SparseRows(offsets, columns.flatten(), values.flatten(), latents)


def combine(codes: SparseRows, vectors: Tensor) -> Tensor:
    out = empty_floats([len(codes), vectors.shape[1]])
    _run(kernels.combine, codes, vectors, out)
    return out


def sample(codes: SparseRows, left: Tensor, vectors: Tensor) -> Tensor:
    out = left.new_empty(codes.values.shape)
    _run(kernels.sample, codes.with_values(out), vectors, left)
    return out


def _run(program: Any, codes: SparseRows, vectors: Tensor, dense: Tensor) -> None:
    parts = (part.contiguous() for part in (codes.offsets, codes.columns, codes.values))
    tensors = kernels.ProductTensors(*parts, vectors, dense)  # type: ignore[call-arg]
    launch(
        program, kernels.ProductPlan(*dense.shape), tensors, ceil_div(len(dense), kernels.ROWS), 0
    )
