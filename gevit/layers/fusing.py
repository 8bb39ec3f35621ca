"""Swaps the published attention layers inside an existing model for fused ones."""

import warnings
from typing import Any

import torch
from torch import nn

from gevit.groups import Group
from gevit.layers.attention import FusedGroupAttention, FusedLiftingAttention, LocalAttention
from gevit.layers.positions import warn_not_equivariant

# By name, since the published code is a repository that users copy, not a package.
_REPLACEMENTS: dict[str, type[LocalAttention]] = {
    "GroupLocalSelfAttention": FusedGroupAttention,
    "LiftLocalSelfAttention": FusedLiftingAttention,
}


def fuse(model: nn.Module, *, backend: str = "auto") -> nn.Module:
    """Replace each `GroupLocalSelfAttention` and `LiftLocalSelfAttention` in `model`; return it.

    The fused layers hold the very same parameters, so an optimiser made earlier keeps working.
    If `model` is itself such a layer, its replacement is returned.
    """
    fused = {
        layer: _replacement(layer, backend)
        for layer in model.modules()
        if type(layer).__name__ in _REPLACEMENTS
    }
    if not fused and not any(isinstance(layer, LocalAttention) for layer in model.modules()):
        warnings.warn(f"fuse found no {' or '.join(_REPLACEMENTS)} to replace", stacklevel=2)
    for layer in fused.values():
        if not layer.has_equivariant_tables():
            warn_not_equivariant(Group(layer.group))
            break
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if name and layer in fused:
            model.set_submodule(name, fused[layer])
    return fused.get(model, model)


def _replacement(published: Any, backend: str) -> LocalAttention:
    kind = _REPLACEMENTS[type(published).__name__]
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):  # keep the user's random stream
        layer = kind(
            published.group,
            published.in_channels,
            published.mid_channels,
            published.out_channels,
            published.num_heads,
            published.patch_size,
            backend=backend,
        )
    state = published.state_dict(keep_vars=True)
    expected = {name: tensor.shape for name, tensor in layer.state_dict().items()}
    if different := expected.items() ^ {(name, tensor.shape) for name, tensor in state.items()}:
        names = ", ".join(sorted({name for name, _ in different}))
        raise ValueError(
            f"cannot fuse a {type(published).__name__} that differs from the published one in: "
            + names
        )
    for name, tensor in state.items():
        owner, _, attribute = name.rpartition(".")
        setattr(layer.get_submodule(owner), attribute, tensor)
    layer.index_tables()
    layer.train(published.training)
    setattr(layer, kind.dropout_name, getattr(published, kind.dropout_name))
    return layer
