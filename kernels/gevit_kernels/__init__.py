"""Fused operators on plain tensors, each with a reference, a Numba and a Triton back end."""

import gevit_kernels.cpu.threads  # noqa: F401  (it has to be loaded before a fork, to prepare for it)
from gevit_kernels.attention import local_attention
from gevit_kernels.backends import BACKENDS, choose_backend
from gevit_kernels.l1_search import SearchTable, pairwise_l1
from gevit_kernels.norm import image_norm
from gevit_kernels.pointwise import mix_channels
from gevit_kernels.positions import position_table
from gevit_kernels.sae_encode import sparse_decode, sparse_encode
from gevit_kernels.sparse import SparseRows

__all__ = [
    "BACKENDS",
    "SearchTable",
    "SparseRows",
    "choose_backend",
    "image_norm",
    "local_attention",
    "mix_channels",
    "pairwise_l1",
    "position_table",
    "sparse_decode",
    "sparse_encode",
]
