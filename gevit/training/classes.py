"""Matching a model with a dataset: its classes, and what it has seen of it."""

import re
from dataclasses import replace

import torch

from gevit.data import Examples, Splits
from gevit.models import Classifier


def class_numbers(model: Classifier, classes: tuple[str, ...]) -> list[int] | None:
    """The model's number for each of `classes`, or None if it lacks one."""
    # An ImageNet class, such as "n01440764 tench", also goes by its WordNet id.
    names = [*model.class_names, *(re.sub(r"^(n\d{8}) .*", r"\1", n) for n in model.class_names)]
    if set(classes) <= set(names):
        return [names.index(name) % model.config.num_classes for name in classes]
    if not model.config.classes and len(classes) == model.config.num_classes:
        # Its classes have no names, so their order is all there is.
        return list(range(len(classes)))
    return None


def in_model_classes(model: Classifier, data: Splits, examples: Examples) -> Examples:
    """The examples, labelled by the model's numbers for their classes."""
    if (numbers := class_numbers(model, data.classes)) is None:
        unknown = next(name for name in data.classes if class_numbers(model, (name,)) is None)
        raise ValueError(
            f"the model has no class {unknown!r}; it has {summarise(model.class_names)}"
        )
    return Examples(examples.source, torch.tensor(numbers)[examples.labels], examples.rows)


def summarise(classes: tuple[str, ...]) -> str:
    return ", ".join(map(repr, classes[:10])) + ", ..." * (len(classes) > 10)


def remember(model: Classifier, data: Splits) -> None:
    """Note the dataset in the model's config, so that a later test keeps clear of what it saw.
    The data's classes must be in the order of the model's outputs."""
    config = model.config
    if config.trained_on and config.data_seed != data.seed:
        raise ValueError(
            f"the model trained with the data seed {config.data_seed}, not {data.seed}; under "
            "another seed, images that it has seen would move into the test"
        )
    classes = data.classes if len(data.classes) == config.num_classes else config.classes
    seen = tuple(dict.fromkeys([*config.trained_on, *data.marks]))
    model.config = replace(config, classes=classes, trained_on=seen, data_seed=data.seed)
