"""Launches the Numba kernels of a sparse autoencoder. `reference` defines each function."""

from typing import Any

import torch
from torch import Tensor

from gevit_kernels.cpu.launch import launch
from gevit_kernels.cpu.panels import TILE_ROWS, plan_panels
from gevit_kernels.pages import empty_floats
from gevit_kernels.sae_encode import cpu_kernels as kernels
from gevit_kernels.sizes import ceil_div
from gevit_kernels.sparse import SparseRows, column_dtype, offsets_of


def select(inputs: Tensor, weight: Tensor, bias: Tensor, floors: Tensor, k: int) -> SparseRows:
    (count, width), latents = inputs.shape, len(weight)
    vectors, group = plan_panels(count, max(width, latents // 8))
    columns, values = (
        inputs.new_empty(count, k, dtype=column_dtype(latents)),
        inputs.new_empty(count, k),
    )
    lengths = inputs.new_zeros(count, dtype=torch.int64)
    launch(
        kernels.select,
        kernels.SelectPlan(count, width, latents, k, group, vectors),
        kernels.SelectTensors(columns, values, lengths, inputs, weight, bias, floors),
        ceil_div(count, group),
        group * (width + latents + TILE_ROWS),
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
