import os
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gevit_kernels import local_attention
from tests.helpers import BACKENDS, FUSED, device_for, error, needs_cuda, needs_triton
from tests.kernels.cases import SCALE, Case, assert_matches, oracle, run

pytestmark = pytest.mark.usefixtures("poisoned_memory")

SHAPES = {
    "small": Case(batch=2),
    "one pixel": Case(height=1, width=1),
    "one column": Case(heads=1, height=19, width=1),
    "very large scores": Case(spread=9.0),
    "lifting": Case(elements=1, outputs=5, channels=1),
    "odd group and head": Case(heads=1, elements=7, outputs=7, channels=19, height=2),
    "window past the image": Case(heads=1, elements=3, outputs=2, window=7),
    "trivial group": Case(elements=1, outputs=1),
    "window 1": Case(elements=1, outputs=1, window=1),
}


def test_reference_is_the_formula():
    case = Case(heads=1)
    qkv, embeddings, window_slots, group_slots = case.inputs(dtype=torch.float64)
    query, key, value = qkv[0, :, :, 0].permute(0, 2, 3, 4, 1)  # each [G, H, W, D]
    y, x, v = 0, 1, 1  # on the border
    expected = 0
    for g in range(case.elements):
        scores, values = [], []
        for m, dy, dx in torch.cartesian_prod(torch.arange(2), torch.arange(1, 3), torch.arange(3)):
            slots = [*window_slots[:, v, dy, dx], group_slots[v, g, m]]
            position = sum(embeddings[0, slot].double() for slot in slots)
            scores.append(SCALE * query[g, y, x] @ (key[m, y + dy - 1, x + dx - 1] + position))
            values.append(value[m, y + dy - 1, x + dx - 1])
        expected = expected + torch.stack(scores).softmax(0) @ torch.stack(values)
    out = local_attention(qkv, embeddings, window_slots, group_slots, scale=SCALE)
    assert error(out[0, :, 0, v, y, x], expected) < 1e-12


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("shape", SHAPES)
def test_matches_float64(backend, shape):
    inputs = SHAPES[shape].inputs(backend)
    assert_matches(run(inputs, backend), oracle(inputs))


@given(
    st.integers(1, 3),
    st.integers(1, 12),
    st.integers(1, 40),
    st.integers(1, 70),
    st.sampled_from([0.1, 1, 6]),
)
def test_numba_matches_at_any_size(batch, heads, height, width, spread):
    torch.manual_seed(0)
    inputs = Case(batch, heads=heads, height=height, width=width, spread=spread).inputs()
    assert_matches(run(inputs, "numba"), oracle(inputs))


@pytest.mark.parametrize(("height", "width"), [(9, 601), (1, 5000)])
def test_numba_matches_on_a_wide_map(height, width):
    inputs = Case(heads=1, height=height, width=width).inputs()
    assert_matches(run(inputs, "numba"), oracle(inputs))


@needs_triton
@pytest.mark.parametrize("scratch", [600, 3000])
def test_triton_matches_in_chunks_of_pixels_and_of_planes(monkeypatch, scratch):
    monkeypatch.setattr("gevit_kernels.attention.gpu_plan.SCRATCH_FLOATS", scratch)
    inputs = Case(batch=1 if scratch == 600 else 3, heads=1).inputs("triton")
    assert_matches(run(inputs, "triton"), oracle(inputs))


@needs_triton
@pytest.mark.parametrize(("height", "width"), [(4, 3), (2, 6), (6, 1)])
def test_triton_matches_in_chunks_of_a_map_smaller_than_the_window(monkeypatch, height, width):
    monkeypatch.setattr("gevit_kernels.attention.gpu_plan.SCRATCH_FLOATS", 1)
    monkeypatch.setattr("gevit_kernels.attention.gpu_plan.LANES", 32)
    case = Case(heads=1, channels=1, elements=4, outputs=4, window=5, height=height, width=width)
    inputs = case.inputs("triton")
    assert_matches(run(inputs, "triton"), oracle(inputs))


@needs_triton
def test_triton_matches_with_the_kernels_for_any_size(monkeypatch):
    monkeypatch.setattr("gevit_kernels.attention.gpu_plan.FIXED_SHAPES", 0)
    inputs = Case(heads=1, height=2, width=7).inputs("triton")
    assert_matches(run(inputs, "triton"), oracle(inputs))


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_only_once(backend, dtype):
    inputs = Case().inputs(backend, dtype)
    (out, grad_qkv, grad_embeddings), expected = run(inputs, backend), oracle(inputs)
    assert out.dtype == grad_qkv.dtype == dtype
    assert error(out, expected[0]) < torch.finfo(dtype).eps / 2
    assert error(grad_qkv, expected[1]) < torch.finfo(dtype).eps / 2
    assert error(grad_embeddings, expected[2]) < 1e-4


@pytest.mark.parametrize("backend", FUSED)
def test_strides_do_not_matter(backend):
    inputs = Case().inputs(backend)
    strided = [t.detach().mT.contiguous().mT.requires_grad_(t.requires_grad) for t in inputs]
    assert not any(t.is_contiguous() for t in strided)
    gradients = []
    for tensors, layout in (inputs, torch.clone), (strided, lambda t: t.mT.contiguous().mT):
        out = local_attention(*tensors, scale=SCALE, backend=backend)
        gradients.append(torch.autograd.grad(out, tensors[:2], layout(out.detach())))
    assert all(map(torch.equal, *gradients))


@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_batch(backend):
    out, grad_qkv, grad_embeddings = run(Case(batch=0).inputs(backend), backend, rate=0.1)
    assert out.shape == (0, 3, 2, 2, 4, 3)
    assert grad_qkv.shape == (0, 3, 3, 2, 2, 4, 3)
    assert not grad_embeddings.any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_a_nan_shows_in_its_own_image(backend, part):
    qkv, *rest = Case(batch=2, heads=1).inputs(backend)
    qkv.data[1, part, 0, 0, 1, 2, 1] = torch.nan
    out = local_attention(qkv, *rest, scale=SCALE, backend=backend)
    assert out[1, 0, 0, :, 2, 1].isnan().all()
    assert out[0].isfinite().all()


@pytest.mark.parametrize("backend", FUSED)
def test_gradients_repeat_bit_for_bit(backend):
    torch.use_deterministic_algorithms(False)  # it must hold without torch's help
    case = Case(batch=3, height=45, width=37) if backend == "numba" else Case()
    if device_for(backend) == "cuda":
        case = Case(batch=3, elements=8, outputs=8, window=5, height=45, width=37)
    inputs = case.inputs(backend)
    results, threads = [], torch.get_num_threads()
    torch.set_num_threads(5)  # threads take spans in whatever order they come
    for _ in range(2):
        torch.manual_seed(3)
        results.append(run(inputs, backend, rate=0.2))
    torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


@pytest.mark.skipif(
    sys.platform != "linux"
    or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20 * 2**30,
    reason="needs Linux and 20 GiB of memory",
)
def test_numba_offsets_past_32_bits():
    torch.use_deterministic_algorithms(False)  # pages that are only read then take no memory
    one, *rest = (t.detach() for t in Case(elements=1, outputs=1, window=1, width=999).inputs())
    many = torch.empty(2**31 // one.numel() + 2, *one.shape[1:])
    many[-1:] = one
    assert torch.equal(local_attention(many, *rest, scale=SCALE)[-1:], one[:, 2])


@needs_cuda
def test_triton_offsets_past_32_bits():
    case = Case(channels=64, heads=4, height=64, width=64)
    one, *rest = case.inputs("triton", torch.bfloat16)
    batch = 2**31 // one.numel() + 2
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of GPU memory")
    many = one.detach().repeat(batch, 1, 1, 1, 1, 1, 1).requires_grad_()
    out = local_attention(many, *rest, scale=SCALE)
    (grad,) = torch.autograd.grad(out, many, out.detach())
    assert error(out[-1], out[0]) < 1e-3
    assert error(grad[-1], grad[0]) < 1e-3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_triton_on_another_device_than_the_current_one():
    inputs = [t.to("cuda:1") for t in Case().inputs("triton")]
    assert_matches(run(inputs, "triton"), oracle(inputs))


@pytest.mark.parametrize(
    ("position", "change", "kind", "message"),
    [
        (0, lambda t: t[:, :2], ValueError, "qkv must have the shape"),
        (0, lambda t: t[..., :0], ValueError, "qkv must have the shape"),
        (0, lambda t: t.long(), TypeError, "qkv must have a floating-point dtype"),
        (
            0,
            lambda t: t.double(),
            ValueError,
            "numba backend takes the dtypes .* not torch.float64",
        ),
        (0, lambda t: t[..., :1, :1].expand(-1, -1, -1, -1, -1, 2**15, 2**15), ValueError, "limit"),
        (1, lambda t: t[..., :2], ValueError, "embeddings must have the shape"),
        (1, lambda t: t.to("meta"), ValueError, "embeddings is on device meta"),
        (2, lambda t: t[..., :2, :2], ValueError, "window must be an odd"),
        (2, lambda t: t.int(), TypeError, "window_slots must have the dtype"),
        (2, lambda t: t + 9, IndexError, "outside the 9 embeddings"),
        (3, lambda t: t - 9, IndexError, "outside the 9 embeddings"),
        (3, lambda t: t[:1], ValueError, "group_slots must have the shape"),
    ],
)
def test_bad_tensors_are_named(position, change, kind, message):
    inputs = Case().inputs()
    inputs[position] = change(inputs[position])
    with pytest.raises(kind, match=message):
        local_attention(*inputs, scale=SCALE, backend="numba")


def test_bad_settings_are_named(monkeypatch):
    inputs = Case().inputs()
    with pytest.raises(ValueError, match="unknown backend 'cuda'"):
        local_attention(*inputs, scale=SCALE, backend="cuda")
    with pytest.raises(ValueError, match="dropout rate"):
        local_attention(*inputs, scale=SCALE, dropout=1.5)
    with pytest.raises(ValueError, match="numba backend takes CPU tensors, not device meta"):
        local_attention(*(t.to("meta") for t in inputs), scale=SCALE, backend="numba")
    with pytest.raises(ValueError, match="129 elements is past the limit"):
        local_attention(*replace(Case(), outputs=129).inputs(), scale=SCALE)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=r"triton backend (takes CUDA tensors|needs the triton)"):
        local_attention(*inputs, scale=SCALE, backend="triton")
