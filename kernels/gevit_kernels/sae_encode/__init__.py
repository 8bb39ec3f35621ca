"""A sparse autoencoder's two halves, without a dense matrix of codes between them."""

from gevit_kernels.sae_encode.op import sparse_decode, sparse_encode

__all__ = ["sparse_decode", "sparse_encode"]
