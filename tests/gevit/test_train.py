import gzip
import json
import struct

import pytest
import torch
from typer.testing import CliRunner

from gevit import load_model
from gevit.cli import app
from gevit.data import rotated_digits
from gevit.training import accuracy
from tests.helpers import SHARED, needs_shared


def write_idx(path, array):
    content = (
        struct.pack(f">4B{array.dim()}I", 0, 0, 8, array.dim(), *array.shape)
        + array.byte().numpy().tobytes()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)


def write_digits(folder, rename=lambda name: name):
    """Two classes that any turn keeps apart: a small disc, and a large one."""
    generator = torch.Generator().manual_seed(0)
    distance = torch.hypot(*torch.meshgrid(*[torch.arange(12) - 5.5] * 2, indexing="ij"))
    for split, count in ("train", 90), ("t10k", 20):
        labels = torch.arange(count) % 2
        images = (distance < 2 + 3 * labels.view(-1, 1, 1)) * torch.randint(
            200, 256, (count, 12, 12), generator=generator
        )
        write_idx(folder / rename(f"{split}-images-idx3-ubyte"), images)
        write_idx(folder / rename(f"{split}-labels-idx1-ubyte"), labels)
    return folder


def train(folder, *arguments):
    data = ["--data", str(write_digits(folder / "data")), "--out", str(folder / "run")]
    return CliRunner().invoke(
        app, ["train", *data, "--epochs", "3", "--batch-size", "8", *arguments]
    )


def test_bundled_digits_are_split_and_seeded():
    data, again, other = rotated_digits(), rotated_digits(), rotated_digits(seed=1)
    parts = data.train, data.validation, data.test
    assert [len(part) for part in parts] == [4000, 500, 500]
    assert all(part.labels.bincount(minlength=10).min() > 25 for part in parts)
    assert torch.cat([part.labels for part in parts]).bincount().tolist() == [500] * 10
    assert torch.equal(data.test.images, again.test.images)
    assert not torch.equal(data.test.images, other.test.images)
    # Upright ones are tall. Turned at random, their mean is as wide as it is tall.
    ones = data.train.images[data.train.labels == 1].float().mean((0, 1))
    assert (ones - ones.T).norm() < 0.2 * ones.norm()


@needs_shared
def test_reads_the_original_mnist_files():
    data = rotated_digits(SHARED / "data" / "mnist")
    assert [len(data.train), len(data.validation), len(data.test)] == [58_000, 2000, 10_000]
    assert data.test.labels[:5].tolist() == [7, 2, 1, 0, 4]


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"{name}.gz",
        lambda name: f"{name}.gz".upper(),
        lambda name: name.replace("-idx", ".idx"),
        lambda name: f"MNIST/raw/{name}",
        lambda name: f"{name}/{name}",
    ],
)
def test_files_open_however_they_were_saved(tmp_path, rename):
    clean, saved = (
        rotated_digits(write_digits(tmp_path / "a")),
        rotated_digits(write_digits(tmp_path / "b", rename)),
    )
    assert torch.equal(saved.train.images, clean.train.images)
    assert torch.equal(saved.test.labels, clean.test.labels)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_damaged_and_missing_files_are_named(tmp_path, suffix):
    path = write_digits(tmp_path, lambda name: name + suffix) / f"t10k-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{path.name} is (damaged|cut short)"):
        rotated_digits(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match="has no t10k-images-idx3-ubyte"):
        rotated_digits(tmp_path)


def test_train_learns_and_saves_its_best_model(tmp_path):
    result = train(tmp_path)
    assert result.exit_code == 0, result.output
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert metrics["test_accuracy"] > 0.9
    assert metrics["quarter_turn_error"] < 1e-5
    assert metrics["seconds"] > 0
    assert metrics["backend"] == ("triton" if torch.cuda.is_available() else "numba")
    assert f"Test accuracy: {metrics['test_accuracy']:.1%}" in result.output
    assert "quarter turn" in result.output

    model, data = (
        load_model(tmp_path / "run" / "model.safetensors"),
        rotated_digits(tmp_path / "data"),
    )
    assert accuracy(model, data.validation, 8) == metrics["validation_accuracy"]
    assert accuracy(model, data.test, 8) == metrics["test_accuracy"]

    refused = train(tmp_path)
    assert refused.exit_code == 1
    assert "already holds a run" in refused.output
    assert train(tmp_path, "--overwrite").exit_code == 0
    assert (
        json.loads((tmp_path / "run" / "metrics.json").read_text())["history"] == metrics["history"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--window", "4"], "window must be an odd"),
        (["--group", "X"], "unknown group"),
        (["--model", "vit"], "unknown model"),
        (["--data", "nowhere"], "nowhere is not a folder"),
        (["--model", "gevit_pcam"], "need images of at least"),
        (["--lr", "1e30"], "try a lower learning rate"),
    ],
)
def test_mistakes_end_in_one_line(tmp_path, arguments, message):
    result = train(tmp_path, *arguments)
    assert result.exit_code == 1
    assert message in result.output.splitlines()[-1]
