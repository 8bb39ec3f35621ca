"""The autoencoder files of Discover-then-Name, SAELens and sparsify."""

import io
import json
import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from gevit.files import atomic_file, write_json

State = dict[str, Tensor]
Settings = dict[str, Any]

CONFIG, SAELENS_FILE, SPARSIFY_FILE = "cfg.json", "sae_weights.safetensors", "sae.safetensors"
# Their names for our encoder_weight, encoder_bias, decoder_weight and decoder_bias.
OURS = "encoder_weight", "encoder_bias", "decoder_weight", "decoder_bias"
SAELENS = "W_enc", "b_enc", "W_dec", "b_dec"
SPARSIFY = "encoder.weight", "encoder.bias", "W_dec", "b_dec"
DISCOVER_THEN_NAME = "encoder._weight", "encoder._bias", "decoder._weight", "tied_bias"
ARCHITECTURES = {"standard": "relu", "topk": "topk", "jumprelu": "jumprelu"}  # SAELens's


def read(path: Path) -> tuple[State, Settings]:
    if not path.exists():
        raise FileNotFoundError(f"there is no autoencoder at {path}")
    is_beside_config = path.name in (CONFIG, SAELENS_FILE, SPARSIFY_FILE)
    folder = path.parent if is_beside_config else path
    try:
        for name, reader in (SAELENS_FILE, _saelens), (SPARSIFY_FILE, _sparsify):
            if (folder / name).is_file():
                config = json.loads((folder / CONFIG).read_bytes())
                return reader(safetensors.torch.load_file(folder / name), config)
        if path.suffix.lower() in (".pt", ".pth"):
            file = io.BytesIO(path.read_bytes())  # given a cut file, torch raises a bare OSError
            return _discover_then_name(torch.load(file, "cpu", weights_only=True))
    except KeyError as error:
        raise ValueError(f"cannot open the autoencoder {path}: it lacks {error}") from error
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        EOFError,
        RuntimeError,
        AttributeError,
    ) as error:
        raise ValueError(
            f"{path} is damaged, or holds more than an autoencoder's tensors"
        ) from error
    except ValueError as error:
        raise ValueError(f"cannot open the autoencoder {path}: {error}") from error
    raise ValueError(
        f"{path} is damaged, or is no autoencoder of gevit, SAELens, sparsify or Discover-then-Name"
    )


def write_saelens(folder: Path, state: State, settings: Settings) -> None:
    tensors = dict(zip(SAELENS, (state[name].float() for name in OURS), strict=True))
    d_sae, d_in = tensors["W_enc"].shape
    tensors["W_enc"] = tensors["W_enc"].T.contiguous()
    if settings["kind"] == "jumprelu":
        tensors["threshold"] = state["threshold"].float()
    config = {
        "architecture": next(a for a, kind in ARCHITECTURES.items() if kind == settings["kind"]),
        "d_in": d_in,
        "d_sae": d_sae,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": True,
        "normalize_activations": "none",
        "metadata": {"sae_lens_version": "6.0.0"},  # the layout of this config
    }
    if "k" in settings:
        config["k"] = settings["k"]
    with atomic_file(folder / SAELENS_FILE) as file:
        file.write(safetensors.torch.save(tensors))
    write_json(folder / CONFIG, config)


def _saelens(tensors: State, config: Settings) -> tuple[State, Settings]:
    # Before version 6, top-k was an activation function of the standard architecture.
    activation = "activation_fn_str" if "activation_fn_str" in config else "activation_fn"
    _require(config, architecture=[*ARCHITECTURES], **{activation: ["relu", "topk"]})
    _require(config, normalize_activations=["none", False, None], reshape_activations=["none"])
    architecture = (
        "topk" if config.get(activation) == "topk" else config.get("architecture", "standard")
    )
    settings: Settings = {"kind": ARCHITECTURES[architecture]}
    if architecture == "topk":
        settings["k"] = config.get("k") or config["activation_fn_kwargs"]["k"]
    extra = {"threshold": tensors.pop("threshold")} if architecture == "jumprelu" else {}
    state = _renamed(tensors, SAELENS) | extra
    state["encoder_weight"] = state["encoder_weight"].T
    if not config.get("apply_b_dec_to_input", True):
        state["encoder_bias"] += state["encoder_weight"] @ state["decoder_bias"]
    if config.get("rescale_acts_by_decoder_norm") and architecture == "topk":
        lengths = state["decoder_weight"].norm(dim=1, keepdim=True)
        state["encoder_weight"] *= lengths
        state["encoder_bias"] *= lengths[:, 0]
        state["decoder_weight"] /= lengths.where(lengths > 0, 1)
    return state, settings


def _sparsify(tensors: State, config: Settings) -> tuple[State, Settings]:
    _require(
        config, activation=["topk"], skip_connection=[False], transcode=[False], signed=[False]
    )
    return _renamed(tensors, SPARSIFY), {"kind": "topk", "k": config["k"]}


def _discover_then_name(saved: State) -> tuple[State, Settings]:
    tensors = {name: t for name, t in saved.items() if not name.endswith("._bias_reference")}
    state = _renamed(tensors, DISCOVER_THEN_NAME)
    if state["encoder_weight"].dim() == 3:
        if (components := len(state["encoder_weight"])) != 1:
            raise ValueError(f"it has {components} components, and only 1 is supported")
        state = {name: tensor[0] for name, tensor in state.items()}
    return state | {"decoder_weight": state["decoder_weight"].T}, {"kind": "relu"}


def _renamed(tensors: State, names: tuple[str, ...]) -> State:
    state = {ours: tensors[name].float().clone() for ours, name in zip(OURS, names, strict=True)}
    if others := sorted(tensors.keys() - names):
        raise ValueError(f"its tensor {others[0]} is not supported")
    return state


def _require(config: Settings, **allowed: list[Any]) -> None:
    for option, values in allowed.items():
        if option in config and config[option] not in values:
            raise ValueError(f"its option {option}={config[option]!r} is not supported")
