"""GE-ViT (Xu, Yang, Liu and He, 2023), with the published model's state dict."""

from dataclasses import dataclass

from torch import Tensor, nn

from gevit.groups import Group, GroupState
from gevit.layers import (
    FusedGroupAttention,
    FusedLiftingAttention,
    Norm,
    Pointwise,
    SymmetricMaxPool,
)
from gevit.layers.attention import LocalAttention
from gevit.layers.basic import Dropout, Standardise, crop


@dataclass(frozen=True)
class GEViTConfig:
    in_channels: int
    channels: int  # after lifting
    growth: tuple[int, ...]  # for each stage, the factor by which its first block widens
    crops: tuple[tuple[int, ...], ...]  # for each stage, the margin that each block cuts off
    preset: str | None = None  # the one that it was derived from
    group: str = "C4"
    window: int = 5
    num_classes: int = 10
    heads: int = 9
    norm_after_blocks: bool = False
    pool_at_end: bool = False
    mean_over_space: bool = False  # the published models sum
    focused_start: bool = False  # see LocalAttention.focus_on_positions
    input_dropout: float = 0.0
    attention_dropout: float = 0.1
    value_dropout: float = 0.1
    pool_dropout: float = 0.0
    # If given, the model first standardises each channel with these.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()


class Block(nn.Module):
    def __init__(
        self, config: GEViTConfig, in_channels: int, channels: int, margin: int, backend: str
    ) -> None:
        super().__init__()
        self.margin, dropout = margin, _dropout_class(backend)
        attention = _attention(FusedGroupAttention, config, in_channels, channels, backend)
        self.attention = nn.Sequential(
            *_norm_and_swish(in_channels, backend),
            attention,
            *_norm_and_swish(channels, backend),
            dropout(config.value_dropout),
        )
        hidden = channels // 2
        self.mlp = nn.Sequential(
            Pointwise(channels, hidden, backend=backend),
            *_norm_and_swish(hidden, backend),
            Pointwise(hidden, channels, backend=backend),
            Norm(channels, backend=backend),
        )
        self.shortcut = (
            nn.Identity()
            if in_channels == channels
            else Pointwise(in_channels, channels, backend=backend)
        )

    def forward(self, maps: Tensor) -> Tensor:
        maps = crop(self.attention(maps), self.margin) + self.shortcut(crop(maps, self.margin))
        return maps + self.mlp(maps)


class GEViT(nn.Module):
    """Images [B, C, H, W] -> logits [B, classes], invariant under the group. Any size will do
    that outlasts the crops."""

    def __init__(self, config: GEViTConfig, backend: str = "auto") -> None:
        super().__init__()
        if config.num_classes < 1:
            raise ValueError(f"num_classes must be positive, got {config.num_classes}")
        self.config = config
        self.group = GroupState(Group(config.group))
        channels, dropout = config.channels, _dropout_class(backend)
        self.standardise = (
            Standardise(config.mean, config.std) if config.mean or config.std else nn.Identity()
        )
        self.input_dropout = dropout(config.input_dropout)
        self.lifting_self_attention = _attention(
            FusedLiftingAttention, config, config.in_channels, channels, backend
        )
        self.lifting_normalization = Norm(channels, swish=True, backend=backend)

        layers: list[nn.Module] = []
        for stage, (growth, margins) in enumerate(zip(config.growth, config.crops, strict=True)):
            width = channels * growth
            for margin in margins:
                layers.append(Block(config, channels, width, margin, backend))
                channels = width
                if config.norm_after_blocks:
                    layers += _norm_and_swish(channels, backend)
            if stage < len(config.crops) - 1 or config.pool_at_end:
                layers.append(SymmetricMaxPool())
                if config.pool_dropout:
                    layers.append(dropout(config.pool_dropout))
        self.transformer = nn.Sequential(
            *layers, Pointwise(channels, config.num_classes, bias=False, backend=backend)
        )
        self.smallest_side = _smallest_side(layers)
        for layer in self.modules():
            if config.focused_start and isinstance(layer, LocalAttention):
                layer.focus_on_positions()

    def forward(self, images: Tensor) -> Tensor:
        if images.dim() == 4 and min(images.shape[2:]) < self.smallest_side:
            raise ValueError(
                f"this model's crops need images of at least {self.smallest_side} pixels a side, "
                f"got the shape {list(images.shape)}"
            )
        maps = self.lifting_self_attention(self.input_dropout(self.standardise(images)))
        maps = self.transformer(self.lifting_normalization(maps))
        logits = maps.mean((3, 4)) if self.config.mean_over_space else maps.sum((3, 4))
        return logits.amax(2)


def _attention(
    kind: type[LocalAttention], config: GEViTConfig, in_channels: int, channels: int, backend: str
) -> LocalAttention:
    """Its heads are half as wide as its output."""
    return kind(
        config.group,
        in_channels,
        channels // 2,
        channels,
        config.heads,
        config.window,
        config.attention_dropout,
        backend=backend,
    )


def _norm_and_swish(channels: int, backend: str) -> list[nn.Module]:
    """One kernel in two places, since the published state dicts number the layers."""
    return [Norm(channels, swish=True, backend=backend), nn.Identity()]


def _dropout_class(backend: str) -> type[nn.Dropout]:
    return nn.Dropout if backend == "reference" else Dropout  # the reference is plain PyTorch


def _smallest_side(layers: list[nn.Module]) -> int:
    side = 1
    for layer in reversed(layers):
        if isinstance(layer, Block):
            side += 2 * layer.margin
        elif isinstance(layer, SymmetricMaxPool) and side > 1:
            side *= 2
    return side
