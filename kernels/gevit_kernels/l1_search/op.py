"""The search operator: checks, the choice of path, and dispatch."""

from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gevit_kernels.backends import choose_backend, load_backend
from gevit_kernels.l1_search import keys, reference
from gevit_kernels.sparse import Matrix, SparseRows, checked

METRICS = "l1", "cosine"
SPARSE_DENSITY = 1 / 8  # above this, dense tiles beat the inverted index
MOST_ROWS = 2**31 - 1
MOST_RESULTS = 2**29  # of one call: 6 GiB of distances and rows
FIRST_GUESS = 16  # at how many rows are within a radius


def check_metric(metric: str) -> None:
    if metric not in METRICS:
        raise ValueError(f"unknown metric {metric!r}; choose from {', '.join(METRICS)}")


class Matches(NamedTuple):
    """A list of pairs, by query and then nearest first."""

    queries: Tensor
    distances: Tensor
    rows: Any


class SearchTable:
    """Rows to search among: a tensor of any layout, or `SparseRows`. They must not change after.

    Distances are summed in float64 and rounded to float32, so a duplicate is at exactly 0, and ties
    go to the lower row on every back end. The cosine distance is 1 - cosine.
    """

    def __init__(self, rows: Matrix, metric: str = "l1", backend: str = "auto") -> None:
        check_metric(metric)
        rows = checked(rows, "rows")
        if len(rows) > MOST_ROWS:
            raise ValueError(f"a table holds up to {MOST_ROWS:,} rows, got {len(rows):,}")
        self.rows = SparseRows.of(rows) if _density(rows) <= SPARSE_DENSITY else rows.to_dense()
        self.metric, self.backend = metric, choose_backend(backend, rows.device, torch.float32)

    def __len__(self) -> int:
        return len(self.rows)

    def search(self, queries: Matrix, k: int, farthest: bool = False) -> tuple[Tensor, Tensor]:
        """Distances and row numbers, both [queries, min(k, rows)], the best first."""
        if not isinstance(k, Integral) or k < 1:
            raise ValueError(f"k must be a positive integer, got {k!r}")
        vacant = keys.vacant(float("inf"), farthest)
        return keys.unpack(self._best_keys(self._fitted(queries), int(k), bool(farthest), vacant))

    def within(self, queries: Matrix, radius: float) -> Matches:
        """Every row whose distance is at most `radius`, as a float32."""
        if not radius >= 0:
            raise ValueError(f"the radius must be 0 or more, got {radius}")
        vacant = keys.vacant(abs(radius) if radius < 1e38 else float("inf"), farthest=False)
        queries, k, owners, found = self._fitted(queries), FIRST_GUESS, [], []
        numbers = torch.arange(len(queries), device=self.rows.device)
        while True:  # a query that fills all its places goes round again, with more
            best = self._best_keys(queries, k, False, vacant)
            is_filled = best != vacant
            is_full = is_filled.all(1) & (k < len(self))
            is_final = is_filled & ~is_full[:, None]
            owners.append(numbers.repeat_interleave(is_final.sum(1)))
            found.append(best[is_final])
            if not len(again := is_full.nonzero()[:, 0]):
                break
            queries, numbers, k = queries[again], numbers[again], 8 * k
        owner, order = torch.cat(owners).sort(stable=True)
        return Matches(owner, *keys.unpack(torch.cat(found)[order]))

    @cached_property
    def _searcher(self) -> Any:
        if self.backend == "reference":
            return reference.Searcher(self.rows, self.metric == "cosine")
        return load_backend("l1_search", self.backend).searcher(self.rows, self.metric == "cosine")

    def _fitted(self, queries: Matrix) -> Matrix:
        queries, width = checked(queries, "queries"), self.rows.shape[1]
        if queries.shape[1] != width:
            raise ValueError(f"the queries have the width {queries.shape[1]}, and the rows {width}")
        queries = queries.to(self.rows.device)
        return SparseRows.of(queries) if isinstance(self.rows, SparseRows) else queries.to_dense()

    def _best_keys(self, queries: Matrix, k: int, farthest: bool, vacant: int) -> Tensor:
        k = min(k, len(self))
        if len(queries) * k > MOST_RESULTS:
            raise ValueError(
                f"{k:,} results for each of {len(queries):,} queries are past the limit of "
                f"{MOST_RESULTS:,} in one call; pass fewer queries, or a smaller k or radius"
            )
        if not k or not len(queries):
            return torch.empty(len(queries), k, dtype=torch.int64, device=self.rows.device)
        with torch.autocast(self.rows.device.type, enabled=False):
            return keys.best(self._searcher.best_keys(queries, k, farthest, vacant), k)


def _density(matrix: Matrix) -> float:
    if isinstance(matrix, SparseRows):
        return matrix.density
    return int(matrix.count_nonzero()) / max(matrix.numel(), 1)
