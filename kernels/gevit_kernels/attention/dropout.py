"""The attention dropout mask, which both fused back ends compute and neither stores.

A softmax row (image, head, v, g, pixel) hashes to one odd 32-bit word. Each column (t, m) has an
odd random key. An entry is kept where their wrapping product, read as signed, reaches a threshold:

    row  = ((image * heads + head) * V + v) * G + g
    word = mix(mix(row + (keys[0] | 1)) ^ pixel) | 1
    keep = int32(word * (keys[1 + t * G + m] | 1)) >= threshold

That is multiply-shift hashing. A draw costs one multiplication and has no state, so a kernel may
visit the entries in any order, and backward finds the mask that forward used.
"""

import torch
from torch import Tensor

# `mix` is MurmurHash3's 32-bit finaliser: shift 16, multiply, shift 13, multiply, shift 16.
MIX_FIRST = 0x85EBCA6B - 2**32
MIX_SECOND = 0xC2B2AE35 - 2**32


def draw_keys(columns: int, device: torch.device) -> Tensor:
    """One call's randomness, from torch's generator.

    Call this outside the custom op: torch.compile, checkpointing and CUDA graphs then see a
    random operation, and advance or replay it as they do for any other.
    """
    return torch.randint(-(2**31), 2**31 - 1, (1 + columns,), dtype=torch.int32, device=device)


def threshold(rate: float) -> int:
    return min(round(rate * 2**32), 2**32 - 1) - 2**31


def kept_scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0
