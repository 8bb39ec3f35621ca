"""Narrow products in Triton.

A weight's gradient is a small matrix summed over very many positions. cuBLAS gives that sum to a
few multiprocessors; here every run of positions has a program of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gevit_kernels.gpu import Pointer, Scalar, add_product, launch
from gevit_kernels.sizes import ceil_div, padded

POSITIONS = tl.constexpr(128)  # in a tile
RUN = tl.constexpr(256)  # positions in a share of the weight's gradient
STEP = tl.constexpr(32)


def product(weight: Tensor, maps: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    outputs, inputs = weight.shape
    out = maps.new_empty(len(maps), outputs, *maps.shape[2:], dtype=dtype)
    positions, rows = maps.shape[2:].numel(), _side(outputs)
    grid = len(maps) * ceil_div(positions, POSITIONS.value), ceil_div(outputs, rows)
    tensors = out, weight, maps.contiguous(), None if bias is None else bias.contiguous()
    launch(mix, grid, *tensors, positions, outputs, inputs, *weight.stride(), rows, _side(inputs))
    return out


def gradients(grad: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    outputs, inputs, positions = grad.shape[1], maps.shape[1], maps.shape[2:].numel()
    rows, columns = _side(outputs), _side(inputs + 1)
    runs = len(maps) * ceil_div(positions, RUN.value)
    shares = grad.new_empty(runs, outputs * (inputs + 1), dtype=torch.float32)
    grid = runs, ceil_div(outputs, rows), ceil_div(inputs + 1, columns)
    sizes = positions, outputs, inputs, rows, columns
    launch(mix_gradient, grid, shares, grad, maps.contiguous(), *sizes, num_warps=2, maxnreg=255)
    grad_weight, grad_bias = shares.sum(0).split_with_sizes([outputs * inputs, outputs])
    return grad_weight, grad_bias


def _side(channels: int) -> int:
    return min(max(padded(channels), 16), 32)


@triton.jit
def mix(
    out: Pointer,
    weight: Pointer,
    maps: Pointer,
    bias: Pointer,
    positions: Scalar,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tiles = tl.cdiv(positions, POSITIONS)
    image = (tl.program_id(0) // tiles).to(tl.int64)
    n = (tl.program_id(0) % tiles).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)[None, :]
    o = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, POSITIONS), tl.float32)
    for first in tl.range(0, INPUTS, DEPTH, num_stages=2):
        i = first + tl.arange(0, DEPTH)
        weights = weight + o * OUTPUT_STRIDE + i[None, :] * INPUT_STRIDE
        left = tl.load(weights, (o < OUTPUTS) & (i[None, :] < INPUTS), other=0.0)
        values = maps + (image * INPUTS + i[:, None]) * positions + n
        right = tl.load(values, (i[:, None] < INPUTS) & (n < positions), other=0.0)
        total = add_product(total, left, right)
    if bias is not None:
        total += tl.load(bias + o, o < OUTPUTS, other=0.0).to(tl.float32)
    tl.store(out + (image * OUTPUTS + o) * positions + n, total, (o < OUTPUTS) & (n < positions))


@triton.jit
def mix_gradient(
    shares: Pointer,
    grad: Pointer,
    maps: Pointer,
    positions: Scalar,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A share is the weight's gradient and then the bias's, which is that of a channel of ones."""
    runs = tl.cdiv(positions, RUN)
    image = (tl.program_id(0) // runs).to(tl.int64)
    start = (tl.program_id(0) % runs).to(tl.int64) * RUN
    o = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    i = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    grad += (image * OUTPUTS + o) * positions
    maps += (image * INPUTS + i) * positions
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in tl.range(0, RUN, STEP, num_stages=2):
        n = start + step + tl.arange(0, STEP)
        left = tl.load(grad + n[None, :], (o < OUTPUTS) & (n[None, :] < positions), other=0.0)
        right = tl.load(maps + n[:, None], (i < INPUTS) & (n[:, None] < positions), other=0.0)
        total = add_product(total, left, tl.where(i == INPUTS, 1.0, right.to(tl.float32)))
    shares += tl.program_id(0).to(tl.int64) * (OUTPUTS * (INPUTS + 1))
    entry = tl.where(i < INPUTS, o * INPUTS + i, OUTPUTS * INPUTS + o)
    tl.store(shares + entry, total, (o < OUTPUTS) & (i <= INPUTS))
