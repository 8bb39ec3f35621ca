"""The table of position embeddings that the attention operator reads."""

from gevit_kernels.positions.op import HIDDEN, Network, embed_coordinates, position_table

__all__ = ["HIDDEN", "Network", "embed_coordinates", "position_table"]
