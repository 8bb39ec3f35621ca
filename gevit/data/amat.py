"""The official rotated MNIST (Larochelle et al., 2007), as text files or their zip."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import torch

from gevit.data.digits import GENERATED, digit_splits
from gevit.data.finding import find_file, need_file
from gevit.data.splits import Examples, Request, Splits

ARCHIVE = "mnist_rotation_new.zip"
FILES = [f"mnist_all_rotation_normalized_float_{part}.amat" for part in ("train_valid", "test")]
SIDE = 28


def official_rotated_mnist(folder: Path, request: Request) -> Splits:
    first, test = (_read(folder, name) for name in FILES)
    cut = len(first) - max(len(first) // 6, 1)  # 10,000 and 2,000
    name = "rotated MNIST"
    if {"mnist", "digits", GENERATED} & set(request.trained_on):
        name += ", whose digits this model may have seen at other angles"
    return digit_splits(name, "rotmnist", first[:cut], first[cut:], test)


def _read(folder: Path, name: str) -> Examples:
    path = find_file(folder, name) or find_file(folder, ARCHIVE) or need_file(folder, name)
    try:
        with io.TextIOWrapper(_open(path, name), "utf-8-sig") as text:
            rows = np.stack(list(_rows(text)))
    except (
        ValueError,
        KeyError,
        EOFError,
        zipfile.BadZipFile,
        gzip.BadGzipFile,
        zlib.error,
    ) as error:
        raise ValueError(f"cannot read {name} from {path}: {error}") from error
    table = torch.from_numpy(rows)
    # The pixels are stored column by column.
    return Examples(table[:, :-1].view(-1, 1, SIDE, SIDE).mT.contiguous(), table[:, -1])


def _open(path: Path, name: str) -> IO[bytes]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = {Path(member).name.lower(): member for member in archive.namelist()}
            return archive.open(members[name])
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def _rows(text: IO[str]) -> Iterator[np.ndarray]:
    """Each line's pixels as bytes, and its label. Titles above the first are passed over."""
    separators, started = str.maketrans(',;"', "   "), False
    for number, line in enumerate(text, 1):
        if not (line := line.translate(separators).strip()):
            continue
        started = started or _is_data(line)
        if not started:
            continue
        try:
            row = np.loadtxt([line], np.float32, ndmin=1)
        except ValueError as error:
            raise ValueError(f"line {number} holds something that is not a number") from error
        if (
            len(row) != SIDE**2 + 1
            or row[-1] not in range(10)
            or not (abs(row[:-1] - 0.5) < 0.501).all()
        ):
            raise ValueError(f"line {number} is not {SIDE**2} pixels from 0 to 1 and a digit")
        row[:-1] *= 255
        yield row.round().astype(np.uint8)
    if not started:
        raise ValueError("it has no rows of numbers")


def _is_data(line: str) -> bool:
    numbers = sum(bool(re.fullmatch(r"[-+.\deE]+", word)) for word in line.split())
    return numbers > max(len(line.split()) // 2, 3)
