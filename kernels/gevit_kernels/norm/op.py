"""The norm operator: its definition, dispatch and autograd."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from gevit_kernels.backends import helper_backend, load_backend


def image_norm(
    maps: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    swish: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Standardise each image of `maps` [B, C, ...] over all its other axes, scale and shift each
    channel by `weight` and `bias` [C], and then apply Swish if asked.

    On a CPU, torch's own kernels serve.
    """
    if not maps.shape[1:2] == weight.shape == bias.shape:
        raise ValueError(
            f"maps must have the shape [batch, {len(weight)}, ...], got {list(maps.shape)}"
        )
    if helper_backend(backend, maps, weight, bias) == "triton":
        return _Norm.apply(maps.contiguous(), weight.contiguous(), bias.contiguous(), eps, swish)
    normalised = F.group_norm(maps, 1, weight, bias, eps)
    return F.silu(normalised) if swish else normalised


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, eps: float, swish: bool
    ) -> Tensor:
        out, moments = load_backend("norm", "triton").forward(maps, weight, bias, eps, swish)
        ctx.save_for_backward(maps, weight, bias, moments)
        ctx.swish = swish
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels = load_backend("norm", "triton")
        return *kernels.backward(grad.contiguous(), *ctx.saved_tensors, ctx.swish), None, None
