"""Files of embeddings: this package's, and users' own."""

import pickle
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from gevit.extras import require
from gevit.files import atomic_file, holds, read_tensors, write_tensors
from gevit_kernels import SparseRows
from sae.codes import Origin, as_matrix
from sae.encoder_spec import EncoderSpec
from sae.names import pack_names, unpack_names

KIND, FORMAT_VERSION = "sae_embeddings", 1
VECTOR_KEYS = "vectors", "embeddings", "features"
NAME_KEYS = (
    "image_names",
    "image_paths",
    "names",
    "paths",
    "filenames",
    "file_names",
    "files",
    "ids",
)


@dataclass(frozen=True)
class Embeddings:
    """`embeddings[a:b]` reads those rows, as a float32 matrix. The rest stay on disk."""

    vectors: Any  # [N, D] or [N, 1, D]: a tensor, an array or an HDF5 dataset
    names: Sequence[str] | None = None
    encoder: EncoderSpec | None = None
    folder: Path | None = None  # which the names are relative to
    stamps: Tensor | None = None  # [N, 2]: each file's size and time when it was embedded
    file: Path | None = None  # which they were copied from
    edition: str = field(default_factory=lambda: uuid4().hex)  # tells whether an index is current

    def __post_init__(self) -> None:
        shape = list(self.vectors.shape)
        if len(shape) < 2 or not shape[-1] or any(size != 1 for size in shape[1:-1]):
            raise ValueError(f"embeddings must have the shape [rows, width], got {shape}")
        if _is_unreal(self.vectors):
            raise ValueError(f"embeddings must be dense real numbers, not {self.vectors.dtype}")
        if self.names is not None and len(self.names) != shape[0]:
            raise ValueError(f"there are {len(self.names):,} names for {shape[0]:,} embeddings")

    def __len__(self) -> int:
        return self.vectors.shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        block = self.vectors[rows]
        if not isinstance(block, Tensor):
            block = torch.from_numpy(np.array(block, np.float32))
        return block.detach().float().reshape(-1, self.width)

    @property
    def width(self) -> int:
        return self.vectors.shape[-1]

    @property
    def labels(self) -> Sequence[str]:
        """The names, or else the row numbers."""
        return list(map(str, range(len(self)))) if self.names is None else self.names

    @property
    def origin(self) -> Origin:
        return Origin(None if self.encoder is None else str(self.encoder))

    def save(self, path: Path) -> None:
        tensors = {"vectors": self[:], "names": pack_names(self.labels)}
        if self.stamps is not None:
            tensors["stamps"] = self.stamps
        header = {
            "encoder": self.encoder and asdict(self.encoder),
            "folder": self.folder and str(self.folder),
            "file": self.file and str(self.file),
            "edition": self.edition,
        }
        write_tensors(path, tensors, KIND, FORMAT_VERSION, header)

    def export_hdf5(self, path: Path) -> None:
        """As the Image Similarity Challenge's descriptors."""
        h5py = require("h5py", "search")
        if path.exists() and not (h5py.is_hdf5(path) and KIND in _attributes(path)):
            raise FileExistsError(f"{path} exists, and gevit did not write it")
        with atomic_file(path, "+b") as file, h5py.File(file, "w") as content:
            content.attrs[KIND] = FORMAT_VERSION
            content["vectors"] = self[:].numpy()
            content["image_names"] = np.array(
                [n.encode(errors="surrogateescape") for n in self.labels]
            )


def as_embeddings(source: Any) -> Embeddings:
    """What lies in a file stays there."""
    if isinstance(source, Embeddings):
        return source
    is_array = hasattr(source, "shape") and not hasattr(source, "tocsr")
    return Embeddings(
        source if is_array and not isinstance(source, SparseRows) else as_matrix(source).to_dense()
    )


def read_embeddings(path: str | Path) -> Embeddings:
    """From .npy, .safetensors, .h5 or .pt. No code in the file is run."""
    path = Path(path)
    if holds(path, KIND):
        tensors, header = read_tensors(path, KIND, FORMAT_VERSION, "embeddings")
        try:
            return Embeddings(
                tensors["vectors"],
                unpack_names(tensors["names"]),
                header["encoder"] and EncoderSpec(**header["encoder"]),
                header["folder"] and Path(header["folder"]),
                tensors.get("stamps"),
                header["file"] and Path(header["file"]),
                header["edition"],
            )
        except (KeyError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if path.suffix.lower() not in _READERS:
        raise ValueError(f"{path} is no file of embeddings: those end in {', '.join(_READERS)}")
    try:
        return _from_content(_READERS[path.suffix.lower()](path))
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is damaged, or holds more than tensors, lists and text, and so is not opened"
        ) from error
    except (
        ValueError,
        TypeError,
        LookupError,
        OSError,
        EOFError,
        RuntimeError,
        safetensors.SafetensorError,
    ) as error:
        raise ValueError(f"cannot read embeddings from {path}: {error}") from error


def _is_unreal(vectors: Any) -> bool:
    if isinstance(vectors, Tensor):
        return vectors.is_complex() or vectors.layout != torch.strided
    return np.dtype(getattr(vectors, "dtype", float)).kind not in "biuf"


def _from_content(content: Any) -> Embeddings:
    if hasattr(content, "shape"):
        return Embeddings(content)
    if not hasattr(content, "items"):
        raise ValueError(f"it holds a {type(content).__name__}, not a matrix or a dictionary")
    entries = {str(key).lower(): value for key, value in content.items()}
    matrices = [key for key, value in entries.items() if len(getattr(value, "shape", ())) > 1]
    matrices = [key for key in matrices if key in VECTOR_KEYS] or matrices
    if len(matrices) != 1:
        raise ValueError(f"it must hold one matrix, or one named 'vectors'; it has {list(entries)}")
    names = next((entries[key][:] for key in NAME_KEYS if key in entries), None)
    if names is not None:
        names = names.tolist() if hasattr(names, "tolist") else names
        names = [
            n.decode(errors="surrogateescape") if isinstance(n, bytes) else str(n) for n in names
        ]
    return Embeddings(entries[matrices[0]], names)


def _read_hdf5(path: Path) -> Any:
    return require("h5py", "search").File(path)


def _attributes(path: Path) -> list[str]:
    with _read_hdf5(path) as content:
        return list(content.attrs)


def _read_torch(path: Path) -> Any:
    return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


_READERS: dict[str, Any] = {
    ".npy": lambda path: np.load(path, mmap_mode="r", allow_pickle=False),
    ".safetensors": safetensors.torch.load_file,
    ".h5": _read_hdf5,
    ".hdf5": _read_hdf5,
    ".pt": _read_torch,
    ".pth": _read_torch,
}
