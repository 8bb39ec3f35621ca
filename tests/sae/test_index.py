import errno
import itertools
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import scipy.sparse
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from gevit_kernels import SparseRows
from sae import Index, ShardedIndex, SparseAutoencoder, train
from sae.embeddings import Embeddings
from sae.encoder_spec import EncoderSpec
from tests.helpers import ROOT, SHARED, needs_cuda, needs_shared


def tied_codes(count, density=0.1, width=24):
    return torch.randint(1, 3, (count, width)) * (torch.rand(count, width) < density).float()


def brute_force(queries, rows, k):
    distances, order = torch.cdist(queries.double(), rows.double(), p=1).float().sort(stable=True)
    return distances[:, :k], order[:, :k]


def assert_same(actual, expected):
    assert [part.tolist() for part in actual] == [part.tolist() for part in expected]


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.double,
        torch.Tensor.bfloat16,
        torch.Tensor.tolist,
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda codes: codes[:, None].clone().requires_grad_(),
        lambda codes: np.asfortranarray(codes.numpy().astype(">f8")),
        scipy.sparse.csr_matrix,
        scipy.sparse.coo_array,
    ],
)
def test_every_form_of_codes_gives_the_same(convert, normalise):
    codes = tied_codes(40)
    index = Index.from_codes(convert(codes), normalise=normalise)
    scaled = torch.nn.functional.normalize(codes, p=1) if normalise else codes
    assert_same(index.search(convert(codes[:5]), 6), brute_force(scaled[:5], scaled, 6))


@given(st.integers(0, 2**31), st.booleans())
def test_any_history_of_changes_matches_a_fresh_search(tmp_path_factory, seed, named):
    torch.manual_seed(seed)
    index, stored, queries = Index(24), {}, tied_codes(3)
    path = tmp_path_factory.mktemp("index") / "index.safetensors"
    for step, action in enumerate(torch.randint(4, (8,)).tolist()):
        if action < 2:
            codes = tied_codes(int(torch.randint(40 // (1 + step), ())), [0.1, 0.8][action])
            ids = [f"{step}/é{i}" if named else 100 * step - i for i in range(len(codes))]
            index.add(codes, ids)
            stored |= zip(ids, codes.clone(), strict=True)
            codes += 1
        elif action == 2:
            index.remove(gone := [one for one in stored if torch.rand(()) < 0.4])
            stored = {one: row for one, row in stored.items() if one not in gone}
        else:
            index.save(path)
            index = Index.load(path)
        ids, rows = list(stored), torch.stack([*stored.values(), queries[0]])[:-1]
        assert index.ids.tolist() == ids
        assert torch.equal(index.codes(ids), rows)
        distances, order = brute_force(queries, rows, len(ids))
        expected = np.array(ids, object)[order.numpy()]
        assert_same(index.search(queries, 7), (distances[:, :7], expected[:, :7]))
        near = distances <= 8
        assert_same(
            index.within(queries, 8),
            (near.nonzero()[:, 0], distances[near], expected[near.numpy()]),
        )


def test_pairs_and_the_farthest():
    index = Index.from_codes([[0, 1], [5, 0], [0, 1.5], [0, 1]], ids=list("abcd"))
    assert [part.tolist() for part in index.pairs(0.5)] == [[0, 0.5, 0.5], [*"aac"], [*"dcd"]]
    assert index.search([0, 1], 2, farthest=True)[1].tolist() == [["b", "c"]]


def test_a_refused_change_leaves_the_index_as_it_was():
    index = Index.from_codes(torch.eye(3), ids=[7, 8, 9])
    for change, message in [
        (lambda: index.add(torch.ones(2, 3), [1, 8]), "8 would be in the index twice"),
        (lambda: index.add(torch.ones(2, 3), [1, 1]), "twice"),
        (lambda: index.add(torch.ones(2, 3), [1]), "1 ids for 2 rows"),
        (lambda: index.add(torch.ones(1, 3), ["a"]), "integers"),
        (lambda: index.add(torch.ones(1, 3), [1.5]), "integers"),
        (lambda: index.add(torch.ones(1, 4)), "width 4"),
        (lambda: index.add([[0, torch.nan, 0]]), "NaN"),
        (lambda: index.remove([7, 4]), "no id 4"),
        (lambda: index.search(torch.ones(3), 0), "k must"),
    ]:
        with pytest.raises(ValueError, match=message):
            change()
        assert index.ids.tolist() == [7, 8, 9]
    index.remove(9)
    index.add(torch.ones(3))
    assert index.ids.tolist() == [7, 8, 10]


def test_codes_of_another_autoencoder_are_refused(tmp_path):
    ours, other, x = SparseAutoencoder(8, 64, k=4), SparseAutoencoder(8, 64, k=4), torch.randn(9, 8)
    ours.save(tmp_path / "ours")
    Index.from_codes(ours.encode(x)).save(tmp_path / "index")
    index, reloaded = Index.load(tmp_path / "index"), SparseAutoencoder.load(tmp_path / "ours")
    distances, ids = index.search_embeddings(x, reloaded, k=1)
    assert not distances.any()
    assert ids[:, 0].tolist() == list(range(9))
    for use in index.add, index.search, lambda _: index.search_embeddings(x, other):
        with pytest.raises(ValueError, match=f"autoencoder {ours.fingerprint}"):
            use(other.encode(x).detach())


def test_embeddings_of_another_encoder_are_refused():
    model, x = SparseAutoencoder(8, 64, k=np.int64(4)), torch.randn(9, 8)
    first, second = (
        Embeddings(x, encoder=EncoderSpec("clip", "clip", side, None, "")) for side in (32, 64)
    )
    with pytest.raises(ValueError, match="at 64 pixels"):
        Index.from_embeddings(first, model).search_embeddings(second, model, np.int64(1))


def test_a_full_disk_leaves_the_last_index(tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Index.from_codes(torch.eye(3)).save(path := tmp_path / "index")
    index = Index.load(path)
    index.add(torch.ones(3))
    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(OSError, match="No space"):
        index.save(path)
    assert len(Index.load(path)) == 3
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe on Linux only")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_moment_leaves_a_whole_index(tmp_path):
    def save_for_ever():
        for index in itertools.cycle(indexes):
            index.save(path)

    indexes = [Index.from_codes(torch.rand(count, 64)) for count in (3000, 5000)]
    path = tmp_path / "index"
    indexes[0].save(path)
    for delay in 0.1 * torch.rand(6):
        (writer := multiprocessing.get_context("fork").Process(target=save_for_ever)).start()
        writer.join(float(delay))
        writer.kill()
        writer.join()
        assert any(torch.equal(Index.load(path).rows, index.rows) for index in indexes)


def test_damaged_files_are_named(tmp_path):
    Index.from_codes(tied_codes(50)).save(path := tmp_path / "index")
    whole, tensors = path.read_bytes(), safetensors.torch.load(path.read_bytes())
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors["columns"][3] = 24
    newer = whole.replace(b'version\\": 1', b'version\\": 2')
    for content in whole[:-5], whole[:20], b"", safetensors.torch.save(tensors, metadata), newer:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"{path}.*(damaged|out of range|format 2)"):
            Index.load(path)


def search_as_a_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    whole, sharded = Index.load(f"{folder}/index"), ShardedIndex.load(f"{folder}/index")
    queries = whole.codes(whole.ids[::20])
    assert len(sharded.local) == 50 + rank
    for k, farthest in (9, False), (9, True), (200, False):
        assert_same(sharded.search(queries, k, farthest), whole.search(queries, k, farthest))
    assert_same(sharded.within(queries, 5), whole.within(queries, 5))
    with pytest.raises(ValueError, match="NaN"):
        sharded.search(queries * (torch.nan if rank else 1))
    dist.destroy_process_group()


def test_two_ranks_answer_as_one_index(tmp_path):
    Index.from_codes(tied_codes(101), ids=range(500, 399, -1)).save(tmp_path / "index")
    script = "from tests.sae.test_index import search_as_a_rank as run; run({}, {!r})"
    commands = [[sys.executable, "-c", script.format(rank, str(tmp_path))] for rank in (0, 1)]
    ranks = [subprocess.Popen(command, cwd=ROOT) for command in commands]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@needs_cuda
@pytest.mark.parametrize("kind", ["topk", "batchtopk", "relu"])
def test_training_and_search_on_cuda(kind, tmp_path):
    x = torch.randn(20_000, 8) @ torch.randn(8, 96)
    model, quality = train(x, 1024, kind, k=8, steps=300, whiten=0.2, device="cuda")
    assert quality.unexplained_variance < 0.5
    codes = model.cuda().encode(x)
    for metric in "l1", "cosine":
        Index.from_codes(codes, metric).save(tmp_path / "index")
        queries = codes.to_dense()[:300] * 1.1
        on_gpu, on_cpu = (
            Index.load(tmp_path / "index", d).search(queries) for d in ("cuda", "cpu")
        )
        torch.testing.assert_close(on_gpu[0].cpu(), on_cpu[0], rtol=2e-7, atol=1e-12)
        assert (on_gpu[1].cpu() == on_cpu[1]).float().mean() > 0.999


@needs_shared
def test_real_codes_sparse_and_dense():
    codes = scipy.sparse.load_npz(SHARED / "retrieval/dinov2_topk32_codes.npz")[:9000]
    dense = torch.load(SHARED / "retrieval/spire_dense_codes.pt", weights_only=True)[
        "sae_activations"
    ]
    for given_codes, rows in (codes, torch.tensor(codes.toarray())), (dense, dense[:, 0].detach()):
        index = Index.from_codes(given_codes)
        assert isinstance(index._segments[0][0].rows, SparseRows) == (given_codes is codes)
        assert_same(index.search(rows[:200:40], 10), brute_force(rows[:200:40], rows, 10))
