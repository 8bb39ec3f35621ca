"""From the options of the `posthoc` command to a wrapped model, and to a run that trains it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from gevit.cli.common import put_to_use
from gevit.data import Request, Splits
from gevit.files import holds
from gevit.models import Classifier, open_model
from gevit.models.factory import model_file
from gevit.seeding import seeded
from gevit.training import Recipe
from gevit.training.classes import class_numbers, in_model_classes, remember
from gevit.training.evaluation import logits_for
from gevit.training.setup import Setup, read_data
from posthoc.finetuning import Wrapped, default_recipe, freeze, trainee_for
from posthoc.invariant import Invariant
from posthoc.pretrained import UNTRAINED, is_pretrained_name, open_pretrained, with_classes
from posthoc.storage import KIND

DEFAULTS: dict[str, Any] = {
    "group": None,
    "aggregate": None,
    "regime": "head",
    "image_size": None,
    "mirrored": None,
    "root": None,
    "fraction": 1.0,
    "data_seed": None,
}


def open_wrapped(
    source: str,
    group: str | None = None,
    aggregate: str | None = None,
    image_size: int | None = None,
    to_train: bool = False,
) -> Wrapped:
    """A saved wrapper keeps its head, and its group and aggregator unless others are named. Any
    other model is wrapped, by default with D4 and the mean."""
    path = model_file(Path(source))
    if is_pretrained_name(source):
        invariant = Invariant(open_pretrained(source))
    elif holds(path, KIND):
        invariant = Invariant.load(path)
    else:
        invariant = Invariant(open_model(path))
    model: Any = invariant.model
    if image_size and isinstance(model, Classifier):
        is_built_in = getattr(model.config, "global_attention", False)
        if to_train and is_built_in and image_size != model.config.image_size:
            raise ValueError(f"{source} has global attention, which fixes its image size")
        model.config = replace(model.config, image_size=image_size)
    group, aggregate = group or str(invariant.group), aggregate or invariant.aggregate
    rewrapped = Invariant(model, group, aggregate, feature_dim=invariant.feature_dim)
    rewrapped.place = invariant.place
    if rewrapped.aggregate == invariant.aggregate:  # its weights suit any group
        rewrapped.aggregator.load_state_dict(invariant.aggregator.state_dict())
    elif rewrapped.aggregate == "select" and not to_train:
        raise ValueError(
            "`select` picks at random until it is trained; run `posthoc finetune` first"
        )
    wrapped = Wrapped(rewrapped)
    if UNTRAINED in wrapped.config.classes and not to_train:
        raise ValueError(f"{source} comes without a head; `posthoc finetune` gives it one")
    try:
        logits_for(model, torch.zeros(1, model.config.in_channels, 1, 1))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"{source} does not take images of {model.config.image_size} pixels: {error}"
        ) from error
    return wrapped


def set_up(options: dict[str, Any], device: torch.device, console: Console) -> Setup:
    options = DEFAULTS | options
    if not (options.get("model") and options.get("data")):
        raise ValueError("a new run needs a MODEL and --data")
    regime, chosen = options["regime"], default_recipe(options["regime"])
    with seeded(options.get("seed", 0)):
        model, data = _model_and_data(options, console)
    chosen["augment"] = data.augment if regime == "whole" else ()
    recipe, invariant = Recipe.of(chosen | options), model.invariant
    freeze(invariant, regime)
    with Progress(console=console, transient=True) as progress:
        trainee = trainee_for(model.to(device), data, recipe, regime, progress)

    options |= asdict(recipe) | {"image_size": model.config.image_size, "data_seed": data.seed}
    options |= {"group": str(invariant.group), "aggregate": invariant.aggregate}
    title = f"{options['model']} ({invariant.group}, {invariant.aggregate}, regime {regime})"
    return Setup(model, data, recipe, options, title, invariant.save, trainee)


def _model_and_data(options: dict[str, Any], console: Console) -> tuple[Wrapped, Splits]:
    """The data is labelled in the model's classes, which become the data's if they differ."""
    source, group, aggregate = options["model"], options["group"], options["aggregate"]
    opened: Any = open_wrapped(source, group, aggregate, options["image_size"], True).invariant
    model = put_to_use(opened.model, source, options["mirrored"])
    config = model.config
    # The model's own seed keeps its earlier training images out of the test.
    seed = config.data_seed if options["data_seed"] is None else options["data_seed"]
    shape = config.in_channels, config.image_size
    data = read_data(options, Request(seed, *shape, trained_on=config.trained_on))

    if class_numbers(model, data.classes) is None or len(data.classes) != config.num_classes:
        if options["regime"] == "none":
            raise ValueError("the data has other classes, so it needs the regime head or whole")
        console.print(f"Giving {source} a new head for {len(data.classes)} classes")
        model = with_classes(model, data.classes)
        opened = Invariant(model, opened.group, opened.aggregate)
    parts = data.train, data.validation, data.test
    train, validation, test = (in_model_classes(model, data, part) for part in parts)
    # Folders are listed as text, so "10" may come before "2", unlike in the model's outputs.
    is_named = model.config.classes or set(data.classes) == set(model.class_names)
    classes = model.class_names if is_named else data.classes
    data = replace(data, train=train, validation=validation, test=test, classes=classes)
    remember(model, data)
    return Wrapped(opened), data
