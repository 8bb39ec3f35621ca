"""A model's answers."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from accelerate import Accelerator
from torch import Tensor

from gevit.data import Examples, Splits
from gevit.data.transforms import as_floats
from gevit.models import Classifier


def model_inputs(model: Classifier, images: Tensor) -> Tensor:
    """For ordinary images of any size, grey or RGB, as bytes or from 0 to 1."""
    images = model.config.shaped(images)
    return model.inputs(as_floats(images.to(next(model.parameters()).device)).contiguous())


@torch.no_grad()
def logits_for(model: Classifier, images: Tensor) -> Tensor:
    return model(model_inputs(model, images))


def predictions(model: Classifier, examples: Examples, batch_size: int) -> Tensor:
    """Leaves the model in eval mode."""
    model.eval()
    answers = [logits_for(model, images).argmax(1) for images in read_ahead(examples, batch_size)]
    return torch.cat(answers).cpu() if answers else examples.labels


def accuracy(
    model: Classifier, examples: Examples, batch_size: int, accelerator: Accelerator | None = None
) -> float:
    """With an accelerator, its processes share the work."""
    share = examples
    if accelerator is not None:
        share = examples[accelerator.process_index :: accelerator.num_processes]
    correct = (predictions(model, share, batch_size) == share.labels).sum()
    if accelerator is not None:
        correct = accelerator.reduce(correct.to(accelerator.device), "sum")
    return int(correct) / len(examples)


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


def read_ahead(examples: Examples, batch_size: int) -> Iterator[Tensor]:
    with ThreadPoolExecutor(1) as reader:
        waiting = None
        for rows in examples.rows.split(batch_size) if len(examples) else ():
            if isinstance(examples.source, Tensor):
                yield examples.source[rows]
                continue
            ready, waiting = waiting, reader.submit(examples.source.__getitem__, rows)
            if ready:
                yield ready.result()
        if waiting:
            yield waiting.result()
