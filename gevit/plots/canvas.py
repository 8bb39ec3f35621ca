"""What the plots share."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from gevit.data.transforms import as_floats
from gevit.files import atomic_file
from gevit.groups import Group

CELL = 1.1  # inches


def picture_grid(title: str, rows: list[str], columns: list[str]) -> tuple[Figure, Any]:
    size = max(CELL * len(columns) + 1.6, 6), CELL * len(rows) + 1
    figure = Figure(figsize=size, layout="compressed")
    figure.suptitle(title, size=11)
    cells = figure.subplots(len(rows), len(columns), squeeze=False)
    for cell in cells.flat:
        cell.set(xticks=[], yticks=[])
    for cell, name in zip(cells[0], columns, strict=True):
        cell.set_title(name, size=9)
    for cell, name in zip(cells[:, 0], rows, strict=True):
        cell.set_ylabel(name, size=9)
    return figure, cells


def show_image(axes: Any, image: Tensor) -> None:
    """[1 or 3, H, W], stretched to its own range."""
    pixels = as_floats(image).cpu() - as_floats(image).min().cpu()
    axes.imshow((pixels / pixels.max().clamp(min=1e-12)).expand(3, -1, -1).permute(1, 2, 0).numpy())
    axes.set(xticks=[], yticks=[])


def element_name(group: Group, element: int) -> str:
    mirror, turn = divmod(element, group.rotations)
    return f"{'mirror, ' * mirror}{360 * turn / group.rotations:.4g}°"


def as_text(text: str) -> str:
    """Matplotlib would read $...$ as a formula."""
    return text.replace("$", r"\$")


def save_figure(figure: Figure, path: Path, **options: Any) -> None:
    with atomic_file(path) as file:
        figure.savefig(file, format=path.suffix.removeprefix("."), dpi=120, **options)
