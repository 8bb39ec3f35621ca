"""The small layers around attention. Each treats all pixels and group elements alike."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gevit_kernels import image_norm, mix_channels

NORM_EPS = 1e-12


class Pointwise(nn.Conv3d):
    """A 1x1x1 convolution as a matrix product: faster on a CPU, and not TF32 on a GPU."""

    def __init__(
        self, in_channels: int, out_channels: int, bias: bool = True, backend: str = "auto"
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size=1, bias=bias)
        self.backend = backend

    def forward(self, maps: Tensor) -> Tensor:
        return mix_channels(self.weight, maps, self.bias, self.backend)


class Norm(nn.Module):
    """Normalises each image over all its other axes, then scales and shifts each channel.
    Swish may follow, in the same kernel."""

    def __init__(self, channels: int, swish: bool = False, backend: str = "auto") -> None:
        super().__init__()
        self.swish, self.backend = swish, backend
        self.layer_norm = nn.GroupNorm(1, channels, eps=NORM_EPS)

    def forward(self, maps: Tensor) -> Tensor:
        norm = self.layer_norm
        return image_norm(maps, norm.weight, norm.bias, norm.eps, self.swish, self.backend)

    def extra_repr(self) -> str:
        return f"swish={self.swish}"


class SymmetricMaxPool(nn.Module):
    """Halves the height and width. An odd side is pooled 3 wide: 2 wide would drop its last row
    or column, which a turn moves elsewhere."""

    def forward(self, maps: Tensor) -> Tensor:
        kernel = [min(side, 2 + side % 2) for side in maps.shape[-2:]]
        if maps.requires_grad or not maps.is_cpu or 1 in kernel:
            return F.max_pool2d(maps.flatten(1, -3), kernel, 2).unflatten(1, maps.shape[1:-2])
        # On a CPU, torch's pooling takes ten times as long, to note where each maximum was.
        for axis, width in zip((-2, -1), kernel, strict=True):
            maps = reduce(torch.maximum, maps.unfold(axis, width, 2).unbind(-1))
        return maps

    def input_side(self, side: int) -> int:
        return 2 * side if side > 1 else 1

    def output_side(self, side: int) -> int:
        return max(side // 2, 1)


class Dropout(nn.Dropout):
    """On a CPU, comparing uniform numbers is three times as fast as torch's Bernoulli sampler."""

    def forward(self, maps: Tensor) -> Tensor:
        if not (self.training and maps.is_cpu and 0 < self.p < 1):
            return super().forward(maps)
        keep = torch.rand(maps.shape, dtype=torch.float32, device=maps.device).ge_(self.p)
        return maps * keep.div_(1 - self.p).to(maps.dtype)


class Standardise(nn.Module):
    """Shifts and scales each channel of images from 0 to 1."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...], persistent: bool) -> None:
        super().__init__()
        if len(mean) != len(std) or min(std) <= 0:
            raise ValueError(f"each mean needs a positive std, got mean={mean} and std={std}")
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent)

    def forward(self, images: Tensor) -> Tensor:
        if not images.is_floating_point():
            raise TypeError(f"images must be floats from 0 to 1, not of the dtype {images.dtype}")
        if images.shape[1:-2] != self.mean.shape[:1]:
            raise ValueError(
                f"images must have the shape [batch, {len(self.mean)} channels, height, width], "
                f"got {list(images.shape)}"
            )
        return (images - self.mean) / self.std


def crop(maps: Tensor, margin: int) -> Tensor:
    return maps[..., margin:-margin, margin:-margin] if margin else maps
