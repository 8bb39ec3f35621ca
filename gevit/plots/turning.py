"""Predictions as the input turns."""

import torch
from matplotlib.figure import Figure
from torch import Tensor

from gevit.data.transforms import as_floats, rotate, to_shape
from gevit.equivariance import evaluating
from gevit.models import Classifier
from gevit.plots.canvas import as_text, show_image
from gevit.training.evaluation import logits_for

STEP, THUMBNAIL_STEP = 5, 45  # degrees
SHOWN_CLASSES = 3  # beside those that win at some angle


def plot_turning(models: dict[str, Classifier], image: Tensor) -> Figure:
    """A panel for each of `models`, by title: its likeliest classes for `image` [C, H, W]."""
    degrees = torch.arange(0, 361, STEP)
    figure = Figure(figsize=(9, 1.1 + 2.4 * len(models)), layout="constrained")
    panels = figure.subplots(1 + len(models), sharex=True, height_ratios=[1, *[2.6] * len(models)])
    colours: dict[str, str] = {}
    for panel, (title, model) in zip(panels[1:], models.items(), strict=True):
        square = as_floats(to_shape(image[None], len(image), model.config.image_size))
        views = rotate(square.expand(len(degrees), -1, -1, -1), degrees.deg2rad())
        with evaluating(model):
            chances = (
                torch.cat([logits_for(model, part) for part in views.split(8)]).softmax(1).cpu()
            )
        shown = (
            torch.cat([chances.amax(0).argsort()[-SHOWN_CLASSES:], chances.argmax(1)])
            .unique()
            .tolist()
        )
        names = [as_text(model.class_names[label]) for label in shown]
        for label, name in zip(shown, names, strict=True):
            panel.plot(degrees, chances[:, label], colours.setdefault(name, f"C{len(colours)}"))
        panel.legend(
            panel.lines,
            names,
            title="class",
            ncols=1 + len(names) // 7,
            loc="center left",
            bbox_to_anchor=(1, 0.5),
        )
        panel.set(title=as_text(title), ylabel="probability", ylim=(-0.03, 1.03))

    panels[0].set_axis_off()
    for angle in range(0, 361, THUMBNAIL_STEP):
        place = panels[0].inset_axes(
            (angle - 20, 0, 40, 1), transform=panels[0].get_xaxis_transform()
        )
        show_image(place, views[angle // STEP])
    panels[-1].set(xlabel="turn, in degrees", xticks=range(0, 361, THUMBNAIL_STEP), xlim=(-22, 382))
    return figure
