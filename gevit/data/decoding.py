"""One image file's pixels. Pillow reads 8-bit files; it truncates or misreads many deeper ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
PNG_START, PNG_DEPTH = b"\x89PNG", 24  # and where its bits per sample are
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = range(3)  # TIFF's photometric interpretations
ASSOCIATED_ALPHA = 1  # TIFF's name for an alpha that the colours are already multiplied by
# For each EXIF orientation: whether to mirror, and then how many anticlockwise quarter turns.
ORIENTATIONS = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}


class Header(NamedTuple):
    channels: int  # 1 or 3
    side: int  # the shorter
    is_deep: bool


def read_header(path: Path) -> Header:
    with _opened(path) as file:
        if page := _deep_tiff_page(file):
            return Header(
                3 if page.samplesperpixel > 2 else 1, min(page.imagelength, page.imagewidth), True
            )
        is_deep, image = _is_deep_png(file), Image.open(file)
        return Header(1 if _is_grey(image) else 3, min(image.size), is_deep)


def read_image(path: Path) -> Tensor:
    """[1 or 3, H, W], the way up that its EXIF says, and on white where it is transparent.

    It is uint8, or float32 for a deeper file: integers are scaled to at most 1, floats are kept.
    """
    with _opened(path) as file:
        if page := _deep_tiff_page(file):
            pixels = _tiff_pixels(page)
        elif _is_deep_png(file):
            from imagecodecs import png_decode

            samples = np.atleast_3d(png_decode(file.read()))
            orientation = Image.open(file).getexif().get(ExifTags.Base.Orientation)
            pixels = _upright(_on_white(_scaled(samples)), orientation)
        else:
            pixels = _pillow_pixels(ImageOps.exif_transpose(Image.open(file)))
    return torch.from_numpy(pixels).permute(2, 0, 1)


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        # Given a path, Pillow maps the file, and then scrambles a TIFF that is to be turned.
        with path.open("rb") as file:
            yield file
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"cannot read the image {path}: it is of no known format") from error
    except Exception as error:  # each decoder has errors of its own
        raise ValueError(f"cannot read the image {path}: {error}") from error


def _start(file: IO[bytes], count: int) -> bytes:
    start = file.read(count)
    file.seek(0)
    return start


def _is_deep_png(file: IO[bytes]) -> bool:
    start = _start(file, PNG_DEPTH + 1)
    return start.startswith(PNG_START) and start[PNG_DEPTH:] == bytes([16])


def _deep_tiff_page(file: IO[bytes]) -> Any:
    if _start(file, 4) not in TIFF_STARTS:
        return None
    from tifffile import TiffFile

    first, *others = TiffFile(file).pages
    file.seek(0)
    if any(not page.is_reduced for page in others) or first.imagedepth > 1:  # type: ignore[union-attr]
        raise ValueError("it is a stack of pages; save each as a file of its own")
    return first if first.dtype is not None and first.dtype.itemsize > 1 else None


def _tiff_pixels(page: Any) -> np.ndarray:
    colours = 3 if page.samplesperpixel > 2 else 1
    has_alpha = page.samplesperpixel == colours + 1 and any(page.extrasamples)
    if page.photometric > RGB or page.samplesperpixel != colours + has_alpha:
        raise ValueError(f"its {page.samplesperpixel} channels are neither grey nor RGB")
    samples = page.asarray()
    pixels = _scaled(
        np.moveaxis(samples, page.axes.index("S"), 2) if "S" in page.axes else samples[..., None]
    )
    if page.photometric == WHITE_IS_ZERO:
        pixels[..., :colours] = 1 - pixels[..., :colours]
    pixels = _on_white(pixels, is_premultiplied=ASSOCIATED_ALPHA in page.extrasamples)
    return _upright(pixels, page.tags.valueof("Orientation"))


def _pillow_pixels(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):  # a 16-bit PGM
        return _scaled(np.array(image).astype(np.uint16))[..., None]
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode)))


def _is_grey(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def _scaled(samples: np.ndarray) -> np.ndarray:
    pixels = samples.astype(np.float32)
    if not np.isfinite(pixels).all():
        raise ValueError("it holds NaN or infinity")
    return pixels if samples.dtype.kind == "f" else pixels / np.iinfo(samples.dtype).max


def _on_white(pixels: np.ndarray, is_premultiplied: bool = False) -> np.ndarray:
    if pixels.shape[2] in (1, 3):  # no alpha
        return pixels
    colours, alpha = pixels[..., :-1], pixels[..., -1:]
    return (colours if is_premultiplied else colours * alpha) + (1 - alpha)


def _upright(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    mirror, turns = ORIENTATIONS.get(orientation or 1, (0, 0))
    return np.rot90(pixels[:, ::-1] if mirror else pixels, turns).copy()
