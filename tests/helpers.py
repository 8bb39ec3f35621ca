from pathlib import Path

import pytest
import torch

from gevit_kernels.backends import HAS_TRITON

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"

needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="the published files and real data, in ../shared, are absent"
)
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

FUSED = ["numba", pytest.param("triton", marks=needs_triton)]
BACKENDS = ["reference", *FUSED]
# For whole models, which Triton's interpreter would take minutes over.
COMPILED = ["numba", pytest.param("triton", marks=needs_cuda)]


def device_for(backend):
    """Triton runs on the GPU where there is one, and otherwise in its interpreter."""
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def error(actual, expected):
    """The relative L2 error. A NaN fails any comparison with it."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())
