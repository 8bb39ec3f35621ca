"""PatchCamelyon (Veeling et al., 2018), from its HDF5 files."""

import gzip
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gevit.data.finding import need_file
from gevit.data.splits import Examples, Request, Splits, numbered_classes
from gevit.data.statistics import PCAM
from gevit.extras import require
from gevit.files import atomic_file

FILE = "camelyonpatch_level_2_split_{}_{}.h5"


@dataclass(frozen=True)
class Patches:
    """Reads just the rows that are asked for. It holds no open file, so workers can share it."""

    path: Path

    def __getitem__(self, rows: Tensor) -> Tensor:
        with _array(self.path, "x") as patches:
            images = np.empty((len(rows), *patches.shape[1:]), np.uint8)
            for place, row in enumerate(rows.tolist()):  # h5py is far slower with a list of rows
                images[place] = patches[row]
        return torch.from_numpy(images).permute(0, 3, 1, 2)


def patch_camelyon(folder: Path, _: Request) -> Splits:
    train, validation, test = (_read(folder, split) for split in ("train", "valid", "test"))
    classes = numbered_classes(train, validation, test)
    parts = train, validation, test, classes
    return Splits("PatchCamelyon", ("pcam",), *parts, **PCAM, augment=("flip", "shift"))


def _read(folder: Path, split: str) -> Examples:
    images, labels = (_unpacked(need_file(folder, FILE.format(split, key))) for key in "xy")
    with _array(images, "x") as x, _array(labels, "y") as y:
        if x.ndim != 4 or x.shape[3] != 3 or x.dtype != np.uint8 or not 0 < len(x) == y.size:
            raise ValueError(
                f"{images} must hold uint8 images [N, height, width, 3] for the {y.size} labels in "
                f"{labels.name}, not {x.dtype} {list(x.shape)}"
            )
        return Examples(Patches(images), torch.from_numpy(y[:].astype(np.int64)).flatten())


@contextmanager
def _array(path: Path, key: str) -> Iterator[Any]:
    h5py = require("h5py", "pcam")
    try:
        with h5py.File(path, "r") as file:
            yield file[key]
    except (OSError, KeyError) as error:
        raise ValueError(f"{path} is damaged, or has no array {key!r}: {error}") from error


def _unpacked(path: Path) -> Path:
    """Rows cannot be picked out of a gzipped file, so it is unpacked beside itself, once."""
    if path.suffix.lower() != ".gz":
        return path
    try:
        with gzip.open(path) as packed, atomic_file(path.with_suffix("")) as file:
            shutil.copyfileobj(packed, file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    return path.with_suffix("")
