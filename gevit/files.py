"""Writing files so that a crash or a full disk never leaves half of one, and reading them back."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

PARTIAL = ".partial"
FORMULA = re.compile(r"'*\s*[=+@-]")


@contextmanager
def atomic_file(path: Path, mode: str = "b", **options: Any) -> Iterator[IO[Any]]:
    """A new file, which takes the place of `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid4().hex}{PARTIAL}")
    try:
        with partial.open("x" + mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # as on a full disk
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def remove_partial(folder: Path, name: str = "*") -> None:
    """Delete the writes that a kill cut short. Hold the lock, or another process may lose one."""
    for path in folder.glob(f".{name}.*{PARTIAL}"):
        path.unlink()


def locked(path: Path, refusal: str) -> AbstractContextManager[Any]:
    """The system lifts the lock if the process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(path).acquire(blocking=False)
    except Timeout as error:
        raise FileExistsError(refusal) from error


def write_json(path: Path, content: Any) -> None:
    with atomic_file(path, "t", encoding="utf-8") as file:
        json.dump(content, file, indent=2)


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    with atomic_file(path, "t", encoding="utf-8", errors="surrogateescape", newline="") as file:
        csv.writer(file).writerows(map(_as_text, row) for row in rows)


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    """A cell as it was before `write_csv`."""
    return cell.removeprefix("'") if FORMULA.match(cell) else cell


def write_tensors(
    path: Path, tensors: dict[str, Tensor], kind: str, version: int, header: dict[str, Any]
) -> None:
    """Safetensors, with `header` and the format's version as JSON under the metadata key `kind`."""
    metadata = {kind: json.dumps({"format_version": version} | header)}
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    with atomic_file(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def read_tensors(
    path: Path, kind: str, version: int, description: str
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if path.is_dir():  # safetensors would say "No such device"
        raise IsADirectoryError(f"{path} is a folder, not the file of {description}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            ours = [name for name, text in metadata.items() if text.startswith('{"format_version"')]
            if ours and kind not in ours:
                raise ValueError(f"{path} is a file of the kind {ours[0]!r}, not {description}")
            header = json.loads(metadata[kind])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(f"{path} is damaged, or is not {description} that gevit saved") from error
    check_version(path, header.pop("format_version"), version)
    return tensors, header


def holds(path: Path, kind: str) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return kind in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def check_version(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise ValueError(
            f"{path} has format {found}, and this gevit reads formats up to {newest}: upgrade gevit"
        )
