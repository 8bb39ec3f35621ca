import pytest
import torch

from gevit_kernels import mix_channels
from tests.helpers import error


@pytest.mark.parametrize("side", [5, 190], ids=["small", "large"])
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 17), (17, 3)])
def test_mix_channels_and_two_derivatives(side, inputs, outputs):
    tensors = torch.randn(outputs, inputs), torch.randn(2, inputs, side, side), torch.randn(outputs)

    def derivatives(function, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
        out = function(*leaves)
        plain = torch.autograd.grad(out.square().sum(), leaves, retain_graph=True)
        first = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return out, *plain, *torch.autograd.grad(first[1].square().sum(), leaves[:2])

    expected = derivatives(
        lambda w, x, b: torch.einsum("oi,biyx->boyx", w, x) + b[:, None, None], torch.float64
    )
    for actual, exact in zip(derivatives(mix_channels, torch.float32), expected, strict=True):
        assert error(actual, exact) < 1e-5
