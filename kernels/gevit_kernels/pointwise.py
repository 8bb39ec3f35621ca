"""A matrix applied at every position of a batch of maps."""

from typing import Any

import torch
from torch import Tensor

from gevit_kernels.backends import has_tangent
from gevit_kernels.pages import LARGE_BYTES, empty_floats


def mix_channels(weight: Tensor, maps: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply `weight` [C', C] and `bias` [C'] along the channels of `maps` [B, C, ...]."""
    flat = maps.flatten(2)
    if _gains_from_huge_pages(weight, flat):
        mixed = _LargeProduct.apply(weight, flat)
        mixed = mixed if bias is None else mixed.add_(bias[:, None])
    else:
        weights = weight.expand(flat.shape[0], -1, -1)
        mixed = weights.bmm(flat) if bias is None else bias[:, None].baddbmm(weights, flat)
    return mixed.unflatten(2, maps.shape[2:])


def _gains_from_huge_pages(weight: Tensor, flat: Tensor) -> bool:
    return (
        not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
        and not (torch._C._are_functorch_transforms_active() or has_tangent(weight, flat))
        and type(flat) is Tensor
        and flat.is_cpu
        and flat.dtype == torch.float32
        and flat.shape[0] * max(weight.shape) * flat.shape[2] * 4 >= LARGE_BYTES
    )


def _product(weight: Tensor, flat: Tensor) -> Tensor:
    weights = weight.expand(len(flat), -1, -1)
    if torch.is_grad_enabled():  # a backward pass that is itself being differentiated
        return weights.bmm(flat)
    return torch.bmm(weights, flat, out=empty_floats([len(flat), len(weight), flat.shape[2]]))


class _LargeProduct(torch.autograd.Function):
    @staticmethod
    def forward(weight: Tensor, flat: Tensor) -> Tensor:
        return _product(weight, flat)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        weight, flat = ctx.saved_tensors
        grad_weight = grad_flat = None
        if ctx.needs_input_grad[0]:
            # BLAS is a third faster with the narrower operand on the left.
            narrows = len(weight) < weight.shape[1]
            grad_weight = grad.bmm(flat.mT).sum(0) if narrows else flat.bmm(grad.mT).sum(0).T
        if ctx.needs_input_grad[1]:
            grad_flat = _product(weight.T, grad)
        return grad_weight, grad_flat
