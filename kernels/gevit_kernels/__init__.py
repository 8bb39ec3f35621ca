"""Fused operators on plain tensors, each with a reference, a Numba and a Triton back end."""

from gevit_kernels.attention import local_attention
from gevit_kernels.backends import BACKENDS, choose_backend
from gevit_kernels.pointwise import mix_channels

__all__ = ["BACKENDS", "choose_backend", "local_attention", "mix_channels"]
