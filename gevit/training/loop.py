"""The training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from gevit.data import Splits
from gevit.models import Classifier
from gevit.training.batches import DROPOUT, TrainingBatches, derive_seed, load_ahead
from gevit.training.classes import remember
from gevit.training.evaluation import accuracy
from gevit.training.recipe import Recipe
from gevit.training.step import Step, repeatable

REPORT_STEPS = 25  # reading the loss waits for the GPU


@dataclass
class State:
    """All that a run needs to go on."""

    step: int = 0  # how many are done
    epoch_loss: float = 0.0  # summed over this epoch's steps so far
    epoch_seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best_accuracy(self) -> float:
        return max((epoch["validation_accuracy"] for epoch in self.history), default=0.0)

    @property
    def last_epoch_is_best(self) -> bool:
        """A tie goes to the later epoch, but trained weights that came in have to be beaten."""
        first, last = self.history[0], self.history[-1]
        score = last["validation_accuracy"]
        if first["epoch"] == 0 and last is not first and score == first["validation_accuracy"]:
            return False
        return score == self.best_accuracy


@dataclass(frozen=True)
class Report:
    state: State
    steps: int  # in the whole run
    epochs: int
    scalars: dict[str, float]  # since the last report
    ends_epoch: bool


def fit(
    model: Classifier,
    data: Splits,
    recipe: Recipe,
    accelerator: Accelerator,
    on_report: Callable[[Report], None] | None = None,
    state: State | None = None,
    from_trained: bool = False,
) -> State:
    """Train `model`, and leave it with the weights that did best on the validation split.

    `on_report` is called every few steps, with a state that `fit` can later go on from. With
    `from_trained`, the weights as they come in compete too, as epoch 0.
    """
    state, on_report = state or State(), on_report or (lambda report: None)
    remember(model, data)
    ranks = accelerator.process_index, accelerator.num_processes
    batches = TrainingBatches(data.train, model.config, recipe, *ranks)
    step = Step(model, recipe, batches.size, accelerator)
    if state.history or state.step:
        _restore(step, state)
    elif from_trained:
        _record(step, state)
        _end_epoch(state, accuracy(model, data.validation, batches.size, accelerator), batches)
        on_report(Report(state, len(batches), recipe.epochs, {}, ends_epoch=True))

    gpus = [accelerator.device] if accelerator.device.type == "cuda" else []
    losses, clock = [], time.perf_counter()
    model.train()
    with repeatable(strict=not model.is_foreign), torch.random.fork_rng(gpus):
        for images, targets in load_ahead(batches, state.step, accelerator):
            _seed(derive_seed(recipe.seed, DROPOUT, state.step, accelerator.process_index), gpus)
            rate = recipe.rate(state.step, len(batches))
            losses.append(step(images, targets, rate).clone())
            state.step += 1
            ends_epoch = state.step % batches.per_epoch == 0
            if not ends_epoch and state.step % REPORT_STEPS:
                continue

            loss = float(accelerator.reduce(torch.stack(losses).mean(), "mean"))
            _check_finite(loss, model, state, recipe)
            state.epoch_loss += loss * len(losses)
            state.epoch_seconds += time.perf_counter() - clock
            _record(step, state)
            if ends_epoch:
                score = accuracy(model, data.validation, batches.size, accelerator)
                _end_epoch(state, score, batches)
                model.train()
            scalars = {"train/loss": loss, "train/learning_rate": rate}
            on_report(Report(state, len(batches), recipe.epochs, scalars, ends_epoch))
            losses, clock = [], time.perf_counter()
    step.release()
    model.load_state_dict(state.best_weights)
    return state


def _seed(seed: int, gpus: list[torch.device]) -> None:
    torch.default_generator.manual_seed(seed)
    if gpus:
        torch.cuda.manual_seed(seed)


def _check_finite(loss: float, model: Classifier, state: State, recipe: Recipe) -> None:
    size = float(torch.nn.utils.get_total_norm(model.parameters(), foreach=True))
    if not (math.isfinite(loss) and math.isfinite(size)):
        what = "the weights" if math.isfinite(loss) else "the loss"
        raise FloatingPointError(
            f"{what} stopped being finite by step {state.step}; try a lower learning rate"
            + (", or the precision bf16" if recipe.precision == "fp16" else "")
        )


def _record(step: Step, state: State) -> None:
    state.weights, state.optimizer = step.model.state_dict(), step.optimizer.tensors()
    if step.accelerator.scaler is not None:
        state.scaler = step.accelerator.scaler.state_dict()


def _restore(step: Step, state: State) -> None:
    step.model.load_state_dict(state.weights)
    step.optimizer.load(state.optimizer)
    if step.accelerator.scaler is not None:
        step.accelerator.scaler.load_state_dict(state.scaler)


def _end_epoch(state: State, score: float, batches: TrainingBatches) -> None:
    state.history.append(
        {
            "epoch": state.step // batches.per_epoch,
            "loss": state.epoch_loss / batches.per_epoch if state.step else None,
            "validation_accuracy": score,
            "seconds": state.epoch_seconds,
        }
    )
    state.epoch_loss = state.epoch_seconds = 0.0
    if state.last_epoch_is_best:
        state.best_weights = {name: t.to("cpu", copy=True) for name, t in state.weights.items()}
