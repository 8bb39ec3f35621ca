"""Makes any trained image model invariant to rotations and mirrors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from posthoc.finetuning import finetune
    from posthoc.invariant import Invariant

__all__ = ["Invariant", "finetune"]
_MODULES = {"Invariant": "posthoc.invariant", "finetune": "posthoc.finetuning"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `posthoc --help` does not wait for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'posthoc' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
