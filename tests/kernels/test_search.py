import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gevit_kernels import SearchTable, SparseRows, pairwise_l1
from tests.helpers import BACKENDS, COMPILED, FUSED, device_for, error


def random_rows(count, width, density, signed=False, whole=False):
    """Small whole numbers make many ties."""
    values = torch.randint(1, 3, (count, width)).float() if whole else torch.rand(count, width)
    values *= torch.randn(count, width).sign() if signed else 1
    return values * (torch.rand(count, width) < density) * (torch.rand(count, 1) < 0.9)


def brute_force(queries, rows, metric):
    queries, rows = queries.double().numpy(), rows.double().numpy()
    if metric == "l1":
        return torch.tensor(np.array([np.abs(query - rows).sum(1) for query in queries])).float()
    lengths = np.sqrt((queries**2).sum(1)[:, None] * (rows**2).sum(1))
    return torch.tensor(1 - queries @ rows.T / np.where(lengths > 0, lengths, 1)).float()


def assert_finds_the_best(backend, queries, rows, metric, k, farthest=False):
    table = SearchTable(rows.to(device_for(backend)), metric, backend)
    distances, found = (result.cpu() for result in table.search(queries, k, farthest))
    expected = brute_force(queries, rows, metric)
    best, order = (-expected if farthest else expected).sort(stable=True)
    torch.testing.assert_close(distances, best[:, :k].abs(), rtol=2e-7, atol=1e-14)
    if metric == "l1":
        assert torch.equal(found, order[:, :k])
    else:  # parallel rows differ by float64's rounding
        torch.testing.assert_close(expected.gather(1, found), distances, rtol=2e-7, atol=1e-14)
        assert (found.diff()[distances.diff() == 0] > 0).all()
    return table


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("metric", ["l1", "cosine"])
@pytest.mark.parametrize("density", [0.08, 0.9])
def test_search_agrees_with_brute_force(backend, metric, density, poisoned_memory):
    @settings(max_examples=6 if backend == "triton" else 25)
    @given(st.integers(0, 2**31), st.booleans(), st.booleans(), st.booleans())
    def check(seed, signed, whole, farthest):
        torch.manual_seed(seed)
        most = (70, 9, 40) if backend == "triton" else (300, 70, 90)
        count, asked, width = (int(torch.randint(1, limit, ())) for limit in most)
        rows, queries = (random_rows(n, width, density, signed, whole) for n in (count, asked))
        rows[::5], queries[0] = rows[0].clone(), rows[0]
        k = [1, 7, count + 3][seed % 3]
        assert_finds_the_best(backend, queries, rows, metric, k, farthest)

    check()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("metric", ["l1", "cosine"])
@pytest.mark.parametrize("density", [0.08, 1])
def test_duplicates_are_at_zero_and_near_ones_are_told_apart(backend, metric, density):
    row = torch.randn(1, 130).mul(8).exp() * (torch.rand(130) < density)
    rows = row * (1 + 1e-6 * torch.randn(140, 130))
    rows[[17, 131]] = row
    table = assert_finds_the_best(backend, row, rows, metric, 5)
    matches = table.within(row, 0)
    assert {17, 131} <= set(matches.rows.tolist())
    assert not matches.distances.any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_with_nothing_in_common_can_be_the_nearest(backend):
    rows = torch.zeros(3, 64)
    rows[0, 0], rows[1, 9] = 50, 0.5
    table = SearchTable(rows.to(device_for(backend)), backend=backend)
    distances, found = table.search(torch.eye(64)[:1], 2)
    assert (distances.tolist(), found.tolist()) == ([[1, 1.5]], [[2, 1]])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("density", [0.1, 0.9])
def test_within_lists_every_match(backend, density):
    rows, queries = (random_rows(count, 20, density, whole=True) for count in (150, 3))
    expected = brute_force(queries, rows, "l1")
    radius = float(expected.median())
    matches = SearchTable(rows.to(device_for(backend)), backend=backend).within(queries, radius)
    pairs = [(q, float(expected[q, r]), r) for q, r in (expected <= radius).nonzero().tolist()]
    assert list(zip(*(part.tolist() for part in matches), strict=True)) == sorted(pairs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nothing_to_search(backend):
    empty = SearchTable(torch.empty(0, 8, device=device_for(backend)), backend=backend)
    assert empty.search(torch.rand(3, 8), 5)[1].shape == (3, 0)
    assert not len(empty.within(torch.rand(3, 8), 9).rows)
    table = SearchTable(torch.rand(4, 8, device=device_for(backend)), backend=backend)
    assert table.search(torch.empty(0, 8), 2)[0].shape == (0, 2)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("asked", [1, 40])
def test_clustered_rows_over_several_blocks(threads, asked):
    """Near rows let the search skip lists, and a lone query splits the rows among the threads."""
    centres = random_rows(30, 200, 0.06) + 0.1 * (torch.arange(200) < 4)
    rows = centres[torch.randint(30, (9000,))] * (1 + 0.2 * torch.randn(9000, 200))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for shift in 0, 1:
            assert_finds_the_best("numba", rows[-asked:] * 1.01 + shift, rows + shift, "l1", 10)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("asked", [2, 20, 70])
@pytest.mark.parametrize("metric", ["l1", "cosine"])
def test_wide_rows_that_lie_close_together(backend, asked, metric):
    rows = 100 + torch.randn(1, 1100) + 1e-3 * torch.randn(300, 1100)
    assert_finds_the_best(backend, rows[:asked] + 1e-3, rows, metric, 4)


def test_columns_that_share_a_list():
    rows = torch.zeros(3, 70_000)
    rows[0, 5], rows[1, 5 + 2**16], rows[2, [5, 5 + 2**16]] = 1, 1, 2
    assert_finds_the_best("numba", rows, rows, "l1", 2)


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        (torch.full((1, 8), torch.nan), "queries hold NaN"),
        (torch.full((1, 8), -torch.inf).to_sparse(), "infinity"),
        (torch.full((1, 8), 1e20), "past the limit"),
        (torch.rand(1, 9), "width 9"),
        (torch.rand(1, 2, 8), "shape"),
        (SparseRows(torch.tensor([0, 1]), torch.tensor([8]).short(), torch.ones(1), 8), "range"),
    ],
)
def test_bad_queries_are_named(queries, message):
    with pytest.raises(ValueError, match=message):
        SearchTable(torch.rand(4, 8)).search(queries, 1)


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("shape", [(1, 1, 1), (13, 70, 21), (67, 5, 66)])
def test_pairwise_distances_and_gradients(backend, shape, poisoned_memory):
    left, right = torch.randn(shape[0], shape[2]).relu() + 1, torch.randn(shape[1:]).relu() - 1
    right[1:] += 2  # so that some entries are equal
    grad, results = torch.randn(shape[:2]), []
    for name, dtype in (backend, torch.float32), ("reference", torch.float64):
        inputs = [
            t.to(device_for(name), dtype).requires_grad_() for t in (left.clone(), right.clone())
        ]
        out = pairwise_l1(*inputs, backend=name)
        results.append((out, *torch.autograd.grad(out, inputs, grad.to(out))))
    for actual, expected in zip(*results, strict=True):
        assert error(actual, expected) < 1e-6
