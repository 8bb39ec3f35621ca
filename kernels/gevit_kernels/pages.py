"""Large CPU buffers, on huge pages where Linux offers them.

A fresh buffer is faulted in 4 KiB at a time, which can cost more than the arithmetic that fills it.
NumPy asks for huge pages for that reason; torch does not.
"""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

LARGE_BYTES = 4 * 2**20

_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
if _ADVICE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def empty_floats(shape: Sequence[int]) -> Tensor:
    tensor = torch.empty(shape, dtype=torch.float32, device="cpu")
    if _ADVICE is not None and tensor.nbytes >= LARGE_BYTES:
        lead = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + lead, tensor.nbytes - lead, _ADVICE)  # a hint; it may fail
    return tensor
