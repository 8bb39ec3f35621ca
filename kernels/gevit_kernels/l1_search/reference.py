"""Search by its definition: every distance, in float64."""

import torch
from torch import Tensor

from gevit_kernels.l1_search import keys
from gevit_kernels.sparse import Matrix

CHUNK_FLOATS = 2**24


def distances(queries: Tensor, rows: Tensor, cosine: bool) -> Tensor:
    """A zero vector is at a cosine distance of 1 from everything."""
    queries, rows = queries.double(), rows.double()
    if not cosine:
        return torch.cdist(queries, rows, p=1)
    lengths = [matrix.norm(dim=1, keepdim=True) for matrix in (queries, rows)]
    # Half the squared distance of unit vectors is 1 - cosine, and is exactly 0 for a duplicate.
    chord = torch.cdist(
        queries / lengths[0], rows / lengths[1], compute_mode="donot_use_mm_for_euclid_dist"
    )
    return torch.where(lengths[0] * lengths[1].T > 0, chord.square() / 2, 1.0)


class Searcher:
    def __init__(self, rows: Matrix, cosine: bool) -> None:
        self.rows, self.cosine = rows, cosine

    def best_keys(self, queries: Matrix, k: int, farthest: bool, vacant: int) -> Tensor:
        step = min(CHUNK_FLOATS // self.rows.shape[1], 4096)
        found = torch.full((len(queries), k), vacant, device=queries.device)
        for start in range(0, len(self.rows), step):
            rows = self.rows[start : start + step].to_dense()
            numbers = torch.arange(start, start + len(rows), device=rows.device)
            for first in range(0, len(queries), step):
                some = slice(first, first + step)
                scores = distances(queries[some].to_dense(), rows, self.cosine)
                new = keys.pack(scores, numbers, farthest)
                found[some] = keys.best(torch.cat([found[some], new], dim=1), k)
        return found
