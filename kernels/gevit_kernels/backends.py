"""Which back end runs an operator."""

import importlib.util
import os

import torch
from torch.autograd.forward_ad import unpack_dual

BACKENDS = ("auto", "numba", "triton", "reference")
FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

HAS_TRITON = importlib.util.find_spec("triton") is not None


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")


def choose_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve "auto" for such tensors. A back end given by name is returned, or refused."""
    check_backend(backend)
    if backend == "auto":
        fused = "triton" if device.type == "cuda" else "numba"
        return "reference" if _obstacle(fused, device, dtype) else fused
    if backend != "reference" and (obstacle := _obstacle(backend, device, dtype)):
        raise ValueError(f"the {backend} backend {obstacle}; backend='auto' picks one that fits")
    return backend


def autocast_device(tensor: torch.Tensor) -> str:
    return "cpu" if tensor.is_meta else tensor.device.type  # autocast does not know the meta device


def has_tangent(*tensors: torch.Tensor) -> bool:
    """Whether forward-mode differentiation is passing through any of these."""
    return any(unpack_dual(tensor).tangent is not None for tensor in tensors)


def _obstacle(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in FUSED_DTYPES:
        return f"takes the dtypes float32, bfloat16 and float16, not {dtype}"
    if backend == "numba":
        return None if device.type == "cpu" else f"takes CPU tensors, not device {device}"
    if not HAS_TRITON:
        return "needs the triton package, which is not installed"
    if device.type == "cuda" or (device.type == "cpu" and os.getenv("TRITON_INTERPRET") == "1"):
        return None
    return f"takes CUDA tensors, not device {device}"
