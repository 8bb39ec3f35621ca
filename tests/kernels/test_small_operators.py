"""The small operators around attention, against their definitions in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gevit_kernels import image_norm, mix_channels, position_table
from gevit_kernels.positions import HIDDEN, Network
from tests.helpers import FUSED, device_for, error, needs_cuda, needs_triton

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def compare(function, tensors, backend, order=1):
    """`function(*tensors, backend)` and its derivatives."""

    def derivatives(backend, dtype):
        leaves = [t.to(device_for(backend), dtype, copy=True).requires_grad_() for t in tensors]
        out = function(*leaves, backend)
        weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        results = [out, *torch.autograd.grad(out, leaves, weights, retain_graph=True)]
        if order == 2:
            first = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
            results += torch.autograd.grad(sum(t.square().sum() for t in first), leaves)
        return results

    expected = derivatives("reference", torch.float64)
    for actual, exact in zip(derivatives(backend, torch.float32), expected, strict=True):
        assert actual.shape == exact.shape
        assert not exact.numel() or error(actual, exact) < 1e-5


def test_mix_channels_is_a_matrix_product():
    weight, maps, bias = torch.randn(9, 3), torch.randn(2, 3, 4, 5), torch.randn(9)
    expected = torch.einsum("oi,biyx->boyx", weight, maps) + bias[:, None, None]
    assert error(mix_channels(weight, maps, bias), expected) < 1e-6
    with pytest.raises(ValueError, match=r"shape \[batch, 3, ...\], got \[2, 2, 4, 5\]"):
        mix_channels(weight, maps[:, :2])


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 37), (32, 3), (17, 17)])
def test_mix_channels_and_two_derivatives(backend, inputs, outputs):
    side = 190 if backend == "numba" else 17  # past the size at which each has a path of its own
    maps = torch.randn(2, inputs, side, side).mT
    compare(mix_channels, (torch.randn(outputs, inputs, 1), maps, torch.randn(outputs)), backend, 2)


@needs_cuda
def test_a_repeated_cuda_launch_follows_dtype_alignment_and_stream():
    weight, memory = torch.randn(5, 3, device="cuda"), torch.randn(200, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for dtype, start in 2 * [(torch.float32, 0), (torch.float32, 1), (torch.float16, 0)]:
            maps = memory.to(dtype)[start : start + 192].view(1, 3, 64)
            assert error(mix_channels(weight, maps), weight @ maps.float()) < 1e-3


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.tuples(*(st.integers(1, most) for most in (3, 70, 70, 100))), st.booleans())
def test_mix_channels_on_a_cpu_at_any_size(sizes, has_bias):
    batch, inputs, outputs, positions = sizes
    tensors = torch.randn(outputs, inputs), torch.randn(batch, inputs, positions)
    tensors += (torch.randn(outputs),) * has_bias
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gevit_kernels.pointwise.op.LARGE", 0)
        patch.setattr("gevit_kernels.pointwise.cpu.LONGEST_RUN", 40)
        compare(lambda *t: mix_channels(*t[:-1], backend=t[-1]), tensors, "numba")


@needs_triton
@pytest.mark.parametrize("swish", [False, True])
@pytest.mark.parametrize("shape", [(3, 2, 2, 3, 5), (1, 3, 2100), (2, 1, 7)])
def test_image_norm(shape, swish):
    tensors = 3 * torch.randn(shape) + 20, torch.randn(shape[1]), torch.randn(shape[1])
    compare(lambda *t: image_norm(*t[:3], 1e-12, swish, t[3]), tensors, "triton")


@needs_triton
def test_image_norm_with_more_channels_or_images_than_a_tile_holds(monkeypatch):
    from triton.language import constexpr

    many = 300
    if device_for("triton") == "cpu":
        many = 5
        monkeypatch.setattr("gevit_kernels.norm.gpu.SPANS", constexpr(4))
    tensors = torch.randn(many, many, 3), torch.randn(many), torch.randn(many)
    compare(lambda *t: image_norm(*t[:3], 1e-12, True, t[3]), tensors, "triton")


@needs_triton
def test_a_flat_image_becomes_the_bias():
    maps, weight, bias = torch.full((1, 2, 99), -0.4242), torch.randn(2), torch.randn(2)
    tensors = (t.to(device_for("triton")) for t in (maps, weight, bias))
    assert torch.equal(image_norm(*tensors, 1e-12, backend="triton")[0, :, 0].cpu(), bias)


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize(
    ("count", "width", "elements"), [(5, 3, (4, 4)), (19, 17, (0, 1)), (2, 1, (18, 19))]
)
def test_position_table(backend, count, width, elements):
    rows, columns = torch.rand(count) * 2 - 1, torch.rand(count + 1) * 2 - 1
    shapes = [(HIDDEN, 1, 1), *[(HIDDEN,)] * 3, (width, HIDDEN, 1), (width,)]

    def table(*arguments):
        *tensors, elements, backend = arguments
        networks = (
            rows.to(elements),
            Network(*tensors[:6]),
            columns.to(elements),
            Network(*tensors[6:]),
        )
        return position_table(*networks, elements, 3, 1e-12, backend)

    compare(table, [*map(torch.randn, shapes * 2), torch.randn(elements)], backend)
