"""Makes any trained image model invariant to rotations and mirrors."""

from typing import TYPE_CHECKING

from gevit.lazy import lazy_names

if TYPE_CHECKING:
    from posthoc.finetuning import finetune
    from posthoc.invariant import Invariant

__all__ = ["Invariant", "finetune"]
__getattr__, __dir__ = lazy_names(
    __name__, {"finetuning": ["finetune"], "invariant": ["Invariant"]}
)
