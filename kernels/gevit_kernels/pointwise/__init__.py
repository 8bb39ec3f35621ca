"""A matrix applied at every position of a batch of maps."""

from gevit_kernels.pointwise.op import mix_channels

__all__ = ["mix_channels"]
