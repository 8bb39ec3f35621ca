"""The differentiable L1 distance between all pairs of rows."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gevit_kernels.backends import helper_backend, load_backend


def pairwise_l1(left: Tensor, right: Tensor, backend: str = "auto") -> Tensor:
    """[N, D] and [M, D] -> [N, M], as `torch.cdist(left, right, p=1)`, in float32 at least."""
    if left.dim() != 2 or right.dim() != 2 or left.shape[1] != right.shape[1]:
        raise ValueError(
            f"both must be matrices of one width, got {list(left.shape)} and {list(right.shape)}"
        )
    dtype = torch.promote_types(torch.result_type(left, right), torch.float32)
    left, right = left.to_dense().to(dtype), right.to_dense().to(dtype)
    backend = helper_backend(backend, left, right)
    if backend == "reference" or not len(right):
        return torch.cdist(left, right, p=1)
    return _Distances.apply(left.contiguous(), right.contiguous(), backend)


class _Distances(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.kernels = load_backend("l1_search", backend)
        return ctx.kernels.all_distances(left, right)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), gradient = ctx.saved_tensors, ctx.kernels.distance_gradient
        return (
            gradient(left, right, grad.contiguous()) if ctx.needs_input_grad[0] else None,
            gradient(right, left, grad.T.contiguous()) if ctx.needs_input_grad[1] else None,
            None,
        )
