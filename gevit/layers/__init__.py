"""Equivariant layers on feature maps of [batch, channels, group, height, width]."""

from gevit.layers.attention import FusedGroupAttention, FusedLiftingAttention
from gevit.layers.basic import Norm, Pointwise, SymmetricMaxPool
from gevit.layers.fusing import fuse

__all__ = [
    "FusedGroupAttention",
    "FusedLiftingAttention",
    "Norm",
    "Pointwise",
    "SymmetricMaxPool",
    "fuse",
]
