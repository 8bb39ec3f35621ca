"""A standard vision transformer (Dosovitskiy et al., 2020), with the state dict of the study's."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gevit.layers.basic import Dropout
from gevit.models.base import Classifier, ModelConfig


@dataclass(frozen=True, kw_only=True)
class ViTConfig(ModelConfig):
    patch_size: int
    width: int
    depth: int
    heads: int
    mlp_width: int
    dropout: float = 0.1
    stochastic_depth: float = 0.0  # the last block's chance to be skipped; it rises from 0


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"{heads} heads do not divide the width {width}")
        self.heads = heads
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = F.linear(tokens, self.in_proj_weight, self.in_proj_bias)
        heads = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # [3, B, heads, N, D]
        return self.out_proj(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: ViTConfig, skip_rate: float) -> None:
        from torchvision.ops import StochasticDepth

        super().__init__()
        self.layer_norm_1 = nn.LayerNorm(config.width)
        self.attn = SelfAttention(config.width, config.heads)
        self.layer_norm_2 = nn.LayerNorm(config.width)
        self.linear = nn.Sequential(
            nn.Linear(config.width, config.mlp_width),
            nn.GELU(),
            Dropout(config.dropout),
            nn.Linear(config.mlp_width, config.width),
            Dropout(config.dropout),
        )
        self.skip = StochasticDepth(skip_rate, "row")

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.skip(self.attn(self.layer_norm_1(tokens)))
        return tokens + self.skip(self.linear(self.layer_norm_2(tokens)))


class ViT(Classifier):
    """Not equivariant. Its learned positions fix the images' size."""

    def __init__(self, config: ViTConfig, backend: str = "auto") -> None:
        super().__init__(config, backend)
        if config.patch_size < 1 or config.image_size % config.patch_size:
            raise ValueError(
                f"patches of {config.patch_size} pixels do not tile images of {config.image_size}"
            )
        self.side = config.image_size
        tokens = 1 + (config.image_size // config.patch_size) ** 2
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, config.width))
        self.pos_embedding = nn.Parameter(0.02 * torch.randn(1, tokens, config.width))
        self.input_layer = nn.Linear(config.in_channels * config.patch_size**2, config.width)
        self.dropout = Dropout(config.dropout)
        rates = (
            config.stochastic_depth * i / max(config.depth - 1, 1) for i in range(config.depth)
        )
        self.transformer = nn.Sequential(*(Block(config, rate) for rate in rates))
        self.mlp_head = nn.Sequential(
            nn.LayerNorm(config.width), nn.Linear(config.width, config.num_classes)
        )

    @property
    def head(self) -> nn.Module:
        return self.mlp_head

    def classify(self, inputs: Tensor) -> Tensor:
        side = self.side
        if inputs.shape[2:] != (side, side):
            raise ValueError(
                f"this ViT takes {side}x{side} images, got the shape {list(inputs.shape)}"
            )
        patches = self.input_layer(F.pixel_unshuffle(inputs, self.config.patch_size).flatten(2).mT)
        tokens = torch.cat([self.cls_token.expand(inputs.shape[0], -1, -1), patches], dim=1)
        return self.mlp_head(self.transformer(self.dropout(tokens + self.pos_embedding))[:, 0])
