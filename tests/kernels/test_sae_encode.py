import pytest
import torch

from gevit_kernels import SparseRows, sparse_decode, sparse_encode
from tests.helpers import BACKENDS, device_for, error, needs_triton


def dense_autoencoder(inputs, weight, bias, centre, vectors, k=None, threshold=None):
    codes = ((inputs - centre) @ weight.T + bias).relu()
    if k:
        codes = codes.scatter(1, codes.argsort(dim=1, descending=True, stable=True)[:, k:], 0)
    codes = codes if threshold is None else codes * (codes > threshold.to(codes))
    return codes, codes @ vectors


def fused_autoencoder(inputs, weight, bias, centre, vectors, backend, k=None, threshold=None):
    threshold = threshold if threshold is None else threshold.to(weight)
    codes = sparse_encode(inputs, weight, bias, k, threshold, centre, backend)
    codes.check()
    assert (codes.values > 0).all()
    assert (codes.columns.diff()[codes.row_numbers.diff() == 0] > 0).all()
    return codes.to_dense(), sparse_decode(codes, vectors, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("count", "width", "latents", "activation"),
    [
        (1, 3, 17, 1),
        (19, 139, 101, 5),
        (9, 20, 70, 69),
        (21, 7, 50, "relu"),
        (11, 70, 300, "threshold"),
    ],
)
def test_codes_and_gradients(backend, count, width, latents, activation, poisoned_memory):
    options = {"k": activation} if isinstance(activation, int) else {}
    if activation == "threshold":
        options["threshold"] = (1.5 + torch.rand(latents)) * (2 * width) ** 0.5
    shapes = (count, width), (latents, width), (latents,), (width,), (latents, width)
    tensors, grad = [torch.randn(shape) for shape in shapes], torch.randn(count, width)

    exact = [tensor.double().requires_grad_() for tensor in tensors]
    expected = dense_autoencoder(*exact, **options)
    leaves = [tensor.to(device_for(backend)).requires_grad_() for tensor in tensors]
    actual = fused_autoencoder(*leaves, backend, **options)
    actual += torch.autograd.grad(actual[1], leaves, grad.to(actual[1]))
    expected += torch.autograd.grad(expected[1], exact, grad.double())
    for ours, theirs in zip(actual, expected, strict=True):
        assert error(ours, theirs) < 2e-6


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("k", [1, 6, 40])
def test_ties_go_to_the_lower_latent_and_rows_may_be_empty(backend, k):
    inputs, weight = torch.randint(-1, 2, (9, 4)).float(), torch.randint(-1, 2, (45, 4)).float()
    inputs[3] = 0
    tensors = inputs, weight, torch.zeros(45), torch.zeros(4), weight
    actual = fused_autoencoder(*(t.to(device_for(backend)) for t in tensors), backend, k)
    for ours, theirs in zip(actual, dense_autoencoder(*tensors, k), strict=True):
        assert torch.equal(ours.cpu(), theirs)


@needs_triton
def test_triton_encodes_alike_a_few_rows_at_a_time(monkeypatch, poisoned_memory):
    monkeypatch.setattr("gevit_kernels.sae_encode.gpu.CACHED_FLOATS", 1)
    tensors = torch.randn(131, 4), torch.randn(9, 4), torch.randn(9)
    codes = sparse_encode(*(t.to(device_for("triton")) for t in tensors), backend="triton")
    assert error(codes.to_dense(), torch.nn.functional.linear(*tensors).relu()) < 2e-6


@pytest.mark.parametrize("count", [2, 37])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e9])
def test_the_coarse_product_loses_no_winner(count, scale, poisoned_memory):
    """The latents differ by less than int16 can tell."""
    weight = torch.randn(1, 50) + 2e-5 * torch.randn(400, 50)
    inputs, bias = scale * (weight[0] + torch.randn(count, 50)), torch.zeros(400)
    codes = sparse_encode(inputs, weight, bias, k=6)
    exact = inputs.double() @ weight.double().T
    kept = exact.gather(1, codes.columns.long().view(count, 6))
    assert error(kept.sort(descending=True).values, exact.topk(6).values) < 1e-7


def test_a_rows_code_does_not_depend_on_its_batch():
    inputs, weight, bias = torch.randn(2100, 33), torch.randn(4096, 33), torch.randn(4096)
    whole = sparse_encode(inputs, weight, bias, k=8)
    for row in 0, 2099:
        alone = sparse_encode(inputs[row : row + 1], weight, bias, k=8)
        assert torch.equal(alone.to_dense(), whole[row : row + 1].to_dense())


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_rows(backend):
    weight = torch.randn(9, 4, device=device_for(backend), requires_grad=True)
    codes = sparse_encode(weight.detach()[:0], weight, weight[:, 0], k=2, backend=backend)
    sparse_decode(codes, weight, backend).sum().backward()
    assert codes.shape == (0, 9)
    assert not weight.grad.any()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (torch.full((2, 4), torch.nan), "NaN"),
        (torch.full((2, 4), torch.inf), "infinity"),
        (torch.ones(2, 5), "width 4"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    with pytest.raises(ValueError, match=message):
        sparse_encode(inputs, torch.randn(9, 4), torch.randn(9), k=2)


def test_a_bad_weight_is_named():
    with pytest.raises(ValueError, match="weights hold NaN"):
        sparse_encode(torch.randn(5, 4), torch.randn(99, 4).log(), torch.randn(99), k=2)


def test_sparse_rows_behave_as_their_matrix():
    dense = torch.randn(12, 9).relu() * (torch.rand(12, 1) < 0.7)
    rows, picked = SparseRows.of(dense.to_sparse()), torch.tensor([7, 0, 7, 11])
    for actual, expected in [
        (rows[picked], dense[picked]),
        (SparseRows.join([rows[:5], rows[5:5], rows[5:]]), dense),
        (rows.transposed(), dense.T),
        (rows.where(rows.values > 0.5), dense * (dense > 0.5)),
        (rows.to_coo(), dense),
    ]:
        assert torch.equal(actual.to_dense(), expected)
