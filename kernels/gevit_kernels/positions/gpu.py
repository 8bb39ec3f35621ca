"""The position table in Triton: one program for each of its three blocks.

`tensors` are the rows' and the columns' coordinates, six parameters for each, and the elements'
table. Tiles are 16 by 16.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gevit_kernels.gpu import Pointer, Scalar, Tile, add_product, launch
from gevit_kernels.positions import op

SIDE = tl.constexpr(op.HIDDEN)


def forward(heads: int, eps: float, tensors: tuple[Tensor, ...]) -> Tensor:
    inputs, (rows, columns, elements, *widths) = _arguments(tensors)
    table = tensors[-1].new_empty(heads, rows + columns + elements, sum(widths))
    sizes = rows, columns, elements, *widths
    launch(fill_table, (3, heads), table, *inputs, eps, *sizes, num_warps=1)
    return table


def backward(grad: Tensor, eps: float, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    inputs, sizes = _arguments(tensors)
    gradients = tuple(map(torch.empty_like, (*inputs[0][1:], *inputs[1][1:], inputs[2])))
    outputs = gradients[:6], gradients[6:12], gradients[12]
    launch(table_gradient, (3,), grad, *inputs, *outputs, eps, len(grad), *sizes, num_warps=1)
    return gradients


def _arguments(tensors: tuple[Tensor, ...]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Each network after its coordinates; and the blocks' heights, then their widths."""
    rows, columns, *parameters, elements = (tensor.contiguous() for tensor in tensors)
    inputs = (rows, *parameters[:6]), (columns, *parameters[6:]), elements
    heights = rows.shape[0], columns.shape[0], elements.shape[0]
    return inputs, (*heights, parameters[5].shape[0], parameters[11].shape[0], elements.shape[1])


@triton.jit
def load_matrix(
    matrix: Pointer, i: Tile, j: Tile, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> Tile:
    """0 outside it."""
    inside = (i >= 0) & (i < HEIGHT) & (j >= 0) & (j < WIDTH)
    return tl.load(matrix + i * WIDTH + j, inside, other=0.0).to(tl.float32)


@triton.jit
def hidden_layer(network: tl.tuple, n: Tile, eps: Scalar, COUNT: tl.constexpr) -> tuple[Tile, ...]:
    """For coordinates n [16, 1]: those, their standardised hidden values, the inverse deviation,
    and the input of Swish."""
    h = tl.arange(0, SIDE)[None, :]
    coordinate = load_matrix(network[0], n, 0, COUNT, 1)
    hidden = coordinate * load_matrix(network[1], h, 0, SIDE, 1)
    hidden += load_matrix(network[2], h, 0, SIDE, 1)
    hidden -= tl.sum(hidden, 1, keep_dims=True) / SIDE
    inverse = tl.rsqrt(tl.sum(hidden * hidden, 1, keep_dims=True) / SIDE + eps)
    hidden *= inverse
    shifted = hidden * load_matrix(network[3], h, 0, SIDE, 1)
    return coordinate, hidden, inverse, shifted + load_matrix(network[4], h, 0, SIDE, 1)


@triton.jit
def fill_block(
    table: Pointer,
    source: tl.tuple,
    eps: Scalar,
    COUNT: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Whole rows of the table, from a network or from a tuple of one matrix."""
    side = tl.arange(0, SIDE)
    for first_row in range(0, COUNT, SIDE):
        for first_channel in range(0, D, SIDE):
            n, d = first_row + side[:, None], first_channel + side[None, :]
            if len(source) == 1:
                block = load_matrix(source[0], n, d - OFFSET, COUNT, WIDTH)
            else:
                _, _, _, shifted = hidden_layer(source, n, eps, COUNT)
                weight = load_matrix(source[5], d - OFFSET, side[:, None], WIDTH, SIDE)
                bias = load_matrix(source[6], d - OFFSET, 0, WIDTH, 1)
                block = add_product(bias, shifted * tl.sigmoid(shifted), weight)
            tl.store(table + n * D + d, block, (n < COUNT) & (d < D))


@triton.jit
def fill_table(
    table: Pointer,
    rows: tl.tuple,
    columns: tl.tuple,
    elements: Pointer,
    eps: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    COLUMN_WIDTH: tl.constexpr,
    ELEMENT_WIDTH: tl.constexpr,
) -> None:
    D: tl.constexpr = ROW_WIDTH + COLUMN_WIDTH + ELEMENT_WIDTH
    table += tl.program_id(1) * ((ROWS + COLUMNS + ELEMENTS) * D)
    if tl.program_id(0) == 0:
        fill_block(table, rows, eps, ROWS, 0, ROW_WIDTH, D)
    elif tl.program_id(0) == 1:
        fill_block(table + ROWS * D, columns, eps, COLUMNS, ROW_WIDTH, COLUMN_WIDTH, D)
    else:
        last = table + (ROWS + COLUMNS) * D
        fill_block(last, (elements,), eps, ELEMENTS, D - ELEMENT_WIDTH, ELEMENT_WIDTH, D)


@triton.jit
def block_gradient(
    grad: Pointer, n: Tile, p: Tile, COUNT: tl.constexpr, WIDTH: tl.constexpr, SHAPE: tl.constexpr
) -> Tile:
    """Summed over the heads. `grad` is at the block's corner, in a table of SHAPE."""
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for head in tl.range(SHAPE[0], loop_unroll_factor=4):
        entries = grad + (head * SHAPE[1] + n) * SHAPE[2] + p
        total += tl.load(entries, (n < COUNT) & (p < WIDTH), other=0.0).to(tl.float32)
    return total


@triton.jit
def network_gradient(
    grad: Pointer,
    network: tl.tuple,
    gradients: tl.tuple,
    eps: Scalar,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    side, zeros = tl.arange(0, SIDE), tl.zeros((SIDE, SIDE), tl.float32)
    h = side[None, :]
    first_weight, first_bias, norm_weight, norm_bias = zeros, zeros, zeros, zeros
    for first_channel in range(0, WIDTH, SIDE):
        p = first_channel + side
        weight = load_matrix(network[5], p[:, None], h, WIDTH, SIDE)
        last_weight, last_bias = zeros, zeros
        for first_row in range(0, COUNT, SIDE):
            n = first_row + side[:, None]
            coordinate, hidden, inverse, shifted = hidden_layer(network, n, eps, COUNT)
            gate, grad_out = (
                tl.sigmoid(shifted),
                block_gradient(grad, n, p[None, :], COUNT, WIDTH, SHAPE),
            )
            last_weight = add_product(last_weight, grad_out.T, shifted * gate)
            last_bias += grad_out
            pull = add_product(zeros, grad_out, weight) * gate * (1 + shifted * (1 - gate))
            norm_weight += pull * hidden
            norm_bias += pull
            pull *= load_matrix(network[3], h, 0, SIDE, 1)
            slope = tl.sum(pull * hidden, 1, keep_dims=True)
            pull = (pull - (tl.sum(pull, 1, keep_dims=True) + hidden * slope) / SIDE) * inverse
            first_weight += pull * coordinate
            first_bias += pull
        tl.store(gradients[4] + p[:, None] * SIDE + h, last_weight, p[:, None] < WIDTH)
        tl.store(gradients[5] + p, tl.sum(last_bias, 0), p < WIDTH)
    totals = first_weight, first_bias, norm_weight, norm_bias
    for index in tl.static_range(4):
        tl.store(gradients[index] + side, tl.sum(totals[index], 0))


@triton.jit
def table_gradient(
    grad: Pointer,
    rows: tl.tuple,
    columns: tl.tuple,
    _elements: Pointer,
    grad_rows: tl.tuple,
    grad_columns: tl.tuple,
    grad_elements: Pointer,
    eps: Scalar,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    COLUMN_WIDTH: tl.constexpr,
    ELEMENT_WIDTH: tl.constexpr,
) -> None:
    D: tl.constexpr = ROW_WIDTH + COLUMN_WIDTH + ELEMENT_WIDTH
    SHAPE: tl.constexpr = HEADS, ROWS + COLUMNS + ELEMENTS, D
    if tl.program_id(0) == 0:
        network_gradient(grad, rows, grad_rows, eps, ROWS, ROW_WIDTH, SHAPE)
    elif tl.program_id(0) == 1:
        corner = grad + ROWS * D + ROW_WIDTH
        network_gradient(corner, columns, grad_columns, eps, COLUMNS, COLUMN_WIDTH, SHAPE)
    else:
        corner = grad + (ROWS + COLUMNS) * D + (D - ELEMENT_WIDTH)
        for first_row in range(0, ELEMENTS, SIDE):
            for first_channel in range(0, ELEMENT_WIDTH, SIDE):
                n = first_row + tl.arange(0, SIDE)[:, None]
                p = first_channel + tl.arange(0, SIDE)[None, :]
                total = block_gradient(corner, n, p, ELEMENTS, ELEMENT_WIDTH, SHAPE)
                inside = (n < ELEMENTS) & (p < ELEMENT_WIDTH)
                tl.store(grad_elements + n * ELEMENT_WIDTH + p, total, inside)
