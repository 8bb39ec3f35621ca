import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from gevit import create_model, load_model
from gevit.data import Examples, load_data
from gevit.data.transforms import STAINS, restain
from gevit.training import Recipe, accuracy, fit, make_accelerator
from gevit.training.batches import TrainingBatches
from gevit.training.folder import RunFolder
from gevit.training.recipe import CHOICES
from gevit.training.step import Step
from tests.gevit.datasets import gevit, write_digits
from tests.helpers import ROOT, error, needs_cuda

# Kills itself in the middle of an epoch, while it writes its fourth state.
KILLED = """
import os, signal
from gevit.cli import app
from gevit.training import loop, monitor
from gevit.training.folder import RunFolder

loop.REPORT_STEPS, monitor.SAVE_SECONDS, save = 4, 0, RunFolder.save_state

def save_or_die(folder, state, marks):
    if state.step == 16:
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
    save(folder, state, marks)

RunFolder.save_state = save_or_die
app()
"""


@pytest.fixture
def options(tmp_path):
    data = write_digits(tmp_path / "data")
    return ["train", "--data", str(data), "--epochs", "3", "--batch-size", "8"]


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def weights_of(run):
    return torch.nn.utils.parameters_to_vector(load_model(run / "model.safetensors").parameters())


def test_train_learns_and_saves_its_best_model(tmp_path, options):
    run = tmp_path / "run"
    result = gevit(*options, "--out", run)
    assert result.exit_code == 0, result.output
    metrics = metrics_of(run)
    assert metrics["test_accuracy"] > 0.9
    assert metrics["quarter_turn_error"] < 1e-5
    assert metrics["seconds"] > 0
    assert metrics["backend"] == ("triton" if torch.cuda.is_available() else "numba")
    assert f"Test accuracy: {metrics['test_accuracy']:.1%}" in result.output
    scores = [epoch["validation_accuracy"] for epoch in metrics["history"]]

    model, data = load_model(run / "model.safetensors"), load_data(tmp_path / "data")
    assert accuracy(model, data.validation, 8) == metrics["validation_accuracy"] == max(scores)
    assert accuracy(model, data.test, 8) == metrics["test_accuracy"]

    assert "already holds a run" in gevit(*options, "--out", run).output
    assert "already finished" in gevit("train", "--out", run, "--resume").output
    assert gevit(*options, "--out", run, "--overwrite", "--window", 4).exit_code == 1
    with RunFolder(run).locked():
        assert "another process" in gevit(*options, "--out", run, "--overwrite").output
    assert metrics_of(run) == metrics
    assert gevit(*options, "--out", run, "--overwrite", "--epochs", 1).exit_code == 0
    assert len(metrics_of(run)["history"]) == 1


def test_tensorboard_gets_each_epoch(tmp_path, options):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert gevit(*options, "--out", tmp_path / "run").exit_code == 0
    logs = events.EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    scores = [epoch["validation_accuracy"] for epoch in metrics_of(tmp_path / "run")["history"]]
    assert [event.value for event in logs.Scalars("validation/accuracy")] == pytest.approx(scores)


def test_the_best_epoch_is_chosen_on_validation_and_the_test_split_is_not_read(
    tmp_path, monkeypatch
):
    scores, model, seen = iter([0.5, 0.9, 0.7]), create_model("gcnn", image_size=12), []
    monkeypatch.setattr("gevit.training.loop.accuracy", lambda *_: next(scores))
    data = replace(load_data(write_digits(tmp_path)), test=None)
    fit(
        model, data, Recipe(3), make_accelerator(), lambda _: seen.append(model.head.weight.clone())
    )
    assert [torch.equal(model.head.weight, weight) for weight in seen] == [False, True, False]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, options, monkeypatch):
    options += ["--model", "vit_mnist", "--image-size", "8", "--optimizer", "muon"]
    options += ["--augment", ",".join(CHOICES["augment"])]
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    command = [sys.executable, "-c", KILLED, *options, "--out", broken]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode == -9
    assert any(broken.glob("*.partial"))

    monkeypatch.setattr("gevit.training.loop.REPORT_STEPS", 4)
    changed = gevit(*options, "--out", broken, "--resume", "--lr", 0.5)
    assert "began with learning_rate=0.001, not 0.5" in changed.output
    assert "Resuming after step 12" in gevit("train", "--out", broken, "--resume").output
    assert gevit(*options, "--out", whole, "--resume").exit_code == 0
    assert torch.equal(weights_of(broken), weights_of(whole))
    losses = ([epoch["loss"] for epoch in metrics_of(run)["history"]] for run in (broken, whole))
    assert next(losses) == next(losses)
    assert not any(broken.glob("*.partial"))


def test_two_processes_train_as_one_does(tmp_path, options):
    options += ["--backend", "numba", "--epochs", "1", "--batch-size", "15", "--model", "gcnn"]
    assert gevit(*options, "--out", tmp_path / "one").exit_code == 0
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, "-m", *launcher, "-m", "gevit", *options, "--out", tmp_path / "two"]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert printed.count(b"Test accuracy") == 1
    one, two = metrics_of(tmp_path / "one"), metrics_of(tmp_path / "two")
    assert (two["processes"], two["test_accuracy"]) == (2, one["test_accuracy"])
    assert two["history"][0]["loss"] == pytest.approx(one["history"][0]["loss"], rel=1e-4)
    assert error(weights_of(tmp_path / "two"), weights_of(tmp_path / "one")) < 1e-3


def test_a_batch_is_the_same_however_many_processes_share_it(tmp_path):
    examples, config = load_data(write_digits(tmp_path)).train, create_model("gcnn").config
    recipe = Recipe(2, 7, augment=("randaugment", "flip", "rotate", "shift", "stain"))
    whole, *halves = (
        TrainingBatches(examples, config, recipe, *r) for r in ((0, 1), (0, 2), (1, 2))
    )
    for rank, half in enumerate(halves):
        assert torch.allclose(half[13][0], whole[13][0][rank::2], atol=1e-6)
    assert not torch.equal(whole[3][0], whole[13][0])
    _, mixtures = TrainingBatches(examples, config, Recipe(1, augment=("mixup",)), 0, 1)[0]
    assert torch.allclose(mixtures.sum(1), torch.ones(32))


def test_quarter_turns_move_pixels_and_take_all_four_values():
    image, config = torch.rand(1, 1, 28, 28), create_model("gcnn").config
    examples = Examples(image.expand(32, -1, -1, -1), torch.zeros(32, dtype=torch.int64))
    images, _ = TrainingBatches(examples, config, Recipe(1, augment=("quarter",)), 0, 1)[0]
    views = torch.cat([image.rot90(count, (2, 3)) for count in range(4)])
    assert torch.equal(images.unique(dim=0), views.unique(dim=0))


def test_quarter_turns_leave_rotation_its_whole_circle():
    images, config = torch.zeros(200, 1, 28, 28), create_model("gcnn").config
    images[..., 13:15, 22:24] = 1
    examples = Examples(images, torch.zeros(200, dtype=torch.int64))
    recipe = Recipe(1, 200, augment=("rotate", "quarter"))
    spots = TrainingBatches(examples, config, recipe, 0, 1)[0][0].flatten(1).argmax(1)
    angles = torch.atan2(spots // 28 - 13.5, spots % 28 - 13.5)
    assert angles.histc(8, -torch.pi, torch.pi).min() > 10


def test_restaining_changes_each_stain_by_its_own_amount():
    def slide(amounts):
        return torch.exp(-torch.einsum("sc,nsyx->ncyx", torch.tensor(STAINS), amounts))

    amounts, gains, offsets = torch.rand(2, 3, 4, 5), torch.rand(2, 3) + 0.5, torch.rand(2, 3) / 10
    expected = slide(amounts * gains[..., None, None] + offsets[..., None, None])
    assert error(restain(slide(amounts), gains, offsets), expected) < 1e-5


def test_label_smoothing_reaches_the_loss():
    model, images, labels = create_model("gcnn"), torch.rand(4, 1, 28, 28), torch.arange(4)
    expected = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.5).item()
    step = Step(model, Recipe(1, label_smoothing=0.5), 4, make_accelerator())
    assert step(images, labels, 0.0).item() == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="label_smoothing"):
        Recipe(1, label_smoothing=1)


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_the_rate_rises_and_falls(schedule):
    rates = [Recipe(1, schedule=schedule).rate(step, 100) for step in range(100)]
    assert rates[:20] == sorted(rates[:20])
    assert rates[20:] == sorted(rates[20:], reverse=True)
    assert (max(rates), rates[60]) == pytest.approx((1e-2, 5e-3))
    assert 0 < rates[-1] < 2e-4


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=needs_cuda, id="cuda")])
def test_mixed_precision_learns(tmp_path, options, precision):
    assert gevit(*options, "--precision", precision, "--out", tmp_path / "run").exit_code == 0
    assert metrics_of(tmp_path / "run")["test_accuracy"] > 0.9
    assert metrics_of(tmp_path / "run")["quarter_turn_error"] < 1e-5  # tested in float32


@needs_cuda
@pytest.mark.parametrize("model", ["hybrid_lifted", "vit_mnist"])
def test_a_cuda_graph_trains_as_single_steps_do(tmp_path, options, model):
    for name in "cuda-graph", "no-cuda-graph":
        assert (
            gevit(*options, "--model", model, f"--{name}", "--out", tmp_path / name).exit_code == 0
        )
    assert torch.equal(weights_of(tmp_path / "cuda-graph"), weights_of(tmp_path / "no-cuda-graph"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--window", "4"], "window must be an odd"),
        (["--group", "X"], "unknown group"),
        (["--model", "vit"], "unknown model"),
        (["--model", "vit_mnist", "--group", "C4"], "vit_mnist has no group"),
        (["--data", "nowhere"], "nowhere is not a folder"),
        (["--model", "gevit_pcam"], "needs images of at least 48"),
        (["--fraction", "0"], "fraction must be above 0"),
        (["--augment", "blur"], "unknown augment 'blur'"),
        (["--lr", "1e30"], "try a lower learning rate"),
    ],
)
def test_mistakes_end_in_one_line(tmp_path, options, arguments, message):
    result = gevit(*options, "--out", tmp_path / "run", *arguments)
    assert result.exit_code == 1
    assert message in result.output.splitlines()[-1]
    assert not (tmp_path / "run" / "model.safetensors").exists()
