"""Training a wrapped model on gevit's trainer, in three regimes."""

import copy
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor, nn

from gevit.data import Examples, Splits
from gevit.models import Classifier, ModelConfig
from gevit.training import Recipe, fit, make_accelerator
from gevit.training.classes import remember
from gevit.training.evaluation import model_inputs, read_ahead
from gevit_kernels.sizes import ceil_div
from posthoc.aggregators import LEARNED, THUMBNAIL
from posthoc.invariant import Invariant, Views

# For each regime, what trains besides a learned aggregator, and the recipe's defaults.
REGIMES: dict[str, dict[str, Any]] = {
    "none": {"epochs": 10, "learning_rate": 3e-3},
    "head": {"epochs": 10, "learning_rate": 3e-3},
    "whole": {"epochs": 1, "learning_rate": 1e-4},
}


def _check_regime(regime: str) -> None:
    if regime not in REGIMES:
        raise ValueError(f"unknown regime {regime!r}; choose from {', '.join(REGIMES)}")


def default_recipe(regime: str) -> dict[str, Any]:
    _check_regime(regime)
    return REGIMES[regime] | {"optimizer": "adamw", "cuda_graph": False}


class Wrapped(Classifier):
    """An `Invariant` as the trainer and the commands see it. `config` tells how to prepare images
    for a model that is not one of gevit's."""

    is_foreign = True

    def __init__(self, invariant: Invariant, config: ModelConfig | None = None) -> None:
        inner = invariant.model
        config = inner.config if isinstance(inner, Classifier) else config
        if config is None:
            raise ValueError(
                "this wrapped model does not say how to prepare its images; use it from Python"
            )
        super().__init__(config, "auto")
        self.invariant = invariant
        self.training = invariant.training

    def inputs(self, images: Tensor) -> Tensor:
        inner = self.invariant.model
        return inner.inputs(images) if isinstance(inner, Classifier) else self.standardise(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.invariant(images)


class _RowsConfig(ModelConfig):
    def shaped(self, images: Tensor) -> Tensor:
        return images


class OnFeatures(Classifier):
    """The head and the aggregator alone, on rows that `pack` made from one pass of the backbone."""

    def __init__(self, invariant: Invariant, sample: Views) -> None:
        classes = sample.logits.shape[2]
        super().__init__(_RowsConfig(in_channels=1, image_size=1, num_classes=classes), "auto")
        self.parts = nn.ModuleList([invariant.aggregator])
        if sample.has_head and invariant.head is not None:
            self.parts.append(invariant.head)
        self.whole, self.has_head = (invariant,), sample.has_head  # in a tuple, so not a submodule
        self.shape = sample.features.shape[1:]

    @staticmethod
    def pack(views: Views) -> Tensor:
        parts = (part for part in (views.features, views.thumbnails) if part is not None)
        return torch.cat([part.flatten(1).float() for part in parts], dim=1)

    def train(self, mode: bool = True) -> "OnFeatures":
        self.training = self.whole[0].train(mode).training
        return self

    def forward(self, rows: Tensor) -> Tensor:
        (invariant,), count = self.whole, self.shape.numel()
        features = logits = rows[:, :count].unflatten(1, self.shape)
        if self.has_head and invariant.head is not None:
            logits = invariant.head(features.flatten(0, 1)).view(*features.shape[:2], -1)
        thumbnails = (
            rows[:, count:].view(-1, 1, THUMBNAIL, THUMBNAIL) if rows.shape[1] > count else None
        )
        return invariant.combine(Views(features, logits, self.has_head, thumbnails))


def freeze(invariant: Invariant, regime: str) -> None:
    _check_regime(regime)
    if regime == "none" and invariant.aggregate not in LEARNED:
        raise ValueError(
            f"aggregate={invariant.aggregate!r} has nothing to train in the regime 'none'; "
            f"pass the regime 'head' or 'whole', or one of {', '.join(LEARNED)}"
        )
    if regime == "head" and invariant.head is None:
        raise ValueError("the regime 'head' needs a head, and none was found; pass head=")
    invariant.model.requires_grad_(regime == "whole")
    if regime == "head" and invariant.head is not None:
        invariant.head.requires_grad_()


@torch.no_grad()
def trainee_for(
    model: Wrapped, data: Splits, recipe: Recipe, regime: str, progress: Progress | None = None
) -> tuple[Classifier, Splits]:
    """What the trainer is to run. Where neither the backbone nor the images change, that is the
    rest of the model, on features that are computed once."""
    invariant = model.eval().invariant

    def views_of(images: Tensor) -> Views:
        return invariant.views(model_inputs(model, images))

    try:
        sample = views_of(data.train[:1].images)
    except RuntimeError as error:
        side = model.config.image_size
        raise ValueError(
            f"the model does not take float32 images of {model.config.in_channels}x{side}x{side} "
            f"({error}); pass its mean, std and image_size, and a model in float32"
        ) from error
    if sample.logits.shape[2] < len(data.classes):
        raise ValueError(
            f"the model has {sample.logits.shape[2]} outputs for {len(data.classes)} classes"
        )
    if regime == "whole":
        model.fresh_parameters = tuple(invariant.aggregator.parameters())
    if regime == "whole" or recipe.augment or (regime == "head" and not sample.has_head):
        return model, data

    def computed(examples: Examples) -> Examples:
        with tempfile.TemporaryFile() as file:  # they may be larger than memory
            batches: Iterable[Tensor] = read_ahead(examples, recipe.batch_size)
            if progress:
                batches = progress.track(
                    batches, ceil_div(len(examples), recipe.batch_size), description="Features"
                )
            for images in batches:
                file.write(OnFeatures.pack(views_of(images)).cpu().numpy().tobytes())
            file.flush()
            rows = torch.from_numpy(np.memmap(file, np.float32, "r+"))
        return Examples(rows.view(len(examples), -1), examples.labels)

    features = replace(data, train=computed(data.train), validation=computed(data.validation))
    return OnFeatures(invariant, sample), features


def finetune(
    invariant: Invariant,
    data: Splits,
    regime: str = "head",
    *,
    mean: tuple[float, ...] = (),
    std: tuple[float, ...] = (),
    image_size: int | None = None,
    **recipe: Any,
) -> Invariant:
    """A trained copy of `invariant`, in eval mode: its best epoch on validation, or its start.

    Args:
        data: from `gevit.data.load_data`. Its classes are the model's outputs, in their order.
        regime: "none" trains only a learned aggregator, "head" the head too, and "whole" all.
        mean, std, image_size: how images from 0 to 1 are prepared for a model that is not gevit's.
        recipe: any fields of `gevit.training.Recipe`.
    """
    chosen = Recipe(**default_recipe(regime) | recipe)
    trained, sample = copy.deepcopy(invariant), data.train[:1].images
    freeze(trained, regime)
    if isinstance(trained.model, Classifier):
        remember(trained.model, data)
    config = ModelConfig(
        in_channels=len(mean) or sample.shape[1],
        image_size=image_size or min(sample.shape[2:]),
        num_classes=len(data.classes),
        mean=mean,
        std=std,
    )
    accelerator = make_accelerator(precision=chosen.precision)
    device = next(trained.parameters()).device
    model = Wrapped(trained, config).to(accelerator.device)
    fit(*trainee_for(model, data, chosen, regime), chosen, accelerator, from_trained=True)
    for parameter, original in zip(trained.parameters(), invariant.parameters(), strict=True):
        parameter.requires_grad_(original.requires_grad)
    return trained.to(device).eval()
