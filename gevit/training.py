"""The training loop."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from rich.progress import Progress
from torch import Tensor, nn

from gevit.data import Examples, Splits
from gevit.data.transforms import rotate_randomly
from gevit.optimizer import MuonAndAdamW

MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    augment: bool  # turn each training image by a new angle every time
    seed: int


@dataclass(frozen=True)
class Epoch:
    epoch: int
    loss: float
    validation_accuracy: float


def fit(
    model: nn.Module,
    data: Splits,
    recipe: Recipe,
    progress: Progress,
    on_best: Callable[[], None],
    on_cpu: bool,
) -> list[Epoch]:
    """Train `model`, and leave it with the weights that did best on the validation split.

    `on_best` is called whenever the model has just beaten its earlier epochs.
    """
    accelerator = Accelerator(cpu=on_cpu)
    model.to(accelerator.device)
    steps = recipe.epochs * math.ceil(len(data.train) / recipe.batch_size)
    optimizer = MuonAndAdamW(model, recipe.learning_rate, recipe.weight_decay, steps)
    prepared = accelerator.prepare(model)
    generator = torch.Generator().manual_seed(recipe.seed)

    history: list[Epoch] = []
    best_accuracy, best_state = -1.0, model.state_dict()
    bar = progress.add_task("", total=steps)
    for epoch in range(1, recipe.epochs + 1):
        progress.update(bar, description=f"epoch {epoch}/{recipe.epochs}")
        prepared.train()
        total_loss = 0.0
        for rows in torch.randperm(len(data.train), generator=generator).split(recipe.batch_size):
            images, labels = batch_on(accelerator.device, data.train[rows])
            if recipe.augment:
                images = rotate_randomly(images, generator)
            loss = F.cross_entropy(prepared(images), labels)
            model.zero_grad()
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
            optimizer.step()
            total_loss += loss.item() * len(rows)
            if not math.isfinite(total_loss):
                raise FloatingPointError(
                    f"the loss became {loss.item()} in epoch {epoch}; try a lower learning rate"
                )
            progress.advance(bar)

        result = Epoch(
            epoch, total_loss / len(data.train), accuracy(model, data.validation, recipe.batch_size)
        )
        history.append(result)
        progress.console.print(
            f"epoch {epoch}: loss {result.loss:.3f}, "
            f"validation accuracy {result.validation_accuracy:.1%}"
        )
        if result.validation_accuracy >= best_accuracy:
            best_accuracy, best_state = (
                result.validation_accuracy,
                copy.deepcopy(model.state_dict()),
            )
            on_best()
    model.load_state_dict(best_state)
    return history


def batch_on(device: torch.device, examples: Examples) -> tuple[Tensor, Tensor]:
    """Images from 0 to 1, and their labels."""
    return examples.images.to(device) / 255, examples.labels.to(device)


@torch.no_grad()
def accuracy(model: nn.Module, examples: Examples, batch_size: int) -> float:
    """Leaves the model in eval mode."""
    device, correct = next(model.eval().parameters()).device, 0
    for start in range(0, len(examples), batch_size):
        images, labels = batch_on(device, examples[start : start + batch_size])
        correct += int((model(images).argmax(1) == labels).sum())
    return correct / len(examples)
