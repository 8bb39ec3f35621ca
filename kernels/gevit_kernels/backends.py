"""Which back end runs an operator."""

import importlib.util
import os
from functools import cache
from types import ModuleType

import torch
from torch.autograd import forward_ad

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


def helper_backend(backend: str, *tensors: torch.Tensor) -> str:
    """The back end for one of the small operators around attention. Their definitions in PyTorch
    are what a compiler or a function transform should see, and they name bad inputs."""
    first = tensors[0]
    backend = choose_backend(backend, first.device, first.dtype)
    if backend == "reference" or not is_plain_call(*tensors) or not first.numel():
        return "reference"
    alike = all(t.device == first.device and t.dtype in FUSED_DTYPES for t in tensors[1:])
    return backend if alike else "reference"


@cache
def load_backend(operator: str, backend: str) -> ModuleType:
    """On first use, since each brings in a compiler."""
    module = {"numba": "cpu", "triton": "gpu"}[backend]
    return importlib.import_module(f"gevit_kernels.{operator}.{module}")


def is_plain_call(*tensors: torch.Tensor) -> bool:
    """Whether these are ordinary tensors, and nothing traces or transforms the call."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and not (
            torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack()
        )
        and all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors)
        and not has_tangent(*tensors)
    )


def autocast_device(tensor: torch.Tensor) -> str:
    return "cpu" if tensor.is_meta else tensor.device.type  # autocast does not know the meta device


def has_tangent(*tensors: torch.Tensor) -> bool:
    """Whether forward-mode differentiation is passing through any of these."""
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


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
