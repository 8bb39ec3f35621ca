"""Thumbnails, contact sheets and the plots of an evaluation."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor

from gevit.cli.common import printable
from gevit.data.decoding import read_image
from gevit.plots.canvas import as_text
from gevit_kernels.sizes import ceil_div
from sae import metrics
from sae.evaluation import Evaluation

SIDE = 224
MOST_TILES = 240
Tile = tuple[Path | None, str]  # an image, and its caption


def thumbnail(source: Path | Tensor) -> Image.Image:
    """Grey for a file that has gone or cannot be read. Deep images are stretched to their range."""
    try:
        pixels = read_image(source) if isinstance(source, Path) else source
    except ValueError:
        return Image.new("RGB", (SIDE, SIDE), "lightgrey")
    if pixels.is_floating_point():
        pixels = (
            255 * (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-12)
        ).byte()
    image = Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).numpy())
    image.thumbnail((SIDE, SIDE))
    return ImageOps.pad(image, (SIDE, SIDE), color="white")


def contact_sheet(title: str, tiles: Sequence[Tile], columns: int) -> Figure:
    """Of the first few hundred tiles."""
    if len(tiles) > MOST_TILES:
        title, tiles = f"{title} (the first {MOST_TILES} images)", tiles[:MOST_TILES]
    captions = [
        [
            part
            for line in printable(text).splitlines()
            for part in textwrap.wrap(line, 30, max_lines=2, placeholder="…")
        ]
        for _, text in tiles
    ]
    rows = max(ceil_div(len(tiles), columns), 1)
    height = 1.85 + 0.13 * max(map(len, captions), default=0)
    figure = Figure(figsize=(1.9 * columns, height * rows + 0.4))
    inches = figure.dpi_scale_trans
    figure.text(0.1, height * rows + 0.12, as_text(printable(title)), transform=inches, size=11)
    for place, ((path, _), lines) in enumerate(zip(tiles, captions, strict=True)):
        left, top = 1.9 * (place % columns) + 0.1, height * (rows - place // columns)
        if path is not None:
            box = np.array([left, top - 1.7, 1.7, 1.7]) / np.tile(figure.get_size_inches(), 2)
            axes = figure.add_axes(tuple(box))
            axes.imshow(thumbnail(path))
            axes.set_axis_off()
        figure.text(left, top - 1.74, as_text("\n".join(lines)), transform=inches, size=7, va="top")
    return figure


def plot_evaluation(evaluation: Evaluation) -> Figure:
    scores, correct, _ = pooled = evaluation.pooled
    curve, figure = metrics.precision_recall_curve(*pooled), Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(curve.recall, curve.precision, drawstyle="steps-pre")
    left.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02))
    left.set_title(f"Micro-AP {metrics.micro_ap(*pooled):.4f}")
    edges = np.linspace(scores.min() - 1e-6, scores.max() + 1e-6, 51)
    for label, chosen in ("Wrong pairs", scores[~correct]), ("Right pairs", scores[correct]):
        right.stairs(np.histogram(chosen, edges)[0], edges, fill=True, alpha=0.6, label=label)
    right.set(xlabel="Score", ylabel="Pairs", yscale="log", title="Scores")
    if (threshold := metrics.recall_at_precision(*pooled)[1]) is not None:
        right.axvline(threshold, color="black", linestyle=":", label="90% precision")
    right.legend()
    return figure
