"""Exact nearest and farthest rows, by L1 or cosine distance."""

from gevit_kernels.l1_search.op import Matches, SearchTable, check_metric
from gevit_kernels.l1_search.pairwise import pairwise_l1

__all__ = ["Matches", "SearchTable", "check_metric", "pairwise_l1"]
