"""The Numba back end. With a layer's few channels, BLAS reaches under half of its rate."""

import torch
from torch import Tensor

from gevit_kernels.cpu.launch import launch
from gevit_kernels.pages import empty_floats
from gevit_kernels.pointwise.cpu_kernels import PANEL, SLAB, Plan, Tensors, correlate, mix
from gevit_kernels.sizes import ceil_div

LONGEST_RUN = 4096  # shorter rows stream more slowly, and longer ones leave the cache


def product(weight: Tensor, maps: Tensor, bias: Tensor | None, _: torch.dtype) -> Tensor:
    plan = _plan(len(weight), maps)
    last = weight.new_zeros(len(weight)) if bias is None else bias
    out = empty_floats([len(maps), len(weight), *maps.shape[2:]])
    tensors = Tensors(torch.cat([weight, last[:, None]], dim=1), maps.contiguous(), out)
    launch(mix, plan, tensors, len(maps) * plan.runs, SLAB * plan.run)
    return out


def gradients(grad: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    plan = _plan(grad.shape[1], maps)
    shares = empty_floats([len(maps) * plan.runs, plan.outputs, plan.inputs + 1])
    launch(correlate, plan, Tensors(shares, maps.contiguous(), grad), len(shares), plan.run)
    total = shares.sum(0)
    return total[:, :-1], total[:, -1]


def _plan(outputs: int, maps: Tensor) -> Plan:
    positions = maps.shape[2:].numel()
    runs = max(ceil_div(positions, LONGEST_RUN), ceil_div(torch.get_num_threads(), len(maps)))
    run = ceil_div(positions, runs * PANEL) * PANEL
    return Plan(outputs, maps.shape[1], positions, run, ceil_div(positions, run))
