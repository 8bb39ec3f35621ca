"""A wrapped model's file: safetensors, with the settings in the header."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from gevit.files import read_tensors, write_tensors
from gevit.models import Classifier
from gevit.models.checkpoints import as_settings, check_model_name
from gevit.models.presets import ARCHITECTURES
from posthoc.heads import Head
from posthoc.pretrained import Pretrained, PretrainedConfig

if TYPE_CHECKING:
    from posthoc.invariant import Invariant

FORMAT_VERSION = 1
KIND = "posthoc"
KNOWN = ARCHITECTURES | {"pretrained": (PretrainedConfig, Pretrained)}


def save(wrapped: "Invariant", path: Path) -> None:
    check_model_name(path)
    model = wrapped.model
    architecture = next((name for name, (_, kind) in KNOWN.items() if type(model) is kind), None)
    header = {
        "group": str(wrapped.group),
        "aggregate": wrapped.aggregate,
        "feature_dim": wrapped.feature_dim,
        "chunk_size": wrapped.chunk_size,
        "head": asdict(wrapped.place),
        "architecture": architecture,
        "config": asdict(model.config) if architecture and isinstance(model, Classifier) else None,
    }
    # Copies, since safetensors refuses weights that are tied.
    state = {name: tensor.to("cpu", copy=True) for name, tensor in wrapped.state_dict().items()}
    write_tensors(path, state, KIND, FORMAT_VERSION, header)


def load(kind: type["Invariant"], path: Path, model: nn.Module | None) -> "Invariant":
    state, header = read_tensors(path, KIND, FORMAT_VERSION, "a wrapped model")
    if model is not None:
        model = copy.deepcopy(model)
    elif header["architecture"]:
        config_class, model_class = KNOWN[header["architecture"]]
        model = model_class(config_class(**as_settings(header["config"])))
    else:
        raise ValueError(
            f"{path} wraps a model of your own: pass one like it, as Invariant.load(path, model)"
        )
    place = Head(**header["head"])
    wrapped = kind(
        model,
        header["group"],
        header["aggregate"],
        place.name or (None if place.source == "unknown" else False),
        feature_dim=header["feature_dim"],
        chunk_size=header["chunk_size"],
    )
    wrapped.place = place
    try:
        wrapped.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit that model: {error}") from error
    return wrapped.eval()
