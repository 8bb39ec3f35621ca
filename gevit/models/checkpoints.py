"""Model files: this package's safetensors, and the published `.pt` state dicts."""

import json
import pickle
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from gevit.files import write_atomically
from gevit.models.gevit import GEViT, GEViTConfig

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    state: dict[str, Tensor]
    settings: dict[str, Any]  # the fields of the model's config that the file tells


def save_model(model: GEViT, path: str | Path) -> None:
    """Write the weights and the whole config to one safetensors file."""
    if not _is_safetensors(Path(path)):
        raise ValueError(f"the name of a model file must end in .safetensors, unlike {path}")
    header = {
        "format_version": FORMAT_VERSION,
        "architecture": "gevit",
        "config": asdict(model.config),
    }
    state = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    write_atomically(Path(path), safetensors.torch.save(state, {"gevit": json.dumps(header)}))


def load_model(path: str | Path, *, backend: str = "auto") -> GEViT:
    """The model that `save_model` or `gevit train` saved, in eval mode."""
    checkpoint = _read_saved(Path(path))
    model = GEViT(GEViTConfig(**checkpoint.settings), backend)
    model.load_state_dict(checkpoint.state)
    return model.eval()


def read_checkpoint(path: Path) -> Checkpoint:
    return _read_saved(path) if _is_safetensors(path) else _read_state_dict(path)


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _read_saved(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["gevit"])
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a model that gevit saved. "
            "A published .pt file opens with create_model(preset, checkpoint=path)."
        ) from error
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {header['format_version']}, and this gevit reads formats up to "
            f"{FORMAT_VERSION}: upgrade gevit"
        )
    return Checkpoint(state, {name: _tuples(value) for name, value in header["config"].items()})


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _read_state_dict(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
            state = {
                re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor
                for name, tensor in saved.items()
            }
            size, parameters = state["group._elements"].shape
            (head,) = (name for name in state if re.fullmatch(r"transformer\.\d+\.weight", name))
            settings = {
                "group": f"C{size}" if parameters == 1 else f"D{size // 2}",
                "window": state["lifting_self_attention.row_indices"].shape[-1],
                "num_classes": len(state[head]),
            }
            for name in "mean", "std":
                if f"standardise.{name}" in state:
                    settings[name] = tuple(state[f"standardise.{name}"].flatten().tolist())
        except (
            pickle.UnpicklingError,
            AttributeError,
            EOFError,
            LookupError,
            OSError,
            RuntimeError,
            ValueError,
        ) as error:
            raise ValueError(f"{path} is damaged, or is not a GE-ViT's state dict") from error
    return Checkpoint(state, settings)
