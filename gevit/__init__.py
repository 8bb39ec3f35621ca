"""Rotation- and mirror-equivariant vision on fused kernels."""

from typing import TYPE_CHECKING

from gevit.lazy import lazy_names

if TYPE_CHECKING:
    from gevit.equivariance import check_equivariance
    from gevit.groups import Group
    from gevit.layers import FusedGroupAttention, FusedLiftingAttention, fuse
    from gevit.models import create_model, load_model, save_model

__all__ = [
    "FusedGroupAttention",
    "FusedLiftingAttention",
    "Group",
    "check_equivariance",
    "create_model",
    "fuse",
    "load_model",
    "save_model",
]
__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "equivariance": ["check_equivariance"],
        "groups": ["Group"],
        "layers": ["FusedGroupAttention", "FusedLiftingAttention", "fuse"],
        "models": ["create_model", "load_model", "save_model"],
    },
)
