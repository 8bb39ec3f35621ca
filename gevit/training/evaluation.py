"""A model's answers."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from accelerate import Accelerator
from torch import Tensor

from gevit.data import Examples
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
