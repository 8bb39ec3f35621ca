"""Launches the Triton kernels of the search: a bound for each group of rows, and then exact
distances for the groups that their bounds do not rule out."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gevit_kernels.gpu import launch
from gevit_kernels.l1_search import gpu_kernels as kernels
from gevit_kernels.l1_search import keys
from gevit_kernels.l1_search.bounds import longest_chain, terms_of
from gevit_kernels.sizes import ceil_div
from gevit_kernels.sparse import Matrix, SparseRows

GROUP, PAIRS = kernels.GROUP.value, kernels.PAIRS.value
QUERIES = 128  # in the largest tile
CHUNK_FLOATS = 2**26  # the most of dense queries, of bounds, and of exact distances at a time


class Searcher:
    def __init__(self, rows: Matrix, cosine: bool) -> None:
        self.cosine, self.shape = cosine, rows.shape
        self.chain = longest_chain(rows.shape[1], kernels.DEPTH.value, cosine)
        self.terms = terms_of(rows, cosine, self.chain)
        self.groups = ceil_div(len(rows), GROUP)
        is_sparse = isinstance(rows, SparseRows)
        self.rows = (rows.offsets, rows.columns, rows.values) if is_sparse else (None, None, rows)  # type: ignore[union-attr]

    def best_keys(self, queries: Matrix, k: int, farthest: bool, vacant: int) -> Tensor:
        step = max(CHUNK_FLOATS // max(self.shape[1], self.groups), 1)
        step = min(step - step % QUERIES or step, 2**16)
        found = torch.full((len(queries), k), vacant, device=queries.device)
        for first in range(0, len(queries), step):
            self._fill(found[first : first + step], queries[first : first + step], farthest)
        return found

    def bounds(self, queries: Matrix, dense: Tensor, farthest: bool) -> Tensor:
        ours, theirs, count = terms_of(queries, self.cosine, self.chain), self.terms, len(dense)
        bounds = dense.new_empty(count, self.groups)
        # A tile costs the same however few queries fill it, and each reads all the rows.
        tile = 1 if count <= 4 else 32 if count <= 64 else QUERIES
        launch(
            kernels.bound_groups,
            (self.groups, ceil_div(count, tile)),
            bounds,
            F.pad(dense.T, (0, -count % tile)).contiguous(),
            *(ours.bases(farthest), ours.scale),
            *(*self.rows, theirs.bases(farthest), theirs.scale),
            *(count, *self.shape),
            (1.0 if self.cosine else 2.0) * (-1 if farthest else 1),
            self.cosine,
            tile,
            num_stages=2,
        )
        return bounds

    def distances(self, queries: tuple[Tensor, ...], owners: Tensor, groups: Tensor) -> Tensor:
        """[owners, groups, GROUP], for `groups` [owners, groups]."""
        out = queries[0].new_empty(*groups.shape, GROUP)
        pairs = owners.repeat_interleave(groups.shape[1]), groups.contiguous()
        arguments = *pairs, *queries, *self.rows, *self.shape, self.cosine
        launch(kernels.score_groups, (groups.numel(),), out, *arguments, num_warps=8)
        return out

    def _fill(self, found: Tensor, queries: Matrix, farthest: bool) -> None:
        dense, k = queries.to_dense(), found.shape[1]
        bounds = self.bounds(queries, dense, farthest)
        sizes = (dense.double().square() if self.cosine else dense.double().abs()).sum(1)
        described = dense, sizes, dense.count_nonzero(1)
        owners, wanted = torch.arange(len(dense), device=dense.device), k + 2
        within_group = torch.arange(GROUP, device=dense.device)
        left = self.groups
        while left:  # all but near ties are settled in the first round
            wanted = min(wanted, left, max(CHUNK_FLOATS // (GROUP * len(owners)), 1))
            least, groups = bounds.topk(wanted, largest=False)
            rows = groups[..., None] * GROUP + within_group
            new = keys.pack(self.distances(described, owners, groups), rows, farthest)
            new = new.masked_fill(rows >= self.shape[0], torch.iinfo(torch.int64).max)
            found[owners] = best = keys.best(torch.cat([found[owners], new.flatten(1)], dim=1), k)
            worst = keys.unpack(best[:, -1])[0]
            (unsettled,) = torch.where(least[:, -1] <= (-worst if farthest else worst))
            if not len(unsettled):
                break
            bounds = bounds.scatter_(1, groups, float("inf"))[unsettled]
            owners, left, wanted = owners[unsettled], left - wanted, 4 * wanted


searcher = Searcher  # one kind serves sparse and dense rows


def all_distances(left: Tensor, right: Tensor) -> Tensor:
    out = left.new_empty(len(left), len(right))
    grid = (ceil_div(len(left), PAIRS) * ceil_div(len(right), PAIRS),)
    inputs = left.T.contiguous(), right.T.contiguous()
    launch(kernels.all_distances, grid, out, *inputs, len(left), *right.shape)
    return out


def distance_gradient(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    out = torch.empty_like(left)
    grid = (ceil_div(len(left), PAIRS) * ceil_div(left.shape[1], PAIRS),)
    inputs = left, right, weights.T.contiguous()
    launch(
        kernels.distance_gradient,
        grid,
        out,
        *inputs,
        len(left),
        *right.shape,
        num_warps=8,
        maxnreg=255,
    )
    return out
