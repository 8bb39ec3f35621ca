"""Pictures of the aggregators at work."""

import torch
from matplotlib.figure import Figure
from torch import Tensor

from gevit.plots.canvas import as_text, element_name, show_image
from gevit.training.evaluation import model_inputs
from posthoc.aggregators import Attention, Weighted
from posthoc.comparison import Comparison
from posthoc.finetuning import Wrapped
from posthoc.views import make_view

SHOWN_CLASSES = 10


@torch.no_grad()
def plot_probabilities(model: Wrapped, image: Tensor) -> Figure:
    """Each aggregator's class probabilities for `image` [C, H, W]."""
    comparison = Comparison(model)
    chances = {
        name: row[0].softmax(0).cpu() for name, row in comparison.logits(image[None]).items()
    }
    table = torch.stack(list(chances.values()))
    shown = table.amax(0).argsort(descending=True)[:SHOWN_CLASSES].sort().values.tolist()
    figure = Figure(figsize=(10, 5), layout="constrained")
    picture, axes = figure.subplots(1, 2, width_ratios=[1, 4])
    show_image(picture, image)
    axes.imshow(table[:, shown].numpy(), cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for y, row in enumerate(table[:, shown].tolist()):
        for x, chance in enumerate(row):
            axes.text(
                x, y, f"{chance:.2f}", ha="center", va="center", c="w" if chance > 0.5 else "k"
            )
    names = [as_text(model.class_names[label][:24]) for label in shown]
    rotation, alignment = (30, "right") if max(map(len, names)) > 4 else (0, "center")
    axes.set_xticks(range(len(shown)), names, rotation=rotation, ha=alignment)
    rows = [f"{name} (untrained)" if name in comparison.untrained else name for name in chances]
    axes.set_yticks(range(len(rows)), rows)
    axes.set(title=f"Class probabilities under {model.invariant.group}", xlabel="class")
    return figure


@torch.no_grad()
def plot_weights(model: Wrapped, image: Tensor) -> Figure:
    """The weight of each view as `image` [C, H, W] turns, averaged over the heads."""
    invariant = model.eval().invariant
    if not isinstance(invariant.aggregator, Attention | Weighted):
        raise ValueError(
            f"aggregate={invariant.aggregate!r} has no weights; attention and weighted do"
        )
    group, inputs = invariant.group, model_inputs(model, image[None])
    turned = torch.cat([make_view(inputs, group, element) for element in range(group.size)])
    weights = invariant.aggregator.weights(invariant.views(turned).features.flatten(2)).mean(1)

    figure = Figure(figsize=(3 + 0.45 * group.size, 1.8 + 0.45 * group.size), layout="constrained")
    pictures, axes = figure.subplots(1, 2, sharey=True, width_ratios=[1, group.size])
    figure.colorbar(
        axes.imshow(weights.float().cpu().numpy(), cmap="magma", vmin=0, aspect="auto"),
        label="weight",
    )
    names = [element_name(group, element) for element in range(group.size)]
    axes.set_xticks(range(group.size), names, rotation=90)
    axes.set(title=f"The {invariant.aggregate} aggregator's weights", xlabel="view of that input")
    pictures.set(xticks=[], ylabel="the input's turn", frame_on=False)
    pictures.set_yticks(range(group.size), names)
    for row, view in enumerate(turned):
        show_image(
            pictures.inset_axes((0, row - 0.48, 1, 0.96), transform=pictures.get_yaxis_transform()),
            view,
        )
    return figure
