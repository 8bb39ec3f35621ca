"""Equivariant layers on feature maps of [batch, channels, group, height, width]."""

from gevit.layers.attention import FusedGroupAttention, FusedLiftingAttention
from gevit.layers.basic import Norm, Pointwise, SymmetricMaxPool
from gevit.layers.convolution import GroupConv, LiftingConv
from gevit.layers.fusing import fuse
from gevit.layers.global_attention import FusedGlobalGroupAttention, FusedGlobalLiftingAttention
from gevit.layers.patches import InvariantPatchEmbedding

__all__ = [
    "FusedGlobalGroupAttention",
    "FusedGlobalLiftingAttention",
    "FusedGroupAttention",
    "FusedLiftingAttention",
    "GroupConv",
    "InvariantPatchEmbedding",
    "LiftingConv",
    "Norm",
    "Pointwise",
    "SymmetricMaxPool",
    "fuse",
]
