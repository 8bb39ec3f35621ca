"""Builds a model from a preset's name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gevit.groups import Group, GroupLike
from gevit.models.checkpoints import read_checkpoint
from gevit.models.gevit import GEViT
from gevit.models.presets import PRESETS


def create_model(
    name: str,
    group: "GroupLike | None" = None,
    window: int | None = None,
    num_classes: int | None = None,
    checkpoint: str | Path | None = None,
    backend: str = "auto",
    **overrides: Any,
) -> GEViT:
    """Build the preset `name`.

    Args:
        name: one of `PRESETS`.
        group, window, num_classes: by default the checkpoint's, or else the preset's.
        checkpoint: a published `.pt` state dict, or a `.safetensors` file that gevit saved.
        backend: "auto", "numba", "triton" or "reference".
        overrides: any other field of `GEViTConfig`.
    """
    if name not in PRESETS:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(PRESETS)}")
    named = {
        "group": None if group is None else str(Group(group)),
        "window": window,
        "num_classes": num_classes,
    }
    asked: dict[str, Any] = {field: value for field, value in named.items() if value is not None}
    asked["preset"] = name
    if checkpoint is None:
        return GEViT(replace(PRESETS[name], **asked, **overrides), backend)

    saved = read_checkpoint(Path(checkpoint))
    for field, value in asked.items():
        if saved.settings.get(field) not in (None, value):
            raise ValueError(f"{checkpoint} has {field}={saved.settings[field]!r}, not {value!r}")
    model = GEViT(replace(PRESETS[name], **saved.settings | asked | overrides), backend)
    try:
        model.load_state_dict(saved.state)
    except RuntimeError as error:
        raise ValueError(f"{checkpoint} does not fit the model {name!r}: {error}") from error
    return model
