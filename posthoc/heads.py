"""Finding a model's head, and the width of its features."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from gevit.models import Classifier

HEAD_NAMES = "mlp_head", "classifier", "fc", "heads", "head"
WIDTHS = "out_features", "out_channels", "num_features", "normalized_shape"
Source = Literal["given", "named", "guessed", "absent", "unknown"]


@dataclass(frozen=True)
class Head:
    """Where the head is, by its dotted name, and how sure that is. A model has none if it is
    `absent` by its library's own account, or `unknown` for want of a linear layer."""

    name: str | None
    source: Source


def find_head(model: nn.Module, head: str | nn.Module | Literal[False] | None) -> Head:
    names = {module: name for name, module in model.named_modules()}
    if head is False:
        return Head(None, "absent")
    if head is not None:
        name = head if isinstance(head, str) else names.get(head)
        if not name or name not in names.values():
            children = ", ".join(name for name, _ in model.named_children())
            raise ValueError(f"head={head!r} is not inside the model, whose parts are: {children}")
        return Head(name, "given")

    found = _conventional_head(model)
    is_bare_transformer = found is None and getattr(model, "base_model", None) is model
    if is_bare_transformer or (found is not None and not list(found.parameters())):
        return Head(None, "absent")
    if found is not None:
        return Head(names[found], "named")
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return Head(names[linears[-1]], "guessed") if linears else Head(None, "unknown")


def _conventional_head(model: Any) -> nn.Module | None:
    """The last linear layer of what torchvision, timm, transformers or gevit call the head."""
    if isinstance(model, Classifier):
        return model.head
    found = model.get_classifier() if hasattr(model, "get_classifier") else None
    for name in HEAD_NAMES:
        if not isinstance(found, nn.Module):
            found = getattr(model, name, None)
    if not isinstance(found, nn.Module):
        return None
    if isinstance(found, nn.Sequential) and len(found) and isinstance(found[-1], nn.Identity):
        return found[-1]  # its last layer was taken off, to make a backbone
    if found is getattr(model, "mlp_head", None):  # its norm belongs to it
        return found
    return next((m for m in reversed(list(found.modules())) if isinstance(m, nn.Linear)), found)


def feature_width(model: Any, head: Head) -> int | None:
    """A guess, which the first call checks."""
    if isinstance(model, Classifier) and hasattr(model.config, "group"):
        return model.config.num_classes  # its head works on maps, so its logits stand in
    if hasattr(model, "head_dist"):  # so do those of timm's models with two heads
        return model.num_classes or model.num_features
    if head.name is not None:
        whole = model.get_submodule(head.name)
        for module in whole.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                # A convolution inside the head works on maps, as SqueezeNet's does.
                takes_maps = isinstance(module, nn.Conv2d) and module is not whole
                return module.weight.shape[0 if takes_maps else 1]
    config = getattr(model, "config", None)
    for owner, name in (
        (model, "head_hidden_size"),
        (model, "num_features"),
        (config, "hidden_size"),
    ):
        if isinstance(width := getattr(owner, name, None), int):
            return width
    for module in reversed(list(model.modules())):
        for name in WIDTHS:
            if width := getattr(module, name, None):
                return width if isinstance(width, int) else width[-1]
    return None
