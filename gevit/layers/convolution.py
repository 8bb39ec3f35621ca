"""Lifting and group convolutions (Cohen and Welling, 2016)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gevit.groups import Group, GroupLike

RING_WIDTH = 0.6  # in pixels
LARGEST_KERNEL = 31  # the basis grows with the fourth power of the side


def filter_basis(group: Group, size: int) -> Tensor:
    """[G, functions, size, size]: each basis function f as f(M_v t), for offsets t.

    Where every element maps pixels onto pixels, the functions are the pixels. Otherwise they are
    rings times circular harmonics (Weiler, Hamprecht and Storath, 2018), which turn by any angle
    without the blur of interpolation.
    """
    radius = size // 2
    y, x = (c[:, None] * max(radius, 1) for c in group.window_coordinates(size))
    if len(group.grid_elements()) == group.size:
        pixel = ((y + radius) * size + x + radius).round()
        return (pixel == torch.arange(size**2, device="cpu")[:, None, None]).double()
    distance, angle, functions = y.hypot(x), y.atan2(x), []
    for ring in range(radius + 1):
        profile = (-((distance - ring) ** 2) / (2 * RING_WIDTH**2)).exp()
        functions.append(profile)
        for frequency in range(1, 2 * ring + 1):  # higher ones would alias on this ring
            for harmonic in (frequency * angle).cos(), (frequency * angle).sin():
                wave = profile * harmonic * (distance > 0)
                # On a square grid its sum is not quite 0, and would differ from angle to angle.
                functions.append(
                    wave - profile * wave.sum((2, 3), True) / profile.sum((2, 3), True)
                )
    basis = torch.cat(functions, dim=1)
    return basis / basis.square().sum((2, 3), keepdim=True).mean(0).sqrt()


class _Convolution(nn.Module):
    """What the two layers share.

    Args:
        group: "C4", "D4", or a `Group`.
        in_channels: channels of the input.
        out_channels: channels of the output.
        kernel_size: the filters' side; odd.
        padding: zeros added on every side.
    """

    lifts: bool
    basis: Tensor
    sources: Tensor

    def __init__(
        self,
        group: GroupLike,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        padding: int = 0,
    ) -> None:
        super().__init__()
        if kernel_size < 1 or kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be an odd, positive integer, got {kernel_size}")
        if kernel_size > LARGEST_KERNEL:
            raise ValueError(f"kernel_size {kernel_size} is past the limit of {LARGEST_KERNEL}")
        self.group, self.padding = Group(group), padding
        self.in_channels, self.out_channels = in_channels, out_channels
        basis = filter_basis(self.group, kernel_size)
        elements = 1 if self.lifts else self.group.size
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, elements, basis.shape[1]))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        nn.init.normal_(self.weight, std=self.weight[0].numel() ** -0.5)
        sources = self.group.left_quotients()  # at [v, m]: h_v⁻¹ h_m
        self.register_buffer("basis", basis.to(self.weight), persistent=False)
        self.register_buffer("sources", sources.to(self.weight.device), persistent=False)

    def filters(self) -> Tensor:
        """[C', V, C, G or 1, size, size]: each filter as each output element sees it."""
        turned = torch.einsum("oimf,vfyx->ovimyx", self.weight, self.basis)
        if self.lifts:
            return turned
        # Each v permutes the m, so the gradient of this gather adds nothing twice.
        return turned.gather(3, self.sources[:, None, :, None, None].expand_as(turned))

    def forward(self, x: Tensor) -> Tensor:
        axes = (self.in_channels,) if self.lifts else (self.in_channels, self.group.size)
        smallest = self.basis.shape[-1] - 2 * self.padding
        if x.shape[1:-2] != axes or min(x.shape[-2:]) < smallest:
            raise ValueError(
                f"{type(self).__name__} expects the shape [batch, {', '.join(map(str, axes))}, "
                f"height, width] with sides of {max(smallest, 1)} or more, got {list(x.shape)}"
            )
        filters = self.filters().flatten(2, 3).flatten(0, 1)
        bias = self.bias[:, None].expand(-1, self.group.size).flatten()
        out = _convolve(x.flatten(1, -3), filters, bias, self.padding)
        return out.unflatten(1, (self.out_channels, self.group.size))

    def input_side(self, side: int) -> int:
        return side + self.basis.shape[-1] - 1 - 2 * self.padding

    def output_side(self, side: int) -> int:
        return side - self.input_side(0)

    def extra_repr(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, kernel_size={self.basis.shape[-1]}"
        return f"{self.group}, {sizes}, padding={self.padding}"


class LiftingConv(_Convolution):
    """[B, C, H, W] -> [B, C', G, H', W']"""

    lifts = True


class GroupConv(_Convolution):
    """[B, C, G, H, W] -> [B, C', G, H', W']"""

    lifts = False


def _convolve(maps: Tensor, filters: Tensor, bias: Tensor, padding: int) -> Tensor:
    if not maps.is_cuda:
        return F.conv2d(maps, filters, bias, padding=padding)
    # cuDNN's default of TF32 would turn a rounding difference between two views into one of 1e-4.
    cudnn, ones = torch.backends.cudnn, [1, 1]
    deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    geometry = ones, [padding, padding], ones, False, [0, 0], 1
    return torch._convolution(
        maps, filters, bias, *geometry, cudnn.benchmark, deterministic, cudnn.enabled, False
    )
