"""Large products on a CPU: BLAS, writing to huge pages. Maps are [B, C, positions]."""

import torch
from torch import Tensor

from gevit_kernels.pages import empty_floats


def product(weight: Tensor, maps: Tensor, bias: Tensor | None, _: torch.dtype) -> Tensor:
    out = empty_floats([len(maps), len(weight), maps.shape[2]])
    torch.bmm(weight.expand(len(maps), -1, -1), maps, out=out)
    return out if bias is None else out.add_(bias[:, None])


def gradients(grad: Tensor, maps: Tensor, has_bias: bool) -> tuple[Tensor, Tensor | None]:
    # BLAS is a third faster with the narrower operand on the left.
    narrows = grad.shape[1] < maps.shape[1]
    grad_weight = grad.bmm(maps.mT).sum(0) if narrows else maps.bmm(grad.mT).sum(0).T
    return grad_weight, grad.sum((0, 2)) if has_bias else None
