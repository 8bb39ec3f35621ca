"""Position embeddings, attention and feature maps."""

from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from gevit.equivariance import evaluating, trace
from gevit.groups import Group
from gevit.layers.attention import LocalAttention
from gevit.models import Classifier
from gevit.plots.canvas import element_name, picture_grid, show_image
from gevit.training.evaluation import model_inputs
from gevit_kernels.attention import reference

SHOWN_CHANNELS = 6


@torch.no_grad()
def plot_positions(model: Classifier, layer: int = 0) -> Figure:
    """The spatial embeddings of one attention layer, as each output element sees them."""
    name, attention = _attention_layer(model, layer)
    rows = attention.row_embedding(attention.row_coordinates)
    columns = attention.col_embedding(attention.col_coordinates)
    shown = min(rows.shape[1], SHOWN_CHANNELS // 2)
    if not shown:
        raise ValueError(f"the heads of {name} are too narrow to have position embeddings")
    slots = attention.window_slots
    table = torch.cat([rows[slots[0]][..., :shown], columns[slots[1] - len(rows)][..., :shown]], -1)
    labels = [f"{axis} {channel}" for axis in ("row", "column") for channel in range(shown)]
    title = f"Position embeddings over the window\n{name}"
    figure, cells = picture_grid(title, labels, _element_names(Group(attention.group)))
    for row, maps in zip(cells, table.permute(3, 0, 1, 2).cpu(), strict=True):
        _show_maps(row, maps, "coolwarm")
    return figure


@torch.no_grad()
def attention_weights(attention: LocalAttention, maps: Tensor, pixel: tuple[int, int]) -> Tensor:
    """[heads, V, K, K]: where `pixel` of the first of `maps` looks, summed over the keys' elements
    and averaged over the queries'."""
    (y, x), radius = pixel, attention.window_slots.shape[-1] // 2
    top, left = max(y - radius, 0), max(x - radius, 0)
    qkv, embeddings, _ = attention.operands(
        maps[:1, ..., top : y + radius + 1, left : x + radius + 1]
    )
    tables, scale = (attention.window_slots, attention.group_slots), attention.in_channels**-0.5
    heads = [
        reference.probabilities(qkv[:, :, :, [head]], embeddings[[head]], *tables, scale)[
            0, 0, y - top, x - left
        ].clone()
        for head in range(attention.num_heads)
    ]
    return torch.stack(heads).sum(3).mean(2).unflatten(2, (2 * radius + 1, -1))


@torch.no_grad()
def plot_attention(
    model: Classifier, image: Tensor, layer: int = 0, pixel: tuple[int, int] | None = None
) -> Figure:
    """One pixel's attention by head and element. `pixel` is its row and column in the layer's maps,
    by default the centre."""
    name, attention = _attention_layer(model, layer)
    inputs: list[Tensor] = []
    with (
        attention.register_forward_pre_hook(lambda _, given: inputs.extend(given)),
        evaluating(model),
    ):
        model(model_inputs(model, image[None]))
    height, width = inputs[0].shape[-2:]
    y, x = pixel or (height // 2, width // 2)
    if not (0 <= y < height and 0 <= x < width):
        raise ValueError(f"the pixel ({y}, {x}) lies outside the {height}x{width} maps of {name}")
    weights = attention_weights(attention, inputs[0], (y, x)).cpu()

    title = f"Where the pixel ({y}, {x}) looks in its window\n{name}"
    heads = [f"head {head}" for head in range(len(weights))]
    figure, cells = picture_grid(
        title, heads, [*_element_names(Group(attention.group)), "layer's input"]
    )
    for row, maps in zip(cells, weights, strict=True):
        _show_maps(row[:-1], maps, "magma", lowest=0.0)
    for cell in cells[1:, -1]:
        cell.set_visible(False)
    planes = inputs[0][0].flatten(0, -3)
    show_image(cells[0, -1], planes if len(planes) in (1, 3) else planes.std(0, keepdim=True))
    cells[0, -1].plot(x, y, "r+")
    return figure


@torch.no_grad()
def plot_features(model: Classifier, image: Tensor, layer: int = 0, channel: int = 0) -> Figure:
    """One channel of the maps of a convolution or attention layer, for each quarter turn and mirror
    of the image: the maps move with it, and change places."""
    layers = [n for n, module in model.named_modules() if hasattr(module, "lifts")]
    name = _pick(layers, layer, "convolution or attention")
    group, inputs = Group(model.config.group), model_inputs(model, image[None])
    elements = group.grid_elements()
    title = f"Channel {channel} under the group {group}\n{name}"
    rows = [element_name(group, element) for element in elements]
    figure, cells = picture_grid(title, rows, ["input", *_element_names(group)])
    for row, element in zip(cells, elements, strict=True):
        moved = group.transform(inputs, element)
        maps = next(out for key, out in trace(model, moved).items() if key[0] == name)[0].cpu()
        if not 0 <= channel < len(maps):
            raise ValueError(f"{name} has {len(maps)} channels, so there is no channel {channel}")
        show_image(row[0], moved[0])
        _show_maps(row[1:], maps[channel], "viridis")
    return figure


def _attention_layer(model: Classifier, layer: int) -> tuple[str, LocalAttention]:
    layers = [
        (n, module) for n, module in model.named_modules() if isinstance(module, LocalAttention)
    ]
    return _pick(layers, layer, "group attention")


def _pick(layers: list[Any], index: int, kind: str) -> Any:
    if not -len(layers) <= index < len(layers):
        raise ValueError(f"the model has {len(layers)} {kind} layers, so there is no layer {index}")
    return layers[index]


def _element_names(group: Group) -> list[str]:
    return [element_name(group, element) for element in range(group.size)]


def _show_maps(cells: Any, maps: Tensor, colours: str, lowest: float | None = None) -> None:
    """On one scale."""
    limits = {"vmin": float(maps.min()) if lowest is None else lowest, "vmax": float(maps.max())}
    for cell, values in zip(cells, maps, strict=True):
        cell.imshow(values.numpy(), cmap=colours, **limits)
