"""Training on embeddings whose strong directions are damped.

A few directions, which tell one kind of picture from another, hold most of an embedding's variance.
What tells a copy from a look-alike lies in the weak ones.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sae.autoencoder import SparseAutoencoder

FLOOR = 0.1  # of the mean variance, added to each so that noise is not blown up
MOST_WIDTH = 8192


@dataclass(frozen=True)
class Whitening:
    matrix: Tensor  # symmetric
    inverse: Tensor

    @classmethod
    def fit(cls, x: Tensor, power: float) -> "Whitening":
        """Scales each principal direction by variance ** -power; 0.5 evens them all out."""
        if not 0 < power <= 0.5 or x.shape[1] > MOST_WIDTH:
            raise ValueError(
                f"whiten must be from 0 to 0.5, and 0 past a width of {MOST_WIDTH:,}; "
                f"got {power} for the width {x.shape[1]:,}"
            )
        centred = (x - x.mean(0)).double()
        variances, directions = torch.linalg.eigh(centred.T @ centred)
        scales = (variances / (float(variances.mean()) or 1) + FLOOR) ** -power
        return cls(*((directions * s @ directions.T).float() for s in (scales, 1 / scales)))

    @torch.no_grad()
    def fold_into(self, model: SparseAutoencoder) -> None:
        """A model of whitened embeddings becomes one of plain ones, with the same codes."""
        model.encoder_weight.copy_(model.encoder_weight @ self.matrix)
        model.decoder_weight.copy_(model.decoder_weight @ self.inverse)
        model.decoder_bias.copy_(model.decoder_bias @ self.inverse)
