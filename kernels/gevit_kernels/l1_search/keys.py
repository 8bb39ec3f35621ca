"""A result as one int64, so that a smaller key is a better match and ties go by row number.

The high half holds the bits of the float32 distance, which rise with it; they are negated in a
search for the farthest. The low half holds the row.
"""

import struct

import torch
from torch import Tensor

NO_ROW = 2**32 - 1


def pack(distances: Tensor, rows: Tensor, farthest: bool) -> Tensor:
    bits = distances.float().view(torch.int32).long()
    return ((-bits if farthest else bits) << 32) + rows


def unpack(keys: Tensor) -> tuple[Tensor, Tensor]:
    return (keys >> 32).abs().int().view(torch.float32), keys & NO_ROW


def vacant(radius: float, farthest: bool) -> int:
    """The key of an unfilled place. Exactly the rows within `radius` beat it."""
    return NO_ROW if farthest else (struct.unpack("i", struct.pack("f", radius))[0] << 32) + NO_ROW


def best(keys: Tensor, k: int) -> Tensor:
    return keys.topk(min(k, keys.shape[1]), largest=False).values
