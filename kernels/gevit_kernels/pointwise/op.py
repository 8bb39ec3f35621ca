"""The pointwise operator: dispatch and autograd."""

from typing import Any

import torch
from torch import Tensor

from gevit_kernels.backends import autocast_device, helper_backend, load_backend

NARROW = 64  # with more channels than this on both sides, cuBLAS is the faster
LARGE = 750_000  # floats; below this, a CPU kernel does not repay its launch


def mix_channels(
    weight: Tensor, maps: Tensor, bias: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Apply `weight` [C', C] and `bias` [C'] along the channels of `maps` [B, C, ...].

    `weight` may go on with axes of size 1, as a convolution's does.
    """
    outputs, inputs = weight.shape[:2]
    if maps.dim() < 3 or maps.shape[1] != inputs:
        raise ValueError(f"maps must have the shape [batch, {inputs}, ...], got {list(maps.shape)}")
    parameters = (weight,) if bias is None else (weight, bias)
    backend = helper_backend(backend, maps, *parameters)
    device, dtype = autocast_device(maps), maps.dtype
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    if backend == "numba":
        is_large = maps.numel() // inputs * max(outputs, inputs) >= LARGE
        has_kernel = is_large and {dtype, maps.dtype, *(p.dtype for p in parameters)} == {
            torch.float32
        }
    else:
        has_kernel = backend == "triton" and min(outputs, inputs) <= NARROW
    if has_kernel:
        return _Product.apply(weight, maps, bias, dtype, backend)

    weight, flat = weight.flatten(1), maps.flatten(2)
    if bias is not None and outputs > 2 * inputs:
        # A channel of ones carries the bias, which saves two passes over the larger tensor.
        flat = torch.cat([flat, flat.new_ones(()).expand_as(flat[:, :1])], dim=1)
        weight, bias = torch.cat([weight, bias[:, None]], dim=1), None
    weights = weight.expand(flat.shape[0], -1, -1)
    mixed = weights.bmm(flat) if bias is None else bias[:, None].baddbmm(weights, flat)
    return mixed.unflatten(2, maps.shape[2:])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        maps: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        backend: str,
    ) -> Tensor:
        ctx.save_for_backward(weight, maps)
        ctx.kernels = load_backend("pointwise", backend)
        return ctx.kernels.product(weight.flatten(1), maps, bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, maps = ctx.saved_tensors
        needs_weight, needs_maps, needs_bias = ctx.needs_input_grad[:3]
        grad_weight = grad_maps = grad_bias = None
        if torch.is_grad_enabled():  # a backward pass that is itself being differentiated
            grad = grad.to(weight.dtype)
            grad_weight = torch.einsum("bon,bin->oi", grad.flatten(2), maps.flatten(2).to(grad))
            grad_maps = mix_channels(weight.flatten(1).T, grad, backend="reference")
            grad_bias = grad.flatten(2).sum((0, 2))
        else:
            grad = grad.contiguous()
            if needs_weight or needs_bias:
                grad_weight, grad_bias = ctx.kernels.gradients(grad, maps)
            if needs_maps:
                grad_maps = ctx.kernels.product(weight.flatten(1).T, grad, None, maps.dtype)
        if grad_weight is not None:
            grad_weight = grad_weight.reshape(weight.shape)
        return grad_weight, grad_maps, grad_bias if needs_bias else None, None, None
