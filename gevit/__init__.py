"""Rotation- and mirror-equivariant vision on fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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


def __getattr__(name: str) -> Any:
    """Import on first use, so that `gevit --help` does not wait for torch."""
    if name in __all__:
        for part in "groups", "layers", "models", "equivariance":
            if hasattr(module := import_module(f"gevit.{part}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'gevit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
