"""Lists of names inside safetensors files, whose headers are limited to 100 MB."""

import json
from collections.abc import Iterable

import torch
from torch import Tensor


def pack_names(names: Iterable[str]) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(list(names)).encode()), dtype=torch.uint8)


def unpack_names(packed: Tensor) -> list[str]:
    return json.loads(packed.numpy().tobytes())
