"""Many image files."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from gevit.data.decoding import read_image
from gevit.data.finding import is_stray
from gevit.data.transforms import as_floats, to_shape

SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
Result = TypeVar("Result")


@dataclass(frozen=True)
class ImageFiles:
    """Decodes the rows that are asked for."""

    paths: Sequence[Path]
    channels: int
    side: int

    def __getitem__(self, rows: Tensor) -> Tensor:
        return stack(on_threads(self.read, [self.paths[row] for row in rows.tolist()]))

    def read(self, path: Path) -> Tensor:
        return to_shape(read_image(path)[None], self.channels, self.side)[0]


def stack(images: Sequence[Tensor]) -> Tensor:
    """As floats if any of them is."""
    if all(image.dtype == torch.uint8 for image in images):
        return torch.stack(list(images))
    stacked = torch.empty(len(images), *images[0].shape)
    for place, image in zip(stacked, images, strict=True):
        place.copy_(as_floats(image))
    return stacked


def on_threads(function: Callable[[Path], Result], paths: Sequence[Path]) -> list[Result]:
    """Pillow and torch release the interpreter's lock while they work."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, paths))


def image_paths(folder: Path, suffixes: set[str] = SUFFIXES) -> list[Path]:
    """At any depth, in a fixed order, and each once however many links lead to it."""
    paths: list[Path] = []
    seen = {str(place) for place in (folder.resolve(), *folder.resolve().parents)}

    def visit(parent: Path, real_parent: str) -> None:
        with os.scandir(parent) as entries:
            listed = sorted(entries, key=lambda entry: (entry.is_symlink(), entry.name))
        for entry in listed:
            real = (
                os.path.realpath(entry)
                if entry.is_symlink()
                else f"{real_parent}{os.sep}{entry.name}"
            )
            if is_stray(entry.name) or real in seen:
                continue
            seen.add(real)
            if entry.is_dir():
                visit(parent / entry.name, real)
            elif is_image(entry.name, suffixes):
                paths.append(parent / entry.name)

    visit(folder, str(folder.resolve()))
    return sorted(paths)


def is_image(name: str, suffixes: set[str] = SUFFIXES) -> bool:
    return not is_stray(name) and Path(name).suffix.lower() in suffixes
