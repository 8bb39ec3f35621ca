"""Files as each format version wrote them. A new version adds a folder, and none is rewritten."""

import pytest
import safetensors.torch
import torch

from gevit import load_model
from posthoc import Invariant
from sae import Index, SparseAutoencoder, read_embeddings
from tests.helpers import ROOT, error


@pytest.fixture(params=["format-1"])
def folder(request):
    return ROOT / "tests/fixtures" / request.param


@pytest.fixture
def expected(folder):
    return safetensors.torch.load_file(folder / "expected.safetensors")


def test_models_give_their_logits(folder, expected):
    model = load_model(folder / "model.safetensors", backend="reference")
    assert error(model(expected["images"]), expected["logits"]) < 1e-5
    wrapper = Invariant.load(folder / "wrapper.safetensors", model)
    assert error(wrapper(expected["images"]), expected["wrapped"]) < 1e-5


def test_autoencoders_and_indexes_give_their_results(folder, expected):
    embeddings = read_embeddings(folder / "embeddings.safetensors")
    autoencoder = SparseAutoencoder.load(folder / "autoencoder.safetensors")
    assert torch.equal(embeddings[:], expected["vectors"])
    assert error(autoencoder.encode(embeddings).to_dense(), expected["codes"]) < 1e-5

    distances, names = Index.load(folder / "index.safetensors").search_embeddings(
        embeddings, autoencoder, 3
    )
    assert error(distances, expected["distances"]) < 1e-5
    assert names[:, 0].tolist() == embeddings.names
    dense = Index.load(folder / "dense-index.safetensors")
    assert torch.equal(dense.search(expected["vectors"], 3)[1], expected["cosine_ids"])
