"""Patch embeddings that a quarter turn or a mirror of the patch leaves unchanged."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gevit.groups import Group, GroupLike
from gevit_kernels import mix_channels


class InvariantPatchEmbedding(nn.Module):
    """[B, C, H, W] -> [B, C', H / patch_size, W / patch_size]: a linear embedding of each patch,
    averaged over its quarter turns and mirrors in the group.

    A side that the patches do not tile is first resized to the nearest one that they do.
    """

    def __init__(
        self, group: GroupLike, in_channels: int, out_channels: int, patch_size: int
    ) -> None:
        super().__init__()
        if patch_size < 1:
            raise ValueError(f"patch_size must be positive, got {patch_size}")
        self.group, self.patch_size = Group(group), patch_size
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, patch_size, patch_size))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        nn.init.normal_(self.weight, std=self.weight[0].numel() ** -0.5)

    def forward(self, images: Tensor) -> Tensor:
        size = self.patch_size
        tiled = [self.output_side(side) * size for side in images.shape[2:]]
        if tiled != list(images.shape[2:]):
            images = F.interpolate(images, tiled, mode="bilinear", antialias=True)
        # The embedding is linear, so averaging its filter averages the views.
        views = [self.group.transform(self.weight, e) for e in self.group.grid_elements()]
        weight = torch.stack(views).mean(0).flatten(1)
        return mix_channels(weight, F.pixel_unshuffle(images, size), self.bias, "reference")

    def input_side(self, side: int) -> int:
        return side * self.patch_size - self.patch_size // 2

    def output_side(self, side: int) -> int:
        return max((side + self.patch_size // 2) // self.patch_size, 1)

    def extra_repr(self) -> str:
        return f"{self.group}, patch_size={self.patch_size}"
