"""Launches the Numba kernels of the search."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gevit_kernels.cpu.launch import launch
from gevit_kernels.cpu.panels import TILE_ROWS, coarse_depth, coarse_error, plan_panels
from gevit_kernels.cpu.vectors import LANES
from gevit_kernels.l1_search import cpu_dense, cpu_pairwise, cpu_sparse
from gevit_kernels.l1_search.bounds import longest_chain, terms_of
from gevit_kernels.l1_search.cpu_sparse import BLOCK, MOST_LISTS, STRIDE, UNROLLED
from gevit_kernels.pages import empty_floats
from gevit_kernels.sizes import ceil_div
from gevit_kernels.sparse import Matrix, SparseRows

SPLIT_KEYS = 2**24  # each part has heaps of its own; they come to no more than this
SPARSE_GROUP = 512  # queries that read a block's postings while they are in the cache


def searcher(rows: Matrix, cosine: bool) -> "SparseSearcher | DenseSearcher":
    """Its `best_keys` gives k keys for each query and each part of the rows, in no order."""
    if isinstance(rows, SparseRows):
        return SparseSearcher(rows, cosine)
    return DenseSearcher(rows, cosine)


class SparseSearcher:
    def __init__(self, rows: SparseRows, cosine: bool) -> None:
        self.rows, self.cosine, terms = rows, cosine, terms_of(rows, cosine)
        self.lists, self.blocks = min(rows.width, MOST_LISTS), ceil_div(len(rows), BLOCK)
        self.starts = torch.zeros(self.blocks, self.lists + 1, dtype=torch.int32, device="cpu")
        self.magnitudes = empty_floats([len(rows.values) + UNROLLED])
        self.magnitudes[-UNROLLED:] = 0  # the search reads past a list's end
        self.postings = self.magnitudes.view(torch.int32)
        tensors = self.starts, self.postings, rows.offsets, rows.columns, rows.values, terms.scale
        plan = cpu_sparse.IndexPlan(len(rows), self.lists)
        launch(cpu_sparse.build_postings, plan, cpu_sparse.IndexTensors(*tensors), self.blocks, 0)
        self.bases = [F.pad(terms.bases(farthest), (0, STRIDE)) for farthest in (False, True)]

    def best_keys(self, queries: SparseRows, k: int, farthest: bool, vacant: int) -> Tensor:
        rows, terms, count = self.rows, terms_of(queries, self.cosine), len(queries)
        # Splitting the rows loosens each part's bound, so the queries are shared out first.
        group = min(ceil_div(count, 2 * torch.get_num_threads()), SPARSE_GROUP)
        groups = ceil_div(count, group)
        parts = _row_parts(groups, self.blocks, count * k)
        heaps = torch.full((count, parts * k), vacant, device="cpu")
        work = self.lists, k, group, parts, farthest, int(self.cosine)
        tensors = cpu_sparse.Tensors(
            heaps,
            *(queries.offsets, queries.columns, queries.values, terms.bases(farthest), terms.scale),
            *(rows.offsets, rows.columns, rows.values, self.bases[farthest]),
            *(self.starts, self.postings, self.magnitudes),
        )
        plan, scratch = cpu_sparse.Plan(count, *rows.shape, *work), BLOCK + rows.width + LANES
        launch(cpu_sparse.search_sparse, plan, tensors, groups * parts, scratch)
        return heaps


class DenseSearcher:
    def __init__(self, rows: Tensor, cosine: bool) -> None:
        width = rows.shape[1]
        self.chain = longest_chain(width, cpu_dense.RUN, cosine)
        self.rows, self.cosine, self.terms = rows, cosine, terms_of(rows, cosine, self.chain)

    def best_keys(self, queries: Tensor, k: int, farthest: bool, vacant: int) -> Tensor:
        (count, width) = queries.shape
        ours = terms_of(queries, self.cosine, self.chain)
        theirs = self.terms
        depth, slack = (coarse_depth(width), coarse_error(width)) if self.cosine else (width, 0)
        vectors, group = plan_panels(count, depth, share=False)
        groups = ceil_div(count, group)
        parts = _row_parts(groups, ceil_div(len(self.rows), 64 * TILE_ROWS), count * k)
        heaps = torch.full((count, parts * k), vacant, device="cpu")
        work = depth, k, group, parts, farthest, vectors, int(self.cosine)
        tensors = cpu_dense.Tensors(
            heaps,
            *(queries, ours.bases(farthest) - slack, ours.scale),
            *(self.rows, theirs.bases(farthest), theirs.scale),
        )
        plan = cpu_dense.Plan(count, len(self.rows), width, *work)
        scratch = (group + TILE_ROWS) * (depth + TILE_ROWS + 1)
        launch(cpu_dense.search_dense, plan, tensors, groups * parts, scratch)
        return heaps


def _row_parts(groups: int, most: int, keys: int) -> int:
    """Enough to give every thread the same number of units, where the groups of queries are few."""
    threads = torch.get_num_threads()
    if groups >= 8 * threads:
        return 1
    return min(threads // math.gcd(groups, threads), most, max(SPLIT_KEYS // keys, 1))


def all_distances(left: Tensor, right: Tensor) -> Tensor:
    out, width = empty_floats([len(left), len(right)]), left.shape[1]
    group = max(plan_panels(len(right), width)[1], 2 * LANES)
    plan = cpu_pairwise.Plan(len(left), len(right), width, group)
    tensors = cpu_pairwise.Tensors(out, left, right, out)
    launch(cpu_pairwise.all_distances, plan, tensors, ceil_div(len(right), group), group * width)
    return out


def distance_gradient(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    out, units = empty_floats(left.shape), ceil_div(len(left), cpu_pairwise.PULLED_ROWS)
    plan = cpu_pairwise.Plan(len(left), len(right), right.shape[1], 0)
    tensors = cpu_pairwise.Tensors(out, left, right, weights)
    launch(cpu_pairwise.distance_gradient, plan, tensors, units, 0)
    return out
