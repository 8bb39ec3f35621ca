import json

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from sae import SparseAutoencoder, batches, read_embeddings, train
from sae.embeddings import Embeddings
from sae.training import Trainer
from tests.helpers import SHARED, error, needs_shared

WIDTH, LATENTS = 12, 40


def planted(count=3000):
    """Each row mixes three of 24 directions."""
    directions = F.normalize(torch.randn(24, 32))
    chosen = torch.rand(count, 24).argsort(1)[:, :3]
    return torch.zeros(count, 24).scatter(
        1, chosen, 1 + torch.rand(count, 3)
    ) @ directions + 2, directions


@pytest.mark.parametrize(
    ("kind", "scale"), [("topk", 1), ("topk", 1e-4), ("batchtopk", 1), ("relu", 1)]
)
def test_training_finds_planted_directions(kind, scale, tmp_path):
    x, directions = planted()
    settings = {"steps": 400, "learning_rate": 0.01, "l1": 0.01 * (kind == "relu")}
    model, quality = train(x * scale, 48, kind, k=3, **settings)
    assert quality.unexplained_variance < 0.1
    assert quality.l0 == pytest.approx(3, abs=4 if kind == "relu" else 0.5)
    assert (directions @ model.decoder_weight.T).amax(1).median() > 0.95
    assert error(model.decoder_weight.norm(dim=1), torch.ones(48)) < 1e-6

    model.save(tmp_path / "model")
    model.export_saelens(tmp_path / "lens")
    for name in "model", "lens":
        loaded = SparseAutoencoder.load(tmp_path / name)
        assert loaded.kind == kind.replace("batchtopk", "jumprelu")
        assert loaded.fingerprint == model.fingerprint
        assert torch.equal(loaded(x * scale)[0], model(x * scale)[0])


def test_whitening_is_folded_into_the_weights():
    x = planted()[0] * torch.logspace(-1, 1, 32)
    assert (
        train(x, 48, k=3, steps=400, learning_rate=0.01, whiten=0.5)[1].unexplained_variance < 0.1
    )


def test_the_same_seed_trains_the_same_model():
    x = planted(100)[0]
    first, second, other = (train(x, 48, k=3, steps=9, seed=seed)[0] for seed in (1, 1, 2))
    assert first.fingerprint == second.fingerprint != other.fingerprint


def test_dead_latents_come_back():
    x = planted(500)[0]
    model = train(x, 48, k=3, steps=30)[0]
    model.encoder_bias.data[10:] = -100
    trainer = Trainer(model, 0.001, 0)
    trainer.step(x)
    trainer.revive(x, torch.Generator().manual_seed(0))
    assert len(model.encode(x).indices()[1].unique()) >= 45


def test_batchtopk_keeps_the_largest_of_the_whole_batch():
    model, x = SparseAutoencoder(WIDTH, 90, "batchtopk", k=2), torch.randn(20, WIDTH)
    x[3] *= 50  # it takes more than a row offers at first
    activations = model.encode(x).to_dense()
    least = activations.flatten().topk(40).values[-1]
    assert torch.equal(model(x)[1].to_dense(), activations * (activations >= least))
    assert (model.threshold == least).all()


def test_gradients_pass_through_the_sparse_codes():
    model, x = SparseAutoencoder(WIDTH, LATENTS, k=3), torch.randn(7, WIDTH)
    expected, *others = (
        torch.autograd.grad(out.square().sum(), list(model.parameters()))
        for out in (
            model(x)[0],
            model.decode(model.encode(x)),
            model.decode(model.encode(x).to_dense()),
        )
    )
    assert all(
        error(*pair) < 1e-5 for other in others for pair in zip(other, expected, strict=True)
    )


def test_a_stream_reads_a_bounded_part_and_shows_each_row(monkeypatch):
    class OnDisk:
        shape = 5000, 1

        def __getitem__(self, rows):
            reads.append(rows)
            return np.arange(5000)[rows, None]

    reads = []
    monkeypatch.setattr(batches, "BUFFER_FLOATS", 1000)
    stream = batches.Stream(Embeddings(OnDisk()), torch.Generator().manual_seed(0))
    source = stream.batches(10)
    seen = set(next(source).flatten().tolist())
    assert sum(rows.stop - rows.start for rows in reads) <= 1000 + batches.RUN
    seen.update(*(next(source).flatten().tolist() for _ in range(2000)))
    held = set(stream.held_out().flatten().tolist())
    assert (len(seen), len(held), len(seen | held)) == (4500, 500, 5000)


def top(activations, k):
    return activations.relu() * (activations >= activations.topk(k).values[:, -1:])


def write_folder(folder, name, tensors, **config):
    safetensors.torch.save_file({key: t.contiguous() for key, t in tensors.items()}, folder / name)
    (folder / "cfg.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "kind", ["dtn", "dtn flat", "sparsify", "lens", "lens old", "lens rescaled"]
)
def test_foreign_files_compute_their_own_formulas(kind, tmp_path):
    encoder, decoder = torch.randn(2, LATENTS, WIDTH)
    bias = torch.randn(LATENTS)
    centre = torch.randn(WIDTH)
    x = torch.randn(9, WIDTH)
    path = tmp_path
    before = (x - centre) @ encoder.T + bias
    lens = {"W_enc": encoder.T, "b_enc": bias, "W_dec": decoder, "b_dec": centre}
    if kind.startswith("dtn"):
        state = {"encoder._weight": encoder, "encoder._bias": bias, "decoder._weight": decoder.T}
        state |= {"tied_bias": centre, "pre_encoder_bias._bias_reference": centre}
        path, codes = tmp_path / "sae.pt", before.relu()
        torch.save({name: t[None] if kind == "dtn" else t for name, t in state.items()}, path)
    elif kind == "sparsify":
        state = {"encoder.weight": encoder, "encoder.bias": bias, "W_dec": decoder, "b_dec": centre}
        write_folder(path, "sae.safetensors", state, k=5, num_latents=0, activation="topk")
        codes = top(before, 5)
    elif kind == "lens":
        lens["threshold"], before = 3 * torch.rand(LATENTS), x @ encoder.T + bias
        write_folder(
            path,
            "sae_weights.safetensors",
            lens,
            architecture="jumprelu",
            apply_b_dec_to_input=False,
        )
        codes = before * (before > lens["threshold"])
    elif kind == "lens old":
        config = {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 4}}
        write_folder(path, "sae_weights.safetensors", lens, architecture="standard", **config)
        codes = top(before, 4)
    else:
        config = {"architecture": "topk", "k": 4, "rescale_acts_by_decoder_norm": True}
        write_folder(path, "sae_weights.safetensors", lens, **config)
        codes, decoder = top(before * decoder.norm(dim=1), 4), F.normalize(decoder)
    model = SparseAutoencoder.load(path)
    assert error(model.encode(x).to_dense(), codes) < 1e-6
    assert error(model.decode(codes), codes @ decoder + centre) < 1e-6


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("sae_weights.safetensors", "architecture", "gated"),
        ("sae_weights.safetensors", "normalize_activations", "layer_norm"),
        ("sae.safetensors", "activation", "groupmax"),
        ("sae.safetensors", "transcode", True),
    ],
)
def test_unsupported_options_are_refused_by_name(name, option, value, tmp_path):
    write_folder(tmp_path, name, {}, **{option: value})
    with pytest.raises(ValueError, match=f"{option}={value!r}"):
        SparseAutoencoder.load(tmp_path)


def test_embeddings_are_read_from_each_format(tmp_path):
    vectors, names = torch.randn(5, 6).half(), [f"é{number}.jpg" for number in range(5)]
    np.save(tmp_path / "a.npy", vectors.numpy())
    safetensors.torch.save_file({"anything": vectors}, tmp_path / "a.safetensors")
    torch.save({"embeddings": vectors[:, None], "image_paths": names}, tmp_path / "named.PT")
    Embeddings(vectors, names).export_hdf5(tmp_path / "named.h5")
    Embeddings(vectors, names).save(tmp_path / "named.safetensors")
    with h5py.File(tmp_path / "named.h5") as file:
        assert (set(file), file["vectors"].dtype) == ({"vectors", "image_names"}, np.float32)
    for path in list(tmp_path.iterdir()):
        embeddings = read_embeddings(path)
        assert torch.equal(embeddings[1:4], vectors[1:4].float())
        assert embeddings.names == (names if path.stem == "named" else None)
        (cut := path.with_stem("cut")).write_bytes(path.read_bytes()[:-30])
        with pytest.raises(ValueError, match=cut.name):
            read_embeddings(cut)


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    torch.save({"embeddings": Trap()}, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([Trap()]))
    for read, name in (
        (read_embeddings, "a.pt"),
        (read_embeddings, "a.npy"),
        (SparseAutoencoder.load, "a.pt"),
    ):
        with pytest.raises(ValueError, match=name):
            read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@needs_shared
def test_spires_embeddings_open():
    embeddings = read_embeddings(SHARED / "retrieval/spire_clip_embeddings.pt")
    assert (embeddings[:].shape, len(embeddings.names)) == ((200, 512), 200)
