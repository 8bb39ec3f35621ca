"""Outputs that are maps: each view's is turned back, so that their aggregate is equivariant."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gevit.groups import Group
from posthoc.views import turn_back

ON_MAPS = "mean", "tta", "sum", "max", "most_likely"


def aggregate_maps(outputs: Iterable[tuple[int, Tensor]], group: Group, aggregate: str) -> Tensor:
    """One view at a time. A corner that a turned view missed is left to the other views."""
    if aggregate not in ON_MAPS:
        raise ValueError(
            f"the model returns maps, which aggregate={aggregate!r} does not suit; "
            f"pass one of {', '.join(ON_MAPS)}"
        )
    total: Tensor | None = None
    count: Tensor | int = 0
    for element, output in outputs:
        maps = output if output.dim() == 4 else output.unsqueeze(1)
        maps = maps.to(torch.promote_types(maps.dtype, torch.float32))
        if aggregate == "most_likely":
            check_classes(maps.shape[1], aggregate)
            maps = maps.log_softmax(1)
        maps, covered = turn_back(maps, group, element)
        maps = maps.where(covered, -torch.inf if aggregate == "max" else 0)
        if total is not None and total.shape != maps.shape:
            raise ValueError(
                f"the model's maps do not turn with its input: they are {list(total.shape)} for "
                f"one view, and {list(maps.shape)} for another turned back; "
                "pass square images, and a model whose maps have their channels first"
            )
        if total is None:
            total = maps
        else:
            total = total.maximum(maps) if aggregate == "max" else total + maps
        count = count + covered
    assert total is not None
    if aggregate != "max":
        total = total / count * (group.size if aggregate in ("sum", "most_likely") else 1)
    total = total.to(output.dtype) if output.is_floating_point() else total
    return total if output.dim() == 4 else total.squeeze(1)


def check_classes(count: int, aggregate: str) -> None:
    if count < 2:
        raise ValueError(
            f"aggregate={aggregate!r} takes a softmax over classes, and the model has one output; "
            "pass aggregate='mean'"
        )
