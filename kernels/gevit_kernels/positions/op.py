"""The position operator: its definition, dispatch and autograd.

The work is tiny. But in PyTorch it is some sixty operations, which cost more than a small layer's
attention does.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from gevit_kernels.backends import helper_backend, load_backend

HIDDEN = 16


class Network(NamedTuple):
    """Linear, LayerNorm, Swish, Linear. The weights may go on with axes of size 1."""

    first_weight: Tensor  # [HIDDEN]
    first_bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    last_weight: Tensor  # [width, HIDDEN]
    last_bias: Tensor


def embed_coordinates(coordinates: Tensor, network: Network, eps: float) -> Tensor:
    """[N] -> [N, width]"""
    hidden = torch.addcmul(network.first_bias, coordinates[:, None], network.first_weight.flatten())
    hidden = F.layer_norm(hidden, (HIDDEN,), network.norm_weight, network.norm_bias, eps)
    return F.linear(F.silu(hidden), network.last_weight.flatten(1), network.last_bias)


def position_table(
    rows: Tensor,
    row_network: Network,
    columns: Tensor,
    column_network: Network,
    elements: Tensor,
    heads: int,
    eps: float,
    backend: str = "auto",
) -> Tensor:
    """[heads, slots, D]: the embeddings of the coordinates `rows` and `columns` [N], and the table
    `elements`, as the blocks of a diagonal. So each meets its own share of the query's channels."""
    parameters = *row_network, *column_network, elements
    if helper_backend(backend, *parameters) == "triton":
        return _Table.apply(heads, eps, rows, columns, *parameters)
    blocks = (
        embed_coordinates(rows, row_network, eps),
        embed_coordinates(columns, column_network, eps),
    )
    return torch.block_diag(*blocks, elements).expand(heads, -1, -1)


class _Table(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: int, eps: float, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.eps = eps
        return load_backend("positions", "triton").forward(heads, eps, tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels = load_backend("positions", "triton")
        return *[None] * 4, *kernels.backward(grad.contiguous(), ctx.eps, ctx.saved_tensors)
