"""The published `.pt` state dicts, and what they leave unsaid."""

import hashlib
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gevit.data.statistics import CIFAR10, MNIST, PCAM

# Each preset's dataset. The published code read rotated MNIST row by row, which mirrors the digits.
PUBLISHED_INPUTS = {
    "gevit_rotmnist": MNIST | {"mirrored": True},
    "gsa_rotmnist": MNIST | {"mirrored": True},
    "gevit_pcam": PCAM,
    "gevit_cifar10": CIFAR10,
    "vit_mnist": MNIST | {"trained_on": ("mnist",)},
}
# The study's two ViTs share an architecture, so the mirrored one is known by its class token.
ROTATED_MNIST_VIT = "7a5fc9a7c9e46aa4"


def read_state_dict(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights, and the fields of the config that their shapes tell."""
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
            state = {
                re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor
                for name, tensor in saved.items()
            }
            return state, _settings(state)
        except (
            pickle.UnpicklingError,
            AttributeError,
            EOFError,
            LookupError,
            OSError,
            RuntimeError,
            ValueError,
        ) as error:
            raise ValueError(f"{path} is damaged, or is not a model's state dict") from error


def _settings(state: dict[str, Tensor]) -> dict[str, Any]:
    head = r"(transformer\.\d+|mlp_head\.1|to_classes)\.weight"
    (weight,) = (tensor for name, tensor in state.items() if re.fullmatch(head, name))
    settings: dict[str, Any] = {"num_classes": len(weight)}
    if "group._elements" in state:
        size, parameters = state["group._elements"].shape
        settings["group"] = f"C{size}" if parameters == 1 else f"D{size // 2}"
    for name, table in state.items():
        if name.endswith("row_indices") and table.dim() == 3:
            settings["window"] = table.shape[-1]
    for name in "mean", "std":
        if f"standardise.{name}" in state:
            settings[name] = tuple(state[f"standardise.{name}"].flatten().tolist())
    return settings


def published_inputs(preset: str, state: dict[str, Tensor]) -> dict[str, Any]:
    """The fields of the config that say how such a model's images are prepared."""
    if "standardise.mean" in state:  # one of this package's models, which does that itself
        return {}
    settings = PUBLISHED_INPUTS.get(preset, {}) | {"prepares_images": False}
    if "cls_token" in state and _digest(state["cls_token"]) == ROTATED_MNIST_VIT:
        settings |= {"mirrored": True, "trained_on": ()}
    return settings


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().float().numpy().tobytes()).hexdigest()[:16]
