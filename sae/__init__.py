"""Sparse autoencoders, exact L1 search, and image search that explains itself."""

from typing import TYPE_CHECKING

from gevit.lazy import lazy_names

if TYPE_CHECKING:
    from sae import metrics
    from sae.autoencoder import SparseAutoencoder
    from sae.collection import Collection
    from sae.embeddings import read_embeddings
    from sae.index import Index
    from sae.sharding import ShardedIndex
    from sae.training import train

__all__ = [
    "Collection",
    "Index",
    "ShardedIndex",
    "SparseAutoencoder",
    "metrics",
    "read_embeddings",
    "train",
]
__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "autoencoder": ["SparseAutoencoder"],
        "collection": ["Collection"],
        "embeddings": ["read_embeddings"],
        "index": ["Index"],
        "metrics": ["metrics"],
        "sharding": ["ShardedIndex"],
        "training": ["train"],
    },
)
