"""Search, encoding and training beside their peers. Both sides get the same codes.

A peer that would take minutes gets fewer queries, and the times are compared for each query.
"""

from functools import cache, partial
from pathlib import Path

import pytest
import scipy.sparse
import torch
import torch.nn.functional as F

from benchmarks.measure import measure
from benchmarks.workloads import DEVICE
from gevit.measuring import free_bytes
from gevit_kernels import SparseRows, pairwise_l1
from sae import Index, SparseAutoencoder
from sae.codes import as_matrix
from sae.training import Trainer

REAL_CODES = Path(__file__).parents[2] / "shared/retrieval/dinov2_topk32_codes.npz"
WIDTH, LATENTS, ACTIVE, K, MILLION = 512, 4096, 32, 10, 10**6
ON_CPU = DEVICE.type == "cpu"
PEERS = (
    {"sparse": ["faiss", "scikit-learn"], "dense": ["faiss"]}
    if ON_CPU
    else {"sparse": ["torch"], "dense": ["torch"]}
)
full = pytest.mark.full


def run(benchmark, work, implementation, function, count=1, **options):
    benchmark.group = work
    benchmark.extra_info.update(name=work, search=implementation, count=count)
    measure(benchmark, function, **options)


def need_room_for_dense(count):
    if (needed := 4.6 * count * LATENTS) > free_bytes(DEVICE):
        pytest.skip(f"the dense codes need {needed / 1e9:.0f} GB")


@cache
def real_codes():
    if not REAL_CODES.exists():
        pytest.skip("the real codes, in ../shared, are absent")
    return as_matrix(scipy.sparse.load_npz(REAL_CODES))


@cache
def made_codes(count, seed=0):
    """With the real codes' statistics: the busiest latent fires in 31% of the rows, a query's
    postings add up to 0.67 of them, and a row's sum is near 56. No row has a close neighbour."""
    generator = torch.Generator().manual_seed(seed)
    ranks = torch.arange(LATENTS)
    chances = (ranks + 0.68) ** -0.532
    parts = []
    for start in range(0, count, 2**17):
        rows = min(2**17, count - start)
        drawn = torch.multinomial(chances, rows * (ACTIVE + 12), True, generator=generator).view(
            rows, -1
        )
        ordered, order = drawn.short().sort(stable=True)
        is_new = F.pad(ordered.diff() > 0, (1, 0), value=True)
        places = torch.zeros_like(is_new).scatter(1, order, is_new).cumsum(1).gather(1, order)
        is_kept = (is_new & (places <= ACTIVE)).flatten()
        values = 0.9 + 0.5 * torch.randn(is_kept.shape, generator=generator).exp()
        offsets = torch.arange(rows + 1) * drawn.shape[1]
        parts.append(SparseRows(offsets, ordered.flatten(), values, LATENTS).where(is_kept))
    return SparseRows.join(parts)


def searcher(implementation, rows, queries, metric="l1"):
    if implementation == "ours":
        index = Index.from_codes(rows, metric, device=DEVICE)
        return partial(index.search, queries.to(DEVICE), K)
    if implementation == "scikit-learn":
        distances = pytest.importorskip("sklearn.metrics.pairwise").manhattan_distances
        pair = [
            scipy.sparse.csr_array((m.values, m.columns.int(), m.offsets.int()), m.shape)
            for m in (queries, rows)
        ]
        return lambda: distances(*pair).argpartition(K)[:, :K]
    need_room_for_dense(len(rows) * rows.shape[1] / LATENTS)
    if implementation == "torch":
        left, right = (matrix.to(DEVICE).to_dense() for matrix in (queries, rows))
        if metric == "cosine":
            return lambda: (left @ right.T).topk(K)
        return lambda: torch.cdist(left, right, p=1).topk(K, largest=False)
    faiss = pytest.importorskip("faiss")
    flat = faiss.IndexFlat(
        rows.shape[1], faiss.METRIC_L1 if metric == "l1" else faiss.METRIC_INNER_PRODUCT
    )
    flat.codes.resize(4 * len(rows) * rows.shape[1])  # growing would need the 16 GB twice
    flat.codes.resize(0)
    for start in range(0, len(rows), 2**14):
        flat.add(rows[start : start + 2**14].to_dense().numpy())
    return partial(flat.search, queries.to_dense().numpy(), K)


@pytest.mark.parametrize("implementation", ["ours", *PEERS["sparse"]])
@pytest.mark.parametrize("size", ["real", pytest.param("million", marks=full)])
def test_sparse_search(benchmark, size, implementation):
    count = {"ours": 1000, "faiss": 8, "scikit-learn": 16, "torch": 64}[implementation]
    if size == "real":
        work, rows = "Sparse L1, 102,400 real codes", real_codes()
        queries = rows[
            torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]
        ]
    else:
        work, rows, queries = "Sparse L1, a million rows", made_codes(MILLION), made_codes(count, 1)
    run(
        benchmark,
        work,
        implementation,
        searcher(implementation, rows, queries),
        count,
        warm_up=implementation == "ours",
    )


@pytest.mark.parametrize("count", [1, pytest.param(50_000, marks=full)])
def test_a_million_rows(benchmark, count):
    search = searcher("ours", made_codes(MILLION), made_codes(count, 1))
    work = "One query" if count == 1 else f"{count:,} queries"
    run(benchmark, f"{work} on a million rows", "ours", search, warm_up=count == 1)


@pytest.mark.parametrize("step", ["Build", "Open", "Open and search"])
def test_an_index_of_a_million_rows(benchmark, step, tmp_path):
    rows, path = made_codes(MILLION), tmp_path / "index"
    Index.from_codes(rows).save(path)
    benchmark.extra_info["file_bytes"] = path.stat().st_size
    steps = {
        "Build": lambda: Index.from_codes(rows, device=DEVICE).search(rows[:1]),
        "Open": lambda: Index.load(path, DEVICE),
        "Open and search": lambda: Index.load(path, DEVICE).search(rows[:1]),
    }
    run(benchmark, f"{step} an index of a million rows", "ours", steps[step])


@pytest.mark.parametrize("implementation", ["ours", *PEERS["dense"]])
@pytest.mark.parametrize("metric", ["l1", "cosine"])
@pytest.mark.parametrize(
    ("count", "rows", "width"),
    [
        (200, 100_000, 512),
        (1, 100_000, 512),
        pytest.param(10, 300_000, 384, marks=full),
        pytest.param(100, 20_000, 4096, marks=full),
        pytest.param(2000, 50_000, 48, marks=full),
    ],
)
def test_dense_search(benchmark, count, rows, width, metric, implementation):
    torch.manual_seed(0)
    search = searcher(
        implementation, F.normalize(torch.randn(rows, width)), torch.randn(count, width), metric
    )
    work = f"{'Dense L1' if metric == 'l1' else 'Cosine'}, {count:,} by {rows:,} rows of {width:,}"
    run(benchmark, work, implementation, search)


def eager_top(model, x):
    return F.linear(x - model.decoder_bias, model.encoder_weight, model.encoder_bias).topk(
        ACTIVE, sorted=False
    )


@pytest.mark.parametrize("implementation", ["ours", "torch"])
@pytest.mark.parametrize("count", [1, 256, 4096, 65_536, pytest.param(MILLION, marks=full)])
def test_encoding(benchmark, count, implementation):
    model = SparseAutoencoder(WIDTH, LATENTS).to(DEVICE)
    x = torch.randn(count, WIDTH, device=DEVICE)
    need_room_for_dense(count * (implementation == "torch"))
    encode = model.encode if implementation == "ours" else lambda x: eager_top(model, x)
    work = f"Encoding {count:,} rows" if count > 1 else "Encoding one row"
    run(
        benchmark, work, implementation, torch.no_grad()(lambda: encode(x)), warm_up=count < MILLION
    )


class Dense(SparseAutoencoder):
    def forward(self, x):
        values, latents = eager_top(self, x)
        codes = x.new_zeros(len(x), LATENTS).scatter(1, latents, values.relu())
        return codes @ self.decoder_weight + self.decoder_bias, SparseRows(
            None, latents, values, LATENTS
        )


def sparsify_step(x, monkeypatch):
    monkeypatch.setenv("SPARSIFY_DISABLE_TRITON", str(int(ON_CPU)))
    sparsify = pytest.importorskip("sparsify")
    model = sparsify.Sae(WIDTH, sparsify.SaeConfig(num_latents=LATENTS, k=ACTIVE), DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        model(x).fvu.backward()
        model.remove_gradient_parallel_to_decoder_directions()
        optimizer.step()
        model.set_decoder_norm_to_unit_norm()

    return step


@pytest.mark.parametrize("implementation", ["ours", "torch", "sparsify"])
@pytest.mark.parametrize("batch", [256, 4096] if ON_CPU else [256, 4096, 32_768])
def test_training_step(benchmark, batch, implementation, monkeypatch):
    x = torch.randn(batch, WIDTH, device=DEVICE)
    trainer = Trainer(
        (SparseAutoencoder if implementation == "ours" else Dense)(WIDTH, LATENTS).to(DEVICE),
        1e-3,
        0,
    )
    step = (
        sparsify_step(x, monkeypatch) if implementation == "sparsify" else lambda: trainer.step(x)
    )
    run(benchmark, f"TopK training step, batch {batch:,}", implementation, step)


@pytest.mark.parametrize("implementation", ["ours", "torch"])
def test_pairwise_distances(benchmark, implementation):
    pair = [torch.randn(1000, WIDTH, device=DEVICE, requires_grad=True) for _ in range(2)]
    distances = pairwise_l1 if implementation == "ours" else lambda *pair: torch.cdist(*pair, p=1)
    work = "Pairwise L1 and its gradients, 1,000 by 1,000"
    run(benchmark, work, implementation, lambda: torch.autograd.grad(distances(*pair).sum(), pair))
