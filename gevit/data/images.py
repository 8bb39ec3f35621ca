"""Image files."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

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
    is_bytes = all(image.dtype == torch.uint8 for image in images)
    return torch.stack([image if is_bytes else as_floats(image) for image in images])


def on_threads(function: Callable[[Path], Result], paths: Sequence[Path]) -> list[Result]:
    """Pillow and torch release the interpreter's lock while they work."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, paths))


def image_paths(folder: Path) -> list[Path]:
    """At any depth, in a fixed order."""

    def fail(error: OSError) -> None:
        raise error

    paths = []
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not is_stray(name)]
        paths += [Path(parent, name) for name in names if is_image(name)]
    return sorted(paths)


def is_image(name: str) -> bool:
    return not is_stray(name) and Path(name).suffix.lower() in SUFFIXES


def read_header(path: Path) -> tuple[int, int]:
    """The channels, 1 or 3, and the shorter side."""
    with _opened(path) as image:
        return 1 if _is_grey(image) else 3, min(image.size)


def read_image(path: Path) -> Tensor:
    """[1 or 3, H, W], the way up that its EXIF says, and on white where it is transparent.

    It is uint8, or float32 for a deeper file: 16 bits are scaled to 0 to 1, and floats are kept.
    """
    with _opened(path) as image:
        low_bytes = _low_bytes(path, image)
        image = ImageOps.exif_transpose(image)
        if image.mode == "F" or image.mode.startswith("I"):
            pixels = np.array(image, np.float32) / (1 if image.mode == "F" else 65535)
            if not np.isfinite(pixels).all():
                raise ValueError("it holds NaN or infinity")
        else:
            pixels = np.array(_opaque(image))
            if low_bytes is not None:
                pixels = (pixels.astype(np.float32) * 256 + low_bytes) / 65535
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with Image.open(path) as image:
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                raise ValueError("it is a stack of pages; save each as a file of its own")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error


def _is_grey(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def _opaque(image: Image.Image) -> Image.Image:
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _low_bytes(path: Path, image: Any) -> np.ndarray | None:
    """Pillow keeps only the high byte of 16-bit colour, which leaves a 12-bit camera 16 levels.
    Told the opposite byte order, it keeps the low one."""
    layouts = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]
    native = "RGB;16B" if sys.byteorder == "little" else "RGB;16L"
    opposites = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": native}
    if not layouts or layouts[0][0] not in opposites:
        return None
    with _opened(path) as again:
        again.tile = [
            tile._replace(args=(opposites[layout[0]], *layout[1:]))
            for tile, layout in zip(again.tile, layouts, strict=True)
        ]
        return np.array(ImageOps.exif_transpose(again))
