"""Local lifting and group attention."""

from gevit_kernels.attention.op import local_attention

__all__ = ["local_attention"]
