"""The optimiser and its schedule."""

import math

import torch
from torch import nn

from gevit.layers.positions import PositionNetwork

WARM_UP = 0.2  # the share of the steps in which the learning rate rises
MUON_RATE = 3.0  # as a multiple of AdamW's


class MuonAndAdamW:
    """Muon for the matrices that mix channels and AdamW for the rest, under a linear warm-up and
    a cosine decay.

    Attention averages its inputs, which leaves the channels strongly correlated. Muon's orthogonal
    updates are not slowed by that, and AdamW's are.
    """

    def __init__(self, model: nn.Module, rate: float, weight_decay: float, steps: int) -> None:
        positions = {
            parameter
            for module in model.modules()
            if isinstance(module, PositionNetwork)
            for parameter in module.parameters()
        }
        kernels = [p for p in model.parameters() if p.dim() > 2 and p not in positions]
        hidden = [kernel for kernel in kernels[:-1] if kernel.shape[1] > 1]  # the last is the head
        # Muon takes matrices only, so it gets views of the 1x1 kernels.
        self.matrices = {kernel: kernel.detach().view(len(kernel), -1) for kernel in hidden}
        rest = [parameter for parameter in model.parameters() if parameter not in self.matrices]
        self.optimizers = [
            torch.optim.Muon(
                list(self.matrices.values()), MUON_RATE * rate, weight_decay, momentum=0.9
            ),
            torch.optim.AdamW(rest, rate, weight_decay=weight_decay, fused=True),
        ]
        self.schedules = [
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate_factor(step, steps))
            for optimizer in self.optimizers
        ]

    def step(self) -> None:
        for kernel, matrix in self.matrices.items():
            matrix.grad = None if kernel.grad is None else kernel.grad.flatten(1)
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            optimizer.step()
            schedule.step()


def _rate_factor(step: int, steps: int) -> float:
    rising = math.ceil(WARM_UP * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / max(steps - rising, 1))) / 2
