"""Rotation- and mirror-equivariant vision on fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gevit.groups import Group
    from gevit.layers import FusedGroupAttention, FusedLiftingAttention, fuse
    from gevit.models import create_model, load_model, save_model

__all__ = [
    "FusedGroupAttention",
    "FusedLiftingAttention",
    "Group",
    "create_model",
    "fuse",
    "load_model",
    "save_model",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `gevit --help` does not wait for torch."""
    if name in __all__:
        for module in map(import_module, ("gevit.groups", "gevit.layers", "gevit.models")):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'gevit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
