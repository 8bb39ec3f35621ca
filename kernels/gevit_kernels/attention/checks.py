"""What `local_attention` accepts."""

from numbers import Integral

import torch
from torch import Tensor

MAX_GROUP_SIZE = 128
MAX_WINDOW = 255
MAX_PIXELS = 2**28


def check_window(window: int) -> None:
    if not isinstance(window, Integral) or window < 1 or window % 2 == 0:
        raise ValueError(f"the attention window must be an odd, positive integer, got {window!r}")
    if window > MAX_WINDOW:
        raise ValueError(f"the attention window {window} is past the limit of {MAX_WINDOW}")


def check_dropout(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"the dropout rate must lie between 0 and 1, got {rate}")


def check_tensors(
    qkv: Tensor, embeddings: Tensor, window_slots: Tensor, group_slots: Tensor
) -> None:
    if qkv.dim() != 7 or qkv.shape[1] != 3 or 0 in qkv.shape[2:]:
        raise ValueError(
            "qkv must have the shape [batch, 3, channels, heads, elements, height, width], "
            f"with only the batch empty, got {list(qkv.shape)}"
        )
    channels, heads, elements, height, width = qkv.shape[2:]
    if embeddings.dim() != 3 or embeddings.shape[::2] != (heads, channels) or 0 in embeddings.shape:
        raise ValueError(
            f"embeddings must have the shape [{heads} heads, slots, {channels} channels], "
            f"got {list(embeddings.shape)}"
        )
    shape = window_slots.shape
    if len(shape) != 4 or shape[0] != 2 or shape[1] == 0 or shape[2] != shape[3]:
        raise ValueError(
            f"window_slots must have the shape [2, outputs, window, window], got {list(shape)}"
        )
    outputs, window = shape[1:3]
    check_window(int(window))
    if group_slots.shape != (outputs, elements, elements):
        raise ValueError(
            f"group_slots must have the shape {[outputs, elements, elements]} for this group, "
            f"got {list(group_slots.shape)}"
        )
    if max(outputs, elements) > MAX_GROUP_SIZE:
        raise ValueError(
            f"a group of {max(outputs, elements)} elements is past the limit of {MAX_GROUP_SIZE}"
        )
    if height * width > MAX_PIXELS:
        raise ValueError(f"a {height}x{width} map is past the limit of {MAX_PIXELS:,} pixels")

    for name, tensor in ("qkv", qkv), ("embeddings", embeddings):
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")
    tables = ("window_slots", window_slots), ("group_slots", group_slots)
    for name, tensor in tables:
        if tensor.dtype != torch.int64:
            raise TypeError(f"{name} must have the dtype torch.int64, got {tensor.dtype}")
    for name, tensor in (("embeddings", embeddings), *tables):
        if tensor.device != qkv.device:
            raise ValueError(f"{name} is on device {tensor.device}, but qkv is on {qkv.device}")
