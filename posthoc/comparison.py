"""Every aggregator's answer, from one pass of the backbone."""

import torch
from torch import Tensor

from gevit.data import Examples
from gevit.seeding import seeded
from gevit.training.evaluation import model_inputs, read_ahead
from posthoc.aggregators import AGGREGATORS, LEARNED, thumbnails_of
from posthoc.finetuning import Wrapped
from posthoc.invariant import Invariant

PLAIN = "plain"


class Comparison:
    """A learned aggregator other than the model's own is as it starts, before any training."""

    def __init__(self, model: Wrapped) -> None:
        self.model, own = model.eval(), model.invariant
        self.wrappers = dict.fromkeys(AGGREGATORS, own)
        self.untrained = [name for name in LEARNED if name != own.aggregate]
        with seeded(0):
            for name in self.untrained:
                self.wrappers[name] = Invariant(
                    own.model, own.group, name, own.head, feature_dim=own.feature_dim
                )

    @torch.no_grad()
    def logits(self, images: Tensor) -> dict[str, Tensor]:
        inputs = model_inputs(self.model, images)
        views = self.model.invariant.views(inputs)._replace(thumbnails=thumbnails_of(inputs))
        combined = {name: wrapper.combine(views, name) for name, wrapper in self.wrappers.items()}
        return {PLAIN: views.logits[:, 0]} | combined

    def accuracies(self, examples: Examples, batch_size: int) -> dict[str, float]:
        right = dict.fromkeys([PLAIN, *AGGREGATORS], 0)
        batches = zip(
            read_ahead(examples, batch_size), examples.labels.split(batch_size), strict=True
        )
        for images, labels in batches:
            for name, logits in self.logits(images).items():
                right[name] += int((logits.argmax(1).cpu() == labels).sum())
        return {name: count / len(examples) for name, count in right.items()}
