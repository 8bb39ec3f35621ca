"""GE-ViT behind a front end that shrinks the image (Bant, Bot, Eppink, Feng and Six Dijkstra)."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from gevit.layers import InvariantPatchEmbedding
from gevit.models.gcnn import Convolutions, GCNNConfig
from gevit.models.gevit import GEViT, GEViTConfig, Stem


@dataclass(frozen=True, kw_only=True)
class PatchGEViTConfig(GEViTConfig):
    patch_size: int
    patch_channels: int = 64


class PatchGEViT(GEViT):
    """GE-ViT on invariant patch embeddings."""

    def make_stem(self) -> Stem:
        config = self.config
        sizes = config.in_channels, config.patch_channels, config.patch_size
        return Stem(InvariantPatchEmbedding(config.group, *sizes), config.patch_channels)


@dataclass(frozen=True, kw_only=True)
class HybridConfig(GEViTConfig, GCNNConfig):
    # The G-CNN's maps are pooled over the group and down to this side, and lifted again. With None
    # they keep their group axis, and go straight into group attention.
    grid: int | None = None


class Hybrid(GEViT):
    """GE-ViT on the maps of a G-CNN."""

    def make_stem(self) -> Stem:
        convolutions = Convolutions(self.config, self.backend)
        if self.config.grid is None:
            return Stem(convolutions, convolutions.channels, lifts=True)
        return Stem(nn.Sequential(convolutions, GridPool(self.config.grid)), convolutions.channels)


class GridPool(nn.Module):
    """[B, C, G, H, W] -> [B, C, side, side]: maxima over the group and over equal windows, which
    overlap just enough to cover the map symmetrically."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, maps: Tensor) -> Tensor:
        strides = [length // self.side for length in maps.shape[-2:]]
        windows = [length // self.side + length % self.side for length in maps.shape[-2:]]
        return F.max_pool2d(maps.amax(2), windows, strides)

    def input_side(self, side: int) -> int:
        if side > self.side:
            raise ValueError(f"the crops need a grid of at least {side}, not {self.side}")
        return self.side

    def output_side(self, side: int) -> int:
        return self.side
