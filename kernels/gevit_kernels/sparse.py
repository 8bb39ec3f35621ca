"""Sparse matrices as the kernels take them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

MOST_COLUMNS = 2**20
LARGEST_VALUE = 1e15  # sums of such products stay inside float32
TINY_NORM = 1e-12  # below this, they may underflow


def column_dtype(width: int) -> torch.dtype:
    if not 0 < width <= MOST_COLUMNS:
        raise ValueError(f"the width must be from 1 to {MOST_COLUMNS:,}, got {width:,}")
    return torch.int16 if width <= 2**15 else torch.int32


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1, dtype=torch.int64), lengths.cumsum(0)])


def check_values(values: Tensor, name: str) -> None:
    if not values.numel():
        return
    lowest, highest = map(float, values.detach().aminmax())  # a NaN comes through
    if not -LARGEST_VALUE <= lowest <= highest <= LARGEST_VALUE:
        found = "NaN" if highest != highest else "infinity"
        if float("-inf") < lowest <= highest < float("inf"):
            found = f"values past the limit of {LARGEST_VALUE:.0e}"
        raise ValueError(f"the {name} hold {found}")


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Compressed sparse rows. Kernels trust them: see `check`."""

    offsets: Tensor  # [rows + 1] int64, from 0
    columns: Tensor  # [entries] of `column_dtype`, rising within each row
    values: Tensor  # [entries]
    width: int

    @classmethod
    def of(cls, matrix: "Matrix") -> "SparseRows":
        """From a tensor of any layout. Gradients flow back to it."""
        if isinstance(matrix, SparseRows):
            return matrix
        count, width = matrix.shape
        if matrix.dense_dim():
            matrix = matrix.to_dense()
            rows, columns = matrix.nonzero(as_tuple=True)
            values = matrix[rows, columns]
        else:
            entries = matrix.to_sparse_coo().coalesce()
            (rows, columns), values = entries.indices(), entries.values()
        every_row = torch.arange(count + 1, device=matrix.device)
        offsets = torch.searchsorted(rows.contiguous(), every_row)
        return cls(offsets, columns.to(column_dtype(width)), values, width)

    @classmethod
    def join(cls, parts: "list[SparseRows]") -> "SparseRows":
        if len(parts) == 1:
            return parts[0]
        offsets = offsets_of(torch.cat([part.lengths for part in parts]))
        columns = torch.cat([p.columns for p in parts])
        values = torch.cat([p.values for p in parts])
        return cls(offsets, columns, values, parts[0].width)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | Tensor) -> "SparseRows":
        """A range of rows, which shares their memory, or a copy of those with the given numbers."""
        entries: Any
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : max(start, stop) + 1]
            entries = slice(int(offsets[0]), int(offsets[-1]))
            offsets = offsets - offsets[0]
        else:
            lengths = self.offsets[rows + 1] - self.offsets[rows]
            offsets = offsets_of(lengths)
            entries = (self.offsets[rows] - offsets[:-1]).repeat_interleave(lengths)
            entries += torch.arange(len(entries), device=self.device)
        return SparseRows(offsets, self.columns[entries], self.values[entries], self.width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    @property
    def density(self) -> float:
        return len(self.values) / max(len(self) * self.width, 1)

    @cached_property
    def row_numbers(self) -> Tensor:
        """Of each entry."""
        return torch.repeat_interleave(self.lengths, output_size=len(self.values))

    def row_sums(self) -> Tensor:
        if not len(self):
            return self.values
        return torch.segment_reduce(
            self.values, "sum", offsets=self.offsets, unsafe=True, initial=0
        )

    def with_values(self, values: Tensor) -> "SparseRows":
        return replace(self, values=values)

    def where(self, kept: Tensor) -> "SparseRows":
        """Only the entries where `kept` holds."""
        offsets = offsets_of(kept)[self.offsets]
        return SparseRows(offsets, self.columns[kept], self.values[kept], self.width)

    def transposed(self) -> "SparseRows":
        columns, order = self.columns.sort(stable=True)
        offsets = offsets_of(torch.bincount(columns, minlength=self.width))
        return SparseRows(offsets, self.row_numbers[order].int(), self.values[order], len(self))

    def to(self, device: torch.device | str) -> "SparseRows":
        offsets, columns = self.offsets.to(device), self.columns.to(device)
        return SparseRows(offsets, columns, self.values.to(device), self.width)

    def clone(self) -> "SparseRows":
        return SparseRows(
            self.offsets.clone(), self.columns.clone(), self.values.clone(), self.width
        )

    def to_dense(self) -> Tensor:
        places = self.row_numbers, self.columns.long()
        return self.values.new_zeros(self.shape).index_put_(places, self.values)

    def to_coo(self) -> Tensor:
        places = torch.empty(2, len(self.values), dtype=torch.int64, device=self.device)
        places[0], places[1] = self.row_numbers, self.columns
        # The public constructor warns in torch 2.11, whatever it is told about checking.
        build = torch.ops.aten._sparse_coo_tensor_unsafe
        return build(places, self.values, self.shape, is_coalesced=True)

    def check(self) -> None:
        """Refuse what would send a kernel outside its memory, as a damaged file's might."""
        offsets, columns = self.offsets, self.columns
        if not (
            (offsets.dtype, columns.dtype) == (torch.int64, column_dtype(self.width))
            and offsets.dim() == columns.dim() == self.values.dim() == 1
            and len(offsets)
            and int(offsets[0]) == 0
            and int(offsets[-1]) == len(columns) == len(self.values)
            and bool((self.lengths >= 0).all())
            and (not len(columns) or 0 <= int(columns.min()) <= int(columns.max()) < self.width)
        ):
            raise ValueError("the sparse rows have offsets or columns that are out of range")


Matrix = Tensor | SparseRows


def stored_values(matrix: Matrix) -> Tensor:
    return matrix.values if isinstance(matrix, SparseRows) else matrix


def checked(matrix: Matrix, name: str) -> Matrix:
    """As contiguous float32, without gradients, and safe to give to a kernel."""
    if len(matrix.shape) != 2:
        raise ValueError(f"the {name} must have the shape [count, width], got {list(matrix.shape)}")
    column_dtype(matrix.shape[1])
    if isinstance(matrix, Tensor) and matrix.layout != torch.strided:
        matrix = SparseRows.of(matrix.detach())
    if (values := stored_values(matrix).detach()).is_complex():
        raise ValueError(f"the {name} must be real, not of the dtype {values.dtype}")
    check_values(values := values.float().contiguous(), name)
    if isinstance(matrix, Tensor):
        return values
    matrix.check()
    return SparseRows(
        matrix.offsets.contiguous(), matrix.columns.contiguous(), values, matrix.width
    )
