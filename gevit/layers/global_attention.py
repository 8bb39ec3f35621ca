"""Attention over the whole map: the local layers, with a window that reaches across it."""

from typing import Any

import torch
from torch import Tensor

from gevit.groups import GroupLike
from gevit.layers.attention import FusedGroupAttention, FusedLiftingAttention, LocalAttention

MAX_SIDE = 48  # the published tables hold side⁴ numbers for each element
TABLES = "row_indices", "col_indices"


class GlobalAttention(LocalAttention):
    """As in the published layers, `patch_size` is the side of the largest map, and a state dict has
    a position for each pair of pixels: [V, y, x, y', x']."""

    def __init__(
        self,
        group: GroupLike,
        in_channels: int,
        mid_channels: int,
        out_channels: int,
        num_heads: int,
        patch_size: int,
        attention_dropout_rate: float = 0.0,
        **options: Any,
    ) -> None:
        if not 1 <= patch_size <= MAX_SIDE:
            raise ValueError(
                f"global attention takes maps of 1 to {MAX_SIDE} pixels a side, not {patch_size}"
            )
        sizes = in_channels, mid_channels, out_channels, num_heads, 2 * patch_size - 1
        super().__init__(group, *sizes, attention_dropout_rate, **options)
        self.patch_size = patch_size

    def _check_input(self, x: Tensor) -> None:
        super()._check_input(x)
        if max(x.shape[-2:]) > self.patch_size:
            raise ValueError(
                f"{type(self).__name__} was built for maps of up to {self.patch_size} pixels a "
                f"side, got the shape {list(x.shape)}"
            )

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name in TABLES:
            windows = (
                state[prefix + name].unfold(1, self.patch_size, 1).unfold(2, self.patch_size, 1)
            )
            state[prefix + name] = windows.flip(1, 2)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for name in TABLES:
            if prefix + name in state and state[prefix + name].dim() == 5:
                pairs = state[prefix + name]
                # Each offset, from the pair of pixels of which one lies at 0.
                offsets = torch.arange(1 - pairs.shape[1], pairs.shape[1], device=pairs.device)
                query, key = (-offsets).clamp(min=0), offsets.clamp(min=0)
                state[prefix + name] = pairs[:, query[:, None], query, key[:, None], key]
        super()._load_from_state_dict(state, prefix, *rest)


class FusedGlobalLiftingAttention(GlobalAttention, FusedLiftingAttention):
    """[B, C, H, W] -> [B, C', G, H, W]"""


class FusedGlobalGroupAttention(GlobalAttention, FusedGroupAttention):
    """[B, C, G, H, W] -> [B, C', G, H, W]"""
