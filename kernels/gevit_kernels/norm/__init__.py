"""Normalisation of each image, with Swish."""

from gevit_kernels.norm.op import image_norm

__all__ = ["image_norm"]
