import copy
import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from gevit import create_model, load_model, save_model
from gevit.data import Request, load_data
from gevit.training import accuracy
from gevit.training.folder import RunFolder
from posthoc import Invariant, finetune
from posthoc.cli import app
from posthoc.finetuning import Wrapped
from posthoc.runs import open_wrapped
from tests.gevit.datasets import write_classes
from tests.helpers import error


def posthoc(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def data(tmp_path):
    return load_data(write_classes(tmp_path / "data", 60))


@pytest.fixture
def model():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 2)).eval()


@pytest.mark.parametrize(
    ("regime", "aggregate", "changing"),
    [
        ("none", "attention", {"aggregator"}),
        ("none", "select", {"aggregator"}),
        ("head", "most_certain", {"model.5"}),
        ("head", "weighted", {"aggregator", "model.5"}),
        ("whole", "max", {"model.0", "model.1", "model.5"}),
    ],
)
def test_each_regime_trains_its_own_parts_of_a_copy(
    data, model, regime, aggregate, changing, monkeypatch
):
    scores = iter([0.1, 0.2, 0.3])  # the last epoch wins
    monkeypatch.setattr("gevit.training.loop.accuracy", lambda *_: next(scores))
    wrapped = Invariant(model, "C4", aggregate)
    before = copy.deepcopy(wrapped.state_dict())
    after = finetune(wrapped, data, regime, epochs=2).state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert {name[: 7 if name.startswith("model") else 10] for name in changed} == changing
    assert all(map(torch.equal, wrapped.state_dict().values(), before.values()))
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_an_aggregator_learns_faster_than_the_whole_model(data, model, monkeypatch):
    scores = iter([0.1, 0.2])
    monkeypatch.setattr("gevit.training.loop.accuracy", lambda *_: next(scores))
    before = Invariant(model, "C4", "weighted")
    after = finetune(before, data, "whole", batch_size=1000, schedule="constant", weight_decay=0)
    # Adam's first step is as long as its rate.
    for name, rate in ("model.0.weight", 1e-4), ("aggregator.score.3.weight", 3e-3):
        step = after.get_parameter(name) - before.get_parameter(name)
        assert step.abs().max().item() == pytest.approx(rate, rel=0.01)


def test_the_head_trains_on_features_that_are_computed_once(data, model, monkeypatch):
    passes, wrapped = [], Invariant(model, "C4", "attention")
    model[0].register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    cached = finetune(wrapped, data, epochs=6, batch_size=8, learning_rate=0.03)
    assert sum(passes) == 4 * (1 + len(data.train) + len(data.validation))
    images = data.test.images / 255
    assert torch.equal(cached(images).argmax(1), data.test.labels)

    monkeypatch.setattr("posthoc.finetuning.trainee_for", lambda model, data, *_: (model, data))
    assert (
        error(
            finetune(wrapped, data, epochs=6, batch_size=8, learning_rate=0.03)(images),
            cached(images),
        )
        < 1e-3
    )


def test_a_run_that_gets_no_better_returns_its_start(data, model, monkeypatch):
    scores = iter([0.9, 0.5, 0.9])
    monkeypatch.setattr("gevit.training.loop.accuracy", lambda *_: next(scores))
    assert torch.equal(finetune(Invariant(model), data, epochs=2).head.weight, model[-1].weight)


def test_a_finetuned_model_is_not_tested_on_what_it_saw(tmp_path, data):
    wrapped = Invariant(create_model("vit_mnist", num_classes=2, image_size=12, depth=1))
    finetune(wrapped, data, epochs=1).save(path := tmp_path / "model.safetensors")
    assert "on 6 test images" in posthoc("evaluate", path, "--data", tmp_path / "data").output


def test_another_data_seed_is_refused_before_training(tmp_path, data, monkeypatch):
    wrapped = Invariant(create_model("vit_mnist", num_classes=2, image_size=12, depth=1))
    trained = finetune(wrapped, data, epochs=1)
    monkeypatch.setattr("posthoc.finetuning.fit", lambda *_, **__: pytest.fail("it trained"))
    with pytest.raises(ValueError, match="data seed 0, not 1"):
        finetune(trained, load_data(tmp_path / "data", Request(seed=1)), epochs=1)


def test_a_wrapper_is_not_taken_for_a_model(tmp_path):
    wrapped, path = Invariant(create_model("vit_mnist", depth=1)), tmp_path / "model.safetensors"
    with pytest.raises(TypeError, match="its own save"):
        save_model(wrapped, path)
    wrapped.save(path)
    with pytest.raises(ValueError, match="of the kind 'posthoc', not a model"):
        load_model(path)


def test_global_attention_keeps_its_image_size(tmp_path, data):
    save_model(create_model("gevit_global", image_size=16), start := tmp_path / "m.safetensors")
    options = "--data", tmp_path / "data", "--image-size", 12, "--out", tmp_path / "run"
    assert "fixes its image size" in posthoc("finetune", start, *options).output


def test_the_commands(tmp_path, data, monkeypatch):
    start, run, folder = tmp_path / "vit.safetensors", tmp_path / "run", tmp_path / "data"
    save_model(create_model("vit_mnist", image_size=12, depth=1), start)
    options = "finetune", start, "--data", folder, "--aggregate", "attention", "--batch-size", 8
    assert "regime head or whole" in posthoc(*options, "--regime", "none", "--out", run).output
    assert "a new head for 2 classes" in posthoc(*options, "--out", run).output
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["test_accuracy"] == 1
    assert metrics["quarter_turn_error"] < 1e-5
    assert accuracy(Wrapped(Invariant.load(run / "model.safetensors")), data.test, 8) == 1

    rows = {
        line.split()[0]: line.split()[1:] for line in posthoc("evaluate", run).output.splitlines()
    }
    assert (rows["attention"], rows["select"][1]) == (["100.00%"], "untrained")
    assert " ".join(rows["Under"]).startswith("D4, on 6 test images")
    assert (
        "100.00%\n" in posthoc("evaluate", run, "--group", "C4").output.split("attention")[1][:20]
    )
    assert "picks at random" in posthoc("predict", run, folder, "--aggregate", "select").output
    assert " large " in posthoc("predict", run, folder / "large" / "0-1.png").output
    assert posthoc("plot", run, "--out", tmp_path / "plots").exit_code == 0
    assert {path.stem for path in (tmp_path / "plots").iterdir()} == {"aggregators", "weights"}
    assert (
        "would delete"
        in posthoc("finetune", run, "--data", folder, "--out", run, "--overwrite").output
    )

    def stop_early(folder, state, marks, save=RunFolder.save_state):
        save(folder, state, marks)
        if len(state.history) == 3:
            raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_state", stop_early)
        assert posthoc(*options, "--out", tmp_path / "broken").exit_code == 1
    assert "Resuming" in posthoc("finetune", "--out", tmp_path / "broken", "--resume").output
    resumed, whole = (
        Invariant.load(path / "model.safetensors") for path in (tmp_path / "broken", run)
    )
    assert all(map(torch.equal, resumed.state_dict().values(), whole.state_dict().values()))


def small_vit(**settings):
    return create_model("vit_mnist", image_size=12, depth=1, **settings).eval()


def test_a_run_saves_the_weights_that_it_tests(tmp_path, data, monkeypatch):
    monkeypatch.setattr("gevit.training.loop.accuracy", lambda *_: 0.5)  # nothing beats the start
    save_model(model := small_vit(num_classes=2), start := tmp_path / "vit.safetensors")
    posthoc(
        "finetune", start, "--data", tmp_path / "data", "--epochs", 1, "--out", tmp_path / "run"
    )
    saved = Invariant.load(tmp_path / "run" / "model.safetensors")
    assert all(map(torch.equal, saved.model.parameters(), model.parameters()))


def test_numbered_classes_keep_their_outputs(tmp_path):
    numbers = tuple(map(str, range(12)))  # as folders, 10 and 11 come before 2
    for pair in zip(numbers[::2], numbers[1::2], strict=True):
        folder = write_classes(tmp_path / "data", 6, pair)
    save_model(small_vit(num_classes=12), start := tmp_path / "vit.safetensors")
    posthoc("finetune", start, "--data", folder, "--epochs", 1, "--out", tmp_path / "run")
    assert Invariant.load(tmp_path / "run" / "model.safetensors").model.class_names == numbers


def test_outputs_are_named_after_the_classes_that_they_last_learned(data):
    wrapped = Invariant(small_vit(num_classes=2, classes=("cat", "dog")))
    assert finetune(wrapped, data, epochs=1).model.class_names == data.classes


def test_the_commands_use_the_head_that_a_wrapper_was_saved_with(tmp_path):
    wrapped, images = Invariant(small_vit(), "C4", "max", "mlp_head.1"), torch.rand(2, 1, 12, 12)
    wrapped.save(path := tmp_path / "model.safetensors")
    assert torch.equal(open_wrapped(str(path))(images), wrapped(images))


def test_overwrite_is_refused_only_for_the_file_that_it_replaces(tmp_path, data):
    options = "--data", tmp_path / "data", "--epochs", 1, "--out", tmp_path, "--overwrite"
    save_model(small_vit(num_classes=2), start := tmp_path / "vit.safetensors")
    assert posthoc("finetune", start, *options).exit_code == 0
    assert start.exists()
    assert "would delete" in posthoc("finetune", tmp_path / "model.safetensors", *options).output
