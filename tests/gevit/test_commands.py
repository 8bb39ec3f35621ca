import csv
import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from gevit import FusedGroupAttention, check_equivariance, create_model, save_model
from gevit.layers import GroupConv, LiftingConv
from gevit.plots.inside import attention_weights
from gevit_kernels.attention import reference
from tests.gevit.datasets import gevit, write_classes
from tests.helpers import SHARED, error, needs_shared

CLASSES = "=small", r"[bold]$\large$"  # a spreadsheet, a terminal and a plot could each run these


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    data = write_classes(folder / "data", 60, CLASSES)
    assert (
        gevit(
            "train", "--data", data, "--epochs", 4, "--batch-size", 8, "--out", folder / "run"
        ).exit_code
        == 0
    )
    return folder / "run"


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_evaluate_repeats_the_runs_test_and_matches_classes_by_name(run, tmp_path):
    score = json.loads((run / "metrics.json").read_text())["test_accuracy"]
    assert f"Accuracy: {score:.2%} on 6 test images" in gevit("evaluate", run).output
    other = write_classes(tmp_path, 10, CLASSES, seed=1)
    for path in (other / CLASSES[0]).iterdir():
        path.unlink()
    assert "100.00% on 5 test images of all" in gevit("evaluate", run, "--data", other).output
    result = gevit("evaluate", run, "--data", write_classes(tmp_path))
    assert "the model has no class 'large'" in result.output


def test_predict_names_bad_files_and_keeps_text_as_text(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = write_classes(tmp_path / "+images", 4, seed=1)
    Image.open(images / "large/1-1.png").resize((50, 31)).convert("RGB").save(
        images / "large/big.JPG"
    )
    (images / "broken.png").write_bytes(b"no")
    result = gevit("predict", run, "+images", "--csv", "out.csv")
    assert result.exit_code == 1
    assert "cannot read the image +images/broken.png" in result.output
    rows = read_csv(tmp_path / "out.csv")
    assert [row["class"] for row in rows] == [CLASSES[1]] * 3 + ["'=small"] * 2
    assert all(row["file"].startswith("'+images") for row in rows)
    assert CLASSES[1] in gevit("predict", run, images / "large/big.JPG").output


@needs_shared
@pytest.mark.parametrize(
    ("name", "least"), [("gevit_rotmnist_c4", 0.7), ("vit_rotmnist", 0.9), ("vit_mnist", 0.35)]
)
def test_published_checkpoints_read_ordinary_digits(tmp_path, name, least):
    digits = load_file(SHARED / "published/rotated_digits.safetensors")
    for number in range(100):
        (folder := tmp_path / str(int(digits["labels"][number]))).mkdir(exist_ok=True)
        Image.fromarray(digits["images"][number, 0].numpy()).save(folder / f"{number}.png")
    result = gevit("evaluate", SHARED / f"published/checkpoints/{name}.pt", "--data", tmp_path)
    assert float(result.output.split("Accuracy: ")[1].split("%")[0]) / 100 > least
    assert ("mirrored" in result.output) == ("rotmnist" in name)


def test_check_names_the_first_layer_that_breaks_equivariance():
    layers = [LiftingConv("D4", 1, 2, 3), nn.ReLU(inplace=True), GroupConv("D4", 2, 2, 3)]
    model = nn.Sequential(*layers, nn.MaxPool3d((1, 2, 2)), nn.Dropout()).train()
    assert check_equivariance(model, torch.randn(2, 1, 12, 12), "D4").first_broken is None
    broken = check_equivariance(model, torch.randn(2, 1, 13, 13), "D4").first_broken
    assert (broken.name, broken.kind) == ("3", "MaxPool3d")
    assert all(module.training and not module._forward_hooks for module in model.modules())
    pooled = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten(2), nn.AdaptiveAvgPool1d(1))
    assert check_equivariance(pooled, torch.randn(1, 1, 7, 7)).first_broken is None
    plain = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 2, 3), nn.Flatten())
    assert check_equivariance(plain, torch.randn(1, 1, 7, 7)).first_broken.name == "1"
    with torch.no_grad():
        model[2].bias.fill_(torch.nan)
    assert check_equivariance(model, torch.randn(2, 1, 12, 12), "D4").first_broken.name == "2"


def test_a_finer_group_is_closer_off_the_grid():
    images = nn.functional.interpolate(torch.randn(2, 1, 6, 6), 40, mode="bicubic")
    models = {group: LiftingConv(group, 1, 16, 7) for group in ("C4", "C8")}
    errors = {g: check_equivariance(m, images, g).layers[-1].off_grid for g, m in models.items()}
    assert errors["C8"] < errors["C4"] / 3


def test_check_and_info_as_commands(run):
    result = gevit("check", run)
    assert (result.exit_code, "Every layer is equivariant" in result.output) == (0, True)
    result = gevit("check", "vit_mnist")
    assert (result.exit_code, "is input_layer (Linear)" in result.output) == (1, True)
    assert "nothing is exact" in gevit("check", run, "--group", "C3").output
    assert "runs numba on cpu" in gevit("info").output


def test_plotted_attention_is_the_layers_own():
    layer, maps = FusedGroupAttention("C4", 3, 6, 2, 2, 5), torch.randn(1, 3, 4, 9, 8)
    qkv, embeddings, _ = layer.operands(maps)
    whole = reference.probabilities(qkv, embeddings, layer.window_slots, layer.group_slots, 3**-0.5)
    for y, x in (0, 7), (4, 3):
        expected = whole[0, :, y, x].sum(3).mean(2).unflatten(2, (5, 5))
        assert error(attention_weights(layer, maps, (y, x)), expected) < 1e-5


def test_plot_draws_every_kind(run, tmp_path):
    assert gevit("plot", run, "--beside", "vit_mnist", "--out", tmp_path).exit_code == 0
    pictures = {path.stem: Image.open(path).convert("L") for path in tmp_path.iterdir()}
    assert pictures.keys() == {"turning", "positions", "attention", "features"}
    assert all(picture.entropy() > 0.5 for picture in pictures.values())
    assert (
        "lies outside"
        in gevit("plot", run, "--kind", "attention", "--pixel", 99, 0, "--out", tmp_path).output
    )
    assert "has 0 group attention layers" in gevit("plot", "gcnn", "--kind", "positions").output


def test_profile_says_what_was_run_and_what_was_extrapolated(tmp_path, monkeypatch):
    monkeypatch.setattr("gevit.profiling.TIMED_SECONDS", 0)
    options = (
        "profile",
        "--patch-sizes",
        "2,3",
        "--windows",
        5,
        "--image-size",
        12,
        "--out",
        tmp_path,
    )
    assert (
        gevit(*options, "--data", write_classes(tmp_path / "data", 20), "--epochs", 1).exit_code
        == 0
    )
    rows = read_csv(tmp_path / "profile.csv")
    assert [row["patch_size"] for row in rows] == ["2", "3"]
    for row in rows:
        assert (row["fused_epoch"], row["eager_epoch"]) == ("run", "extrapolated")
        assert 0 < float(row["fused_peak_mib"]) < float(row["eager_peak_mib"])
        assert 0 <= float(row["test_accuracy"]) <= 1
    assert {path.name for path in tmp_path.glob("*.png")} == {"epoch_time.png", "accuracy.png"}

    monkeypatch.setattr("gevit.profiling.free_bytes", lambda device: 1)
    assert "too large" in gevit(*options).output
    assert read_csv(tmp_path / "profile.csv")[0]["fused_epoch"] == "extrapolated"
    assert "--epochs needs --data" in gevit(*options, "--epochs", 1).output


def test_an_empty_split_is_refused(tmp_path):
    save_model(create_model("gcnn", num_classes=2), model := tmp_path / "model.safetensors")
    for split in "train", "test":  # validation takes each class's only training image
        write_classes(tmp_path / "data" / split, 2)
    result = gevit("evaluate", model, "--data", tmp_path / "data", "--split", "train")
    assert (result.exit_code, "is empty" in result.output) == (1, True)
