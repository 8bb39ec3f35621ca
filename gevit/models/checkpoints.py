"""Model files: safetensors, with the config in the header."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from gevit.files import read_tensors, write_tensors
from gevit.models.base import Classifier
from gevit.models.presets import ARCHITECTURES, architecture_of

FORMAT_VERSION = 1
KIND = "gevit"


def save_model(model: Classifier, path: str | Path) -> None:
    """Write the model's weights and its whole config to one safetensors file."""
    if not isinstance(model, Classifier):
        raise TypeError(
            f"save_model takes a model from create_model, not a {type(model).__name__}; "
            "an Invariant has its own save"
        )
    check_model_name(Path(path))
    header = {"architecture": architecture_of(model.config), "config": asdict(model.config)}
    write_tensors(Path(path), model.state_dict(), KIND, FORMAT_VERSION, header)


def load_model(path: str | Path, *, backend: str = "auto") -> Classifier:
    """The model that `save_model` or `gevit train` saved, in eval mode."""
    if Path(path).suffix.lower() in (".pt", ".pth"):
        raise ValueError(f"{path} is a state dict: open it with create_model(preset, checkpoint=)")
    state, architecture, settings = read_saved(Path(path))
    config_class, model_class = ARCHITECTURES[architecture]
    model = model_class(config_class(**settings), backend)
    model.load_state_dict(state)
    return model.eval()


def is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def read_saved(path: Path) -> tuple[dict[str, Tensor], str, dict[str, Any]]:
    """The weights, the architecture's name, and the config's fields."""
    state, header = read_tensors(path, KIND, FORMAT_VERSION, "a model")
    return state, header["architecture"], as_settings(header["config"])


def check_model_name(path: Path) -> None:
    if not is_safetensors(path):
        raise ValueError(f"the name of a model file must end in .safetensors, unlike {path}")


def as_settings(config: dict[str, Any]) -> dict[str, Any]:
    """JSON turned the config's tuples into lists."""
    return {name: _tuples(value) for name, value in config.items()}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
