"""Codes in the forms that users have them, and the mark of what made them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gevit_kernels.sparse import Matrix, SparseRows, column_dtype, stored_values

MARK = "sae_origin"  # an attribute of the storage of codes' values, which their views share


@dataclass(frozen=True)
class Origin:
    """The encoder's description and the autoencoder's fingerprint. None stands for unknown."""

    encoder: str | None = None
    autoencoder: str | None = None

    def check(self, other: "Origin") -> None:
        for part, ours in vars(self).items():
            if ours and (theirs := getattr(other, part)) and ours != theirs:
                raise ValueError(f"expected the output of the {part} {ours}, not of {theirs}")

    def filled_from(self, other: "Origin") -> "Origin":
        return Origin(self.encoder or other.encoder, self.autoencoder or other.autoencoder)


def marked(codes: SparseRows, origin: Origin) -> SparseRows:
    setattr(codes.values.untyped_storage(), MARK, origin)
    return codes


def origin_of(codes: Any) -> Origin:
    if isinstance(codes, Tensor) and codes.is_sparse:
        return getattr(codes._values().untyped_storage(), MARK, Origin())
    if isinstance(codes, SparseRows):
        return getattr(codes.values.untyped_storage(), MARK, Origin())
    return Origin()


def as_matrix(codes: Any) -> Matrix:
    """From a tensor of any layout, an array, nested lists, or a SciPy matrix. [width] is one row,
    and [N, 1, width] is N. It may share memory with `codes`."""
    if isinstance(codes, SparseRows):
        return codes
    if hasattr(codes, "tocsr"):
        return _from_scipy(codes.reshape(-1, codes.shape[-1]).tocsr())
    if not isinstance(codes, Tensor):
        if np.iscomplexobj(codes := np.asarray(codes)):
            raise ValueError(f"expected real numbers, got the dtype {codes.dtype}")
        codes = torch.from_numpy(np.require(codes, np.float32, ["C", "W"]))
    if codes.dim() == 1 or (codes.dim() == 3 and codes.shape[1] == 1):
        codes = codes.to_dense().reshape(codes.shape[:-1].numel(), codes.shape[-1])
    if codes.dim() != 2:
        raise ValueError(f"expected the shape [rows, width], got {list(codes.shape)}")
    return codes if codes.layout == torch.strided else SparseRows.of(codes)


def join(parts: list[Matrix]) -> Matrix:
    """Dense only if that takes no more room than the parts do as sparse rows."""
    entries = sum(stored_values(part).numel() for part in parts)
    if 2 * entries >= sum(map(len, parts)) * parts[0].shape[1]:
        return torch.cat([part.to_dense() for part in parts])
    return SparseRows.join([SparseRows.of(part) for part in parts])


def with_unit_sums(rows: Matrix) -> Matrix:
    """The sums are in float64, so that a row comes out the same whether it is sparse or dense."""
    values = stored_values(rows).detach().float()
    if isinstance(rows, Tensor):
        sums = torch.cat([part.abs().sum(1, dtype=torch.float64) for part in values.split(1024)])
        return values / sums.float().where(sums > 0, 1)[:, None]
    sums = rows.with_values(values.abs().double()).row_sums()
    return rows.with_values(
        values / sums.float().where(sums > 0, 1).repeat_interleave(rows.lengths)
    )


def _from_scipy(matrix: Any) -> SparseRows:
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    width = matrix.shape[1]
    return SparseRows(
        torch.tensor(matrix.indptr, dtype=torch.int64),
        torch.tensor(matrix.indices, dtype=column_dtype(width)),
        torch.tensor(matrix.data, dtype=torch.float32),
        width,
    )
