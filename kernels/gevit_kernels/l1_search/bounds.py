"""What both fused back ends filter by, before they score the few remaining rows in float64.

With `total` the sum over a pair's entries of min(q, r) for L1, or of q * r for cosine,

    distance = base_q + base_r - gain * scale_q * scale_r * total

and float32 gets that right to within margin_q + margin_r, in any order of additions whose chains
are no longer than `terms_of` was told.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gevit_kernels.sparse import TINY_NORM, Matrix, SparseRows

ROUNDING = 2.0**-22  # for each term of a sum: four times float32's


class Terms(NamedTuple):
    nearest: Tensor  # base - margin
    farthest: Tensor  # -base - margin, since a search for the farthest negates the distance
    scale: Tensor

    def bases(self, farthest: bool) -> Tensor:
        return self.farthest if farthest else self.nearest


def longest_chain(width: int, run: int, cosine: bool) -> int | None:
    """The most additions that a dense L1 term passes through, if they are summed in runs."""
    return None if cosine else min(width, run) + width // run


def terms_of(matrix: Matrix, cosine: bool, chain: int | None = None) -> Terms:
    """Without a `chain`, a term may pass through as many additions as its row has entries."""
    count: Tensor | int
    if isinstance(matrix, SparseRows):
        # Entries of opposite signs do not overlap, so sparse rows go by their magnitudes.
        powers, count = matrix.values.square() if cosine else matrix.values.abs(), matrix.lengths
        base = matrix.with_values(powers).row_sums()
        norm = base.sqrt() if cosine else base
    else:
        norm = torch.linalg.vector_norm(matrix, 2 if cosine else 1, dim=1)
        count = chain or matrix.shape[1]
        base = norm if cosine else matrix.sum(1)  # torch sums in short chains too
    rounding = (count + torch.full_like(norm, 8)) * ROUNDING
    if not cosine:
        return Terms(base - rounding * norm, -base - rounding * norm, torch.ones_like(norm))
    margin = torch.where(norm < TINY_NORM, 2.0, rounding)
    return Terms(0.5 - margin, -0.5 - margin, 1 / norm.clamp(min=TINY_NORM))
