"""Builds a model from a preset's name, or from whatever a user points a command at."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from gevit.groups import Group, GroupLike
from gevit.models.base import Classifier
from gevit.models.checkpoints import is_safetensors, load_model, read_saved
from gevit.models.presets import ARCHITECTURES, PRESETS, architecture_of
from gevit.models.published import PUBLISHED_INPUTS, published_inputs, read_state_dict

MODEL_FILE = "model.safetensors"  # in a run's folder


def create_model(
    name: str,
    group: "GroupLike | None" = None,
    window: int | None = None,
    num_classes: int | None = None,
    checkpoint: str | Path | None = None,
    backend: str = "auto",
    **overrides: Any,
) -> Classifier:
    """Build the preset `name`.

    Args:
        name: one of `PRESETS`.
        group, window, num_classes: by default the checkpoint's, or else the preset's.
        checkpoint: a `.pt` state dict, or a `.safetensors` file that gevit saved.
        backend: "auto", "numba", "triton" or "reference".
        overrides: any other field of the preset's config.
    """
    check_preset(name)
    named = {
        "preset": name,
        "group": None if group is None else str(Group(group)),
        "window": window,
        "num_classes": num_classes,
    }
    asked: dict[str, Any] = {field: value for field, value in named.items() if value is not None}
    if checkpoint is None:
        return _build(name, asked | overrides, backend)

    if is_safetensors(Path(checkpoint)):
        state, _, told = read_saved(Path(checkpoint))
    else:
        state, told = read_state_dict(Path(checkpoint))
        told |= published_inputs(name, state)
    for field, value in asked.items():
        if told.get(field) not in (None, value):
            raise ValueError(f"{checkpoint} has {field}={told[field]!r}, not {value!r}")
    told = {field: value for field, value in told.items() if hasattr(PRESETS[name], field)}
    model = _build(name, told | asked | overrides, backend)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{checkpoint} does not fit the model {name!r}: {error}") from error
    return model


def check_preset(name: str) -> None:
    if name not in PRESETS:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(PRESETS)}")


def _build(name: str, settings: dict[str, Any], backend: str) -> Classifier:
    known = [field.name for field in fields(PRESETS[name])]
    if unknown := [field for field in settings if field not in known]:
        raise ValueError(f"the model {name} has no {unknown[0]}; it has {', '.join(known)}")
    config = replace(PRESETS[name], **settings)
    return ARCHITECTURES[architecture_of(config)][1](config, backend)


def model_file(path: Path) -> Path:
    """A run's folder stands for its model."""
    return path / MODEL_FILE if path.is_dir() else path


def open_model(path: Path, preset: str | None = None, backend: str = "auto") -> Classifier:
    """A run's folder, a saved model or a state dict, in eval mode. Without `preset`, a state dict
    is taken for the published model that it fits."""
    path = model_file(path)
    if not path.is_file():
        raise FileNotFoundError(f"there is no model at {path}")
    if preset is None and is_safetensors(path):
        return load_model(path, backend=backend)
    return create_model(preset or _published_preset(path), checkpoint=path, backend=backend).eval()


def _published_preset(path: Path) -> str:
    state, _ = read_state_dict(path)
    names = {name for name in state if not name.startswith("standardise.")}
    for preset in PUBLISHED_INPUTS:
        with torch.random.fork_rng(devices=[]):
            if create_model(preset).state_dict().keys() == names:
                return preset
    raise ValueError(f"{path} is none of the published models; name its preset with --preset")
