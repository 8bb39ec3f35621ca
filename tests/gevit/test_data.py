import gzip
import pickle
import zipfile

import h5py
import numpy as np
import pytest
import torch
from torchvision import datasets

from gevit.data import Request, amat, load_data, pcam
from tests.gevit.datasets import discs, write_classes, write_digits
from tests.helpers import SHARED, needs_shared


def parts(data):
    return data.train, data.validation, data.test


def sizes(data):
    return [len(part) for part in parts(data)]


def assert_same(data, clean):
    for part, expected in zip(parts(data), parts(clean), strict=True):
        assert torch.equal(part.images, expected.images)
        assert torch.equal(part.labels, expected.labels)


def fingerprints(examples):
    return {image.numpy().tobytes() for image in examples.images}


def test_bundled_digits_are_split_and_seeded():
    data, again, other = load_data(), load_data(fraction=0.1), load_data("digits", Request(seed=1))
    assert sizes(data) == [4000, 500, 500]
    assert all(part.labels.bincount(minlength=10).min() > 25 for part in parts(data))
    assert torch.cat([part.labels for part in parts(data)]).bincount().tolist() == [500] * 10
    assert torch.equal(data.test.images, again.test.images)
    assert not torch.equal(data.test.images, other.test.images)
    assert (again.train.labels.bincount() - data.train.labels.bincount() / 10).abs().max() <= 0.5
    assert fingerprints(again.train) < fingerprints(data.train)
    # Upright ones are tall. Turned at random, their mean is as wide as it is tall.
    ones = data.train.images[data.train.labels == 1].float().mean((0, 1))
    assert (ones - ones.T).norm() < 0.2 * ones.norm()


@needs_shared
def test_reads_the_original_mnist_files():
    generated, upright = load_data(SHARED / "data/mnist"), load_data("mnist", root=SHARED / "data")
    assert sizes(generated) == [10_000, 2000, 50_000]
    assert sizes(upright) == [58_000, 2000, 10_000]
    assert generated.test.labels[:5].tolist() == upright.test.labels[:5].tolist() == [7, 2, 1, 0, 4]


def test_no_model_is_tested_on_digits_that_it_may_have_seen(tmp_path, monkeypatch):
    monkeypatch.setattr("gevit.data.digits.TRAIN", 30)
    monkeypatch.setattr("gevit.data.digits.rotate", lambda images, angles: images)
    generated, upright = load_data(write_digits(tmp_path)), load_data("mnist", root=tmp_path)
    assert sizes(generated) == [30, 15, 65]
    assert len(set.union(*map(fingerprints, parts(generated)))) == 110
    for_upright = load_data(tmp_path, Request(trained_on=upright.marks))
    assert fingerprints(for_upright.test) == fingerprints(upright.test)
    with pytest.raises(ValueError, match="may have trained on the bundled digits"):
        load_data("digits", Request(trained_on=upright.marks))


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
def test_idx_files_open_however_they_were_saved(tmp_path, rename):
    saved = load_data(write_digits(tmp_path / "a", rename))
    assert_same(saved, load_data(write_digits(tmp_path / "b")))


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_damaged_and_missing_idx_files_are_named(tmp_path, suffix):
    path = write_digits(tmp_path, lambda name: name + suffix) / f"t10k-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{path.name} is (damaged|cut short)"):
        load_data(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match="has no t10k-images-idx3-ubyte"):
        load_data(tmp_path)


def write_amat(folder, change=lambda text: text):
    images, labels = discs(12, side=28)
    rows = torch.cat([images.mT.flatten(1) / 255, labels[:, None]], dim=1).tolist()
    text = "".join("  " + " ".join(f"{value:.7e}" for value in row) + "\n" for row in rows)
    folder.mkdir()
    for name in amat.FILES:
        (folder / name).write_bytes(change(text).encode())
    return folder


def test_amat_files_are_transposed_and_open_from_their_zip(tmp_path):
    data = load_data(write_amat(tmp_path / "plain"))
    assert sizes(data) == [10, 2, 12]
    assert torch.equal(data.test.images[:, 0], discs(12, side=28)[0])
    (tmp_path / "zipped").mkdir()
    with zipfile.ZipFile(tmp_path / "zipped" / amat.ARCHIVE, "w") as archive:
        for name in amat.FILES:
            archive.write(tmp_path / "plain" / name, f"inside/{name}")
    assert_same(load_data("rotmnist", root=tmp_path / "zipped"), data)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: "Rotated MNIST\n2007\npixel_0,pixel_1\n" + text.replace(" ", ","),
        lambda text: text.replace(" ", "\t").upper() + ";;;\n",
    ],
)
def test_amat_files_open_however_they_were_saved(tmp_path, change):
    assert_same(
        load_data(write_amat(tmp_path / "a", change)), load_data(write_amat(tmp_path / "b"))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-99], "line 12 "),
        (lambda text: text.replace("0.0000000e+00", "nan", 1), "line 1 is not 784 pixels"),
        (lambda text: text.replace("0.0000000e+00", "x", 1), "line 1 holds something"),
        (lambda text: "", "no rows of numbers"),
    ],
)
def test_damaged_amat_files_are_named(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"train_valid.amat.*{message}"):
        load_data(write_amat(tmp_path / "a", change))


def test_pcam_is_read_row_by_row(tmp_path):
    patches = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
    for split in "train", "valid", "test":
        for key, array in (
            ("x", patches),
            ("y", np.arange(6, dtype=np.uint8).reshape(6, 1, 1, 1) % 2),
        ):
            with h5py.File(path := tmp_path / pcam.FILE.format(split, key), "w") as file:
                file[key] = array
    path.with_suffix(".h5.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()

    data = load_data(tmp_path)
    assert not isinstance(data.test.source, torch.Tensor)
    chosen = pickle.loads(pickle.dumps(data.test))[torch.tensor([5, 0, 5])]
    assert np.array_equal(chosen.images.permute(0, 2, 3, 1), patches[[5, 0, 5]])
    assert chosen.labels.tolist() == [1, 0, 1]
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        load_data(tmp_path)


def test_cifar_is_unpickled_only_with_the_official_checksums(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(4, 3072), dtype=np.uint8)
    content = {"data": pixels, "labels": [0, 1, 0, 1], "label_names": ["cat", "dog"]}
    for name in "test_batch", "batches.meta", *(f"data_batch_{i}" for i in range(1, 6)):
        (tmp_path / name).write_bytes(pickle.dumps(content))
    with pytest.raises(ValueError, match="does not hold CIFAR-10's official files"):
        load_data(tmp_path)
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    data = load_data(tmp_path)
    assert (sizes(data), data.classes) == ([18, 2, 4], ("cat", "dog"))
    assert np.array_equal(data.test.images.flatten(1), pixels)


def test_named_datasets_download_once_or_say_what_to_fetch(tmp_path, monkeypatch):
    def cut_off(folder, download):
        write_digits(folder / "MNIST/raw").joinpath("t10k-images-idx3-ubyte").unlink()
        raise RuntimeError("the network is unreachable")

    monkeypatch.setattr(datasets, "MNIST", cut_off)
    with pytest.raises(FileNotFoundError, match=f"unreachable.*idx3-ubyte.* in {tmp_path}"):
        load_data("mnist", root=tmp_path)
    monkeypatch.setattr(
        datasets, "MNIST", lambda folder, download: write_digits(folder / "MNIST/raw")
    )
    first = load_data("mnist", root=tmp_path)
    monkeypatch.setattr(datasets, "MNIST", cut_off)
    assert_same(load_data("mnist", root=tmp_path), first)


def test_imagenette_reports_on_its_val_folder(tmp_path, monkeypatch):
    def download(folder, **_):
        for seed, split in enumerate(["train", "val"]):
            write_classes(folder / "imagenette2-320" / split, seed=seed)

    monkeypatch.setattr(datasets, "Imagenette", download)
    assert sizes(load_data("imagenette", root=tmp_path)) == [36, 4, 40]
    monkeypatch.delattr(datasets, "Imagenette")
    assert sizes(load_data("imagenette", root=tmp_path)) == [36, 4, 40]
