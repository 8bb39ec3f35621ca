"""GE-ViT (Xu, Yang, Liu and He, 2023), with the published model's state dict."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from gevit.groups import Group, GroupState
from gevit.layers import (
    FusedGlobalGroupAttention,
    FusedGlobalLiftingAttention,
    FusedGroupAttention,
    FusedLiftingAttention,
    Norm,
    Pointwise,
    SymmetricMaxPool,
)
from gevit.layers.attention import LocalAttention
from gevit.layers.basic import Dropout, crop
from gevit.models.base import Classifier, ModelConfig, output_side, smallest_input


@dataclass(frozen=True, kw_only=True)
class GEViTConfig(ModelConfig):
    channels: int  # after lifting
    growth: tuple[int, ...]  # for each stage, the factor by which its first block widens
    crops: tuple[tuple[int, ...], ...]  # for each stage, the margin that each block cuts off
    group: str = "C4"
    window: int = 5
    global_attention: bool = False  # in place of the window, for images up to `image_size`
    encoding: str = "gevit"  # or "gsa"
    heads: int = 9
    norm_after_blocks: bool = False
    pool_at_end: bool = False
    mean_over_space: bool = False  # the published models sum
    focused_start: bool = False  # see LocalAttention.focus_on_positions
    input_dropout: float = 0.0
    attention_dropout: float = 0.1
    value_dropout: float = 0.1
    pool_dropout: float = 0.0


class Stem(NamedTuple):
    """What comes before the attention layers."""

    layers: nn.Module
    channels: int
    lifts: bool = False  # whether its maps have a group axis


class Block(nn.Module):
    def __init__(
        self,
        config: GEViTConfig,
        in_channels: int,
        channels: int,
        margin: int,
        side: int,
        backend: str,
    ) -> None:
        super().__init__()
        self.margin, dropout = margin, _dropout_class(backend)
        attention = _attention(config, in_channels, channels, side, backend, lifts=False)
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

    def input_side(self, side: int) -> int:
        return side + 2 * self.margin

    def output_side(self, side: int) -> int:
        return side - 2 * self.margin


class GEViT(Classifier):
    """Invariant under the group. Any image size will do that outlasts the crops."""

    def __init__(self, config: GEViTConfig, backend: str = "auto") -> None:
        super().__init__(config, backend)
        self.group = GroupState(Group(config.group))
        dropout = _dropout_class(backend)
        self.input_dropout = dropout(config.input_dropout)
        self.stem, channels, self.stem_lifts = self.make_stem()
        side = output_side(self.stem, config.image_size)
        if not self.stem_lifts:
            self.lifting_self_attention = _attention(
                config, channels, config.channels, side, backend, lifts=True
            )
            self.lifting_normalization = Norm(config.channels, swish=True, backend=backend)
            channels = config.channels

        layers: list[nn.Module] = []
        width = config.channels
        for stage, (growth, margins) in enumerate(zip(config.growth, config.crops, strict=True)):
            width *= growth
            for margin in margins:
                own_side = output_side(nn.Sequential(*layers), side)
                layers.append(Block(config, channels, width, margin, own_side, backend))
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
        self.smallest_side = smallest_input(self)
        for layer in self.modules():
            if config.focused_start and isinstance(layer, LocalAttention):
                layer.focus_on_positions()

    def make_stem(self) -> Stem:
        return Stem(nn.Identity(), self.config.in_channels)

    @property
    def head(self) -> nn.Module:
        return self.transformer[-1]

    def classify(self, inputs: Tensor) -> Tensor:
        maps = self.stem(self.input_dropout(inputs))
        if not self.stem_lifts:
            maps = self.lifting_normalization(self.lifting_self_attention(maps))
        maps = self.transformer(maps)
        logits = maps.mean((3, 4)) if self.config.mean_over_space else maps.sum((3, 4))
        return logits.amax(2)


def _attention(
    config: GEViTConfig, in_channels: int, channels: int, side: int, backend: str, lifts: bool
) -> LocalAttention:
    """Its heads are half as wide as its output. `side` is that of its maps."""
    kind: type[LocalAttention] = FusedLiftingAttention if lifts else FusedGroupAttention
    if config.global_attention:
        kind = FusedGlobalLiftingAttention if lifts else FusedGlobalGroupAttention
    return kind(
        config.group,
        in_channels,
        channels // 2,
        channels,
        config.heads,
        side if config.global_attention else config.window,
        config.attention_dropout,
        backend=backend,
        encoding=config.encoding,
    )


def _norm_and_swish(channels: int, backend: str) -> list[nn.Module]:
    """One kernel in two places, since the published state dicts number the layers."""
    return [Norm(channels, swish=True, backend=backend), nn.Identity()]


def _dropout_class(backend: str) -> type[nn.Dropout]:
    return nn.Dropout if backend == "reference" else Dropout  # the reference is plain PyTorch
