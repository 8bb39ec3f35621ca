import pytest
import torch

from gevit_kernels import local_attention
from gevit_kernels.attention.dropout import draw_keys
from tests.helpers import BACKENDS, FUSED, device_for
from tests.kernels.cases import SCALE, Case, assert_matches, keep_mask, oracle, run

LARGE = Case(batch=2, heads=3, elements=4, outputs=4, window=5, height=24, width=24)


def seeded_mask(case, rate, device="cpu"):
    """The mask of the first call after `torch.manual_seed(5)`."""
    torch.manual_seed(5)
    return keep_mask(case, draw_keys(case.elements * case.window**2, device), rate)


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize(
    "case",
    [
        Case(batch=2),
        Case(spread=9.0),
        Case(elements=1, outputs=5, channels=1),
        Case(heads=1, height=2),  # lower than the window
    ],
)
def test_forward_and_backward_use_the_defined_mask(backend, case):
    inputs, rate = case.inputs(backend), 0.3
    expected = oracle(inputs, seeded_mask(case, rate, device_for(backend)).double() / (1 - rate))
    torch.manual_seed(5)
    assert_matches(run(inputs, backend, rate), expected)


@pytest.mark.parametrize("backend", FUSED)
def test_the_mask_does_not_depend_on_how_the_work_is_cut(monkeypatch, backend):
    case = Case(height=40, width=31) if backend == "numba" else Case()
    if backend == "triton":
        monkeypatch.setattr("gevit_kernels.attention.gpu_plan.SCRATCH_FLOATS", 1000)
    inputs = case.inputs(backend)
    expected = oracle(inputs, seeded_mask(case, 0.5, device_for(backend)).double() * 2)
    torch.manual_seed(5)
    assert_matches(run(inputs, backend, 0.5), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_masks_differ_between_calls_and_repeat_under_a_seed(backend):
    inputs = Case(heads=1).inputs(backend)

    def two_calls():
        torch.manual_seed(7)
        return [local_attention(*inputs, scale=SCALE, dropout=0.2, backend=backend) for _ in "12"]

    first, second = two_calls()
    assert not torch.equal(first, second)
    assert all(map(torch.equal, (first, second), two_calls()))


@pytest.mark.parametrize("backend", BACKENDS)
def test_rate_one_drops_everything(backend):
    assert not any(t.any() for t in run(Case(heads=1).inputs(backend), backend, rate=1.0))


@pytest.mark.parametrize("rate", [0.003, 0.1, 0.5, 0.9])
def test_the_rate_is_right_overall_and_for_each_entry(rate):
    dropped = (~seeded_mask(LARGE, rate)).flatten(0, 3).flatten(1).double()  # [pixels, entries]
    deviation = (rate * (1 - rate)) ** 0.5
    assert abs(dropped.mean() - rate) < 4 * deviation / dropped.numel() ** 0.5
    assert (dropped.mean(0) - rate).abs().max() < 6 * deviation / len(dropped) ** 0.5


def test_draws_are_independent():
    dropped = (~seeded_mask(LARGE, 0.1)).double()
    centred = (dropped - 0.1) / 0.3
    for axis in range(centred.dim()):
        pairs = centred.narrow(axis, 0, 1) * centred.narrow(axis, 1, 1)
        assert abs(pairs.mean()) < 4 / pairs.numel() ** 0.5

    # The draws of one row share a word: test every pair of them, and the spread of their count.
    rows = centred.flatten(0, 5).flatten(1)
    correlations = (rows.T @ rows / len(rows)).fill_diagonal_(0)
    assert correlations.abs().max() < 5.5 / len(rows) ** 0.5
    assert rows.sum(1).var() == pytest.approx(rows.shape[1], rel=0.03)
