"""Measures how equivariant any module is, layer by layer."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gevit.data.transforms import rotate
from gevit.groups import Group, GroupLike

OUTPUT = "(output)"


@dataclass(frozen=True)
class LayerError:
    """Relative L2 errors of one call of a module."""

    name: str
    kind: str
    grid: float  # the largest over the group's quarter turns and mirrors
    off_grid: float  # under a turn that resamples the image, inside the inscribed disc


@dataclass(frozen=True)
class EquivarianceReport:
    group: Group
    angle: float
    tolerance: float
    layers: list[LayerError]  # in the order in which they finish; the last is the whole model

    @property
    def first_broken(self) -> LayerError | None:
        return next((layer for layer in self.layers if not layer.grid <= self.tolerance), None)


@torch.no_grad()
def check_equivariance(
    model: nn.Module,
    images: Tensor,
    group: "GroupLike | None" = None,
    angle: float = 45.0,
    tolerance: float = 1e-4,
) -> EquivarianceReport:
    """Run `model` in eval mode on `images` [B, C, S, S] and on their transforms.

    Outputs of [B, C, H, W], [B, H, W, C] and [B, C, G, H, W] are to move with the image. The maps
    along G, and tokens [B, N, C] or [B, C, N], may change places.
    Anything else is to stay as it is.

    Args:
        group: by default that of the model's config, or else C4.
        angle: the off-grid turn, in degrees.
        tolerance: the largest grid error that counts as rounding.
    """
    if images.dim() != 4 or images.shape[2] != images.shape[3] or not images.is_floating_point():
        raise ValueError(
            f"images must be floats of the shape [batch, channels, side, side], "
            f"got {images.dtype} {list(images.shape)}"
        )
    group = Group(group or getattr(getattr(model, "config", None), "group", "C4"))
    if len(group.grid_elements()) == 1:
        raise ValueError(f"{group} has no quarter turn or mirror, so nothing is exact under it")
    upright = trace(model, images)

    def errors(move: Callable[[Tensor], Tensor], disc: bool = False) -> list[float]:
        outputs = trace(model, move(images))
        return [
            _error(outputs[key], output, move, disc) if key in outputs else math.inf
            for key, output in upright.items()
        ]

    on_grid = [errors(partial(group.transform, element=e)) for e in group.grid_elements()]
    off_grid = errors(partial(_turn, degrees=angle), disc=True)
    worst = torch.tensor(on_grid, dtype=torch.float64).amax(0).tolist()
    layers = [
        LayerError(name, kind, on, off)
        for (name, kind, _), on, off in zip(upright, worst, off_grid, strict=True)
    ]
    return EquivarianceReport(group, angle, tolerance, layers)


def trace(model: nn.Module, inputs: Tensor) -> dict[tuple[str, str, int], Tensor]:
    """Each module's first float output in eval mode, by its name, its class and its call."""
    outputs: dict[tuple[str, str, int], Tensor] = {}

    def keep(name: str, module: nn.Module, _: Any, output: Any) -> None:
        tensors = (
            t for t in tree_leaves(output) if isinstance(t, Tensor) and t.is_floating_point()
        )
        if (tensor := next(tensors, None)) is not None:
            calls = sum(key[0] == name for key in outputs)
            # A copy, since the next layer may work in place.
            outputs[name, type(module).__name__, calls] = tensor.detach().clone()

    with ExitStack() as hooks, evaluating(model):
        for name, module in model.named_modules():
            if module is model or not isinstance(module, nn.Identity | nn.Dropout | nn.Sequential):
                hooks.enter_context(module.register_forward_hook(partial(keep, name or OUTPUT)))
        model(inputs)
    if not outputs:
        raise ValueError("the model returned no floating-point tensor")
    return outputs


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _turn(maps: Tensor, degrees: float) -> Tensor:
    planes = maps.flatten(1, -3)
    return rotate(planes, torch.full((len(maps),), math.radians(degrees))).reshape(maps.shape)


def _error(actual: Tensor, upright: Tensor, move: Callable[[Tensor], Tensor], disc: bool) -> float:
    actual, expected = actual.double(), upright.double()
    if actual.shape != expected.shape:
        return math.inf
    if torch.equal(actual, expected):  # invariant, as a table of positions is
        return 0.0
    if expected.dim() == 3:
        return min(_relative(actual.sort(a).values, expected.sort(a).values) for a in (1, 2))
    if expected.dim() not in (4, 5):
        return _relative(actual, expected)
    layouts = [(actual, expected)]
    if expected.dim() == 4:
        layouts.append((actual.movedim(3, 1), expected.movedim(3, 1)))
    square = (pair for pair in layouts if pair[0].shape[-1] == pair[0].shape[-2])
    return min((_map_error(ours, move(theirs), disc) for ours, theirs in square), default=math.inf)


def _map_error(actual: Tensor, expected: Tensor, disc: bool) -> float:
    if disc:
        side = expected.shape[-1]
        offsets = torch.arange(side, device=expected.device) - (side - 1) / 2
        inside = offsets.hypot(offsets[:, None]) <= side / 2
        actual, expected = actual * inside, expected * inside
    if expected.dim() == 5:  # libraries order a group's elements differently, so pair them up
        ours, theirs = (maps.transpose(0, 2).flatten(1) for maps in (actual, expected))
        expected = expected[:, :, torch.cdist(ours, theirs).argmin(1)]
    return _relative(actual, expected)


def _relative(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())
