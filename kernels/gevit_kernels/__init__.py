"""Fused operators on plain tensors, each with a reference, a Numba and a Triton back end."""

from gevit_kernels.attention import local_attention
from gevit_kernels.backends import BACKENDS, choose_backend

__all__ = ["BACKENDS", "choose_backend", "local_attention"]
