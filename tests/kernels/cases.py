"""Random inputs for the attention operator, and its float64 oracle."""

from dataclasses import dataclass

import torch

from gevit_kernels import local_attention
from gevit_kernels.attention import dropout, reference
from tests.helpers import device_for, error

SCALE = 0.4


@dataclass(frozen=True)
class Case:
    """The defaults are shared by most tests, so that few kernels have to be compiled."""

    batch: int = 1
    channels: int = 3
    heads: int = 2
    elements: int = 2
    outputs: int = 2
    window: int = 3
    height: int = 4
    width: int = 3
    spread: float = 1.0

    def inputs(self, backend="numba", dtype=torch.float32):
        """Tables of random slots: the kernels may assume no group structure."""
        shape = self.batch, 3, self.channels, self.heads, self.elements, self.height, self.width
        window_slots = torch.randint(4, (2, self.outputs, self.window, self.window))
        window_slots[1] += 3  # the three ranges overlap
        tensors = (
            (torch.randn(shape) * self.spread).to(dtype),
            torch.randn(self.heads, 9, self.channels) * self.spread,
            window_slots,
            torch.randint(6, 9, (self.outputs, self.elements, self.elements)),
        )
        return [t.to(device_for(backend)).requires_grad_(t.is_floating_point()) for t in tensors]


def with_gradients(out, inputs):
    """The output, and the gradients of qkv and the embeddings for a fixed output gradient."""
    generator = torch.Generator().manual_seed(1)
    grad_out = torch.randn(out.shape, generator=generator).bfloat16().to(out)  # exact in any dtype
    return out, *torch.autograd.grad(out, inputs[:2], grad_out)


def run(inputs, backend, rate=0.0):
    out = local_attention(*inputs, scale=SCALE, dropout=rate, backend=backend)
    return with_gradients(out, inputs)


def oracle(inputs, keep=1.0):
    exact = [t.detach().cpu().double().requires_grad_() for t in inputs[:2]]
    tables = [t.cpu() for t in inputs[2:]]
    weights = reference.probabilities(*exact, *tables, SCALE) * keep
    return with_gradients(reference.weighted_values(weights, exact[0], tables[0].shape[-1]), exact)


def assert_matches(results, expected):
    out, grad_qkv, grad_embeddings = results
    assert error(out, expected[0]) < 1e-5
    assert error(grad_qkv, expected[1]) < 1e-4
    if expected[2].norm() > 1e-9:
        assert error(grad_embeddings, expected[2]) < 1e-4
    else:  # a softmax over one entry
        assert grad_embeddings.norm() < 1e-5


def keep_mask(case, keys, rate):
    """The mask that dropout.py defines, as [b, h, y, x, v, g, m, t]."""

    def mix(word):
        word = (word ^ word >> 16) * dropout.MIX_FIRST % 2**32
        word = (word ^ word >> 13) * dropout.MIX_SECOND % 2**32
        return word ^ word >> 16

    keys = keys.cpu().long() | 1
    rows = torch.arange(case.batch * case.heads * case.outputs * case.elements)
    rows = rows.view(case.batch, case.heads, 1, 1, case.outputs, case.elements, 1, 1)
    pixels = torch.arange(case.height * case.width).view(case.height, case.width, 1, 1, 1, 1)
    words = mix(mix((rows + keys[0]) % 2**32) ^ pixels) | 1
    return (words * keys[1:].view(-1, case.elements).T).int() >= dropout.threshold(rate)
