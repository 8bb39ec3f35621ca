"""The same steps as the kernels, through dense matrices."""

import torch
from torch import Tensor

from gevit_kernels.sparse import SparseRows

CHUNK_FLOATS = 2**24


def select(inputs: Tensor, weight: Tensor, bias: Tensor, floors: Tensor, k: int) -> SparseRows:
    """Of each row's k largest values, those above their floors. Ties go to the lower latent."""
    activations = torch.addmm(bias, inputs, weight.T)
    losers = activations.argsort(dim=1, descending=True, stable=True)[:, k:]
    return SparseRows.of(activations.where(activations > floors, 0).scatter(1, losers, 0))


def combine(codes: SparseRows, vectors: Tensor) -> Tensor:
    """codes @ vectors"""
    return torch.cat([chunk.to_dense() @ vectors for _, chunk in _chunks(codes)])


def sample(codes: SparseRows, left: Tensor, vectors: Tensor) -> Tensor:
    """left @ vectors.T, at the entries of `codes`."""
    products = (
        (left[rows] @ vectors.T)[chunk.row_numbers, chunk.columns.long()]
        for rows, chunk in _chunks(codes)
    )
    return torch.cat(list(products))


def collect(codes: SparseRows, rows: Tensor) -> tuple[Tensor, Tensor]:
    """codes.T @ rows, and the sum of each column of `codes`."""
    total, sums = rows.new_zeros(codes.width, rows.shape[1]), rows.new_zeros(codes.width)
    for some, chunk in _chunks(codes):
        dense = chunk.to_dense()
        total.addmm_(dense.T, rows[some])
        sums += dense.sum(0)
    return total, sums


def _chunks(codes: SparseRows) -> list[tuple[slice, SparseRows]]:
    step = CHUNK_FLOATS // codes.width
    ranges = (slice(start, start + step) for start in range(0, max(len(codes), 1), step))
    return [(rows, codes[rows]) for rows in ranges]
