"""The training batches. Each follows from the seed and its step alone, whichever process makes it,
so a run can resume anywhere and be shared among any number of processes."""

import math
import os
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from gevit.data import Examples
from gevit.data.transforms import as_floats, restain, rotate
from gevit.models import ModelConfig
from gevit.seeding import seeded
from gevit.training.recipe import Recipe

LARGEST_SHIFT = 1 / 12  # of the side
STAIN_GAIN, STAIN_OFFSET = 0.25, 0.05  # the largest changes
MIXUP_ALPHA = 0.2
MOST_WORKERS = 8
ORDER, AUGMENTATION, DROPOUT = range(3)  # streams of random numbers

Batch = tuple[Tensor, Tensor]


def derive_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence([n % 2**64 for n in numbers]).generate_state(1)[0])


class TrainingBatches(Dataset[Batch]):
    """One process's share of each step's images, from 0 to 1, and their labels or mixtures."""

    def __init__(
        self, examples: Examples, config: ModelConfig, recipe: Recipe, rank: int, ranks: int
    ) -> None:
        self.examples, self.config, self.recipe = examples, config, recipe
        self.size, self.per_epoch = recipe.batches(len(examples))
        self.share = slice(rank, None, ranks)
        if self.size < ranks:
            raise ValueError(f"a batch of {self.size} cannot be shared among {ranks} processes")

    def __len__(self) -> int:
        return self.per_epoch * self.recipe.epochs

    def __getitem__(self, step: int) -> Batch:
        epoch, place = divmod(step, self.per_epoch)
        order = _order(len(self.examples), derive_seed(self.recipe.seed, ORDER, epoch))
        batch = self.examples[order[place * self.size :][: self.size][self.share]]
        images = self.config.shaped(batch.images)
        # torchvision draws from the global generator.
        with seeded(derive_seed(self.recipe.seed, AUGMENTATION, step)):
            return self._augment(images, batch.labels)

    def _augment(self, images: Tensor, labels: Tensor) -> Batch:
        augment = self.recipe.augment
        turn, flip, x, y, seeds = torch.rand(self.size, 5)[self.share].T
        if "stain" in augment:
            gains, offsets = 2 * torch.rand(2, self.size, images.shape[1])[:, self.share] - 1
        if "randaugment" in augment:
            from torchvision.transforms.v2 import RandAugment

            transform, augmented = RandAugment(), []
            for image, seed in zip(images, seeds.tolist(), strict=True):
                torch.default_generator.manual_seed(int(seed * 2**24))
                augmented.append(transform(image))
            images = torch.stack(augmented)
        images = as_floats(images)
        if "stain" in augment:
            images = restain(images, 1 + STAIN_GAIN * gains, STAIN_OFFSET * offsets)
        if "flip" in augment:
            images = torch.where(flip.view(-1, 1, 1, 1) < 0.5, images.flip(-1), images)
        if "quarter" in augment and "rotate" not in augment:  # which includes quarter turns
            quarters = zip(images, (4 * turn).long().tolist(), strict=True)
            images = torch.stack([image.rot90(count, (1, 2)) for image, count in quarters])
        if "rotate" in augment or "shift" in augment:
            reach = LARGEST_SHIFT * images.shape[-1] if "shift" in augment else 0.0
            largest_angle = 2 * math.pi if "rotate" in augment else 0.0
            shifts = ((2 * torch.stack([x, y], dim=1) - 1) * reach).round()
            images = rotate(images, largest_angle * turn, shifts)
        if "mixup" in augment:
            from torchvision.transforms.v2 import MixUp

            images, labels = MixUp(alpha=MIXUP_ALPHA, num_classes=self.config.num_classes)(
                images, labels
            )
        return images.contiguous(), labels


@lru_cache(maxsize=1)
def _order(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def load_ahead(batches: TrainingBatches, start: int, accelerator: Accelerator) -> Iterable[Batch]:
    """From step `start` on. Worker processes make them where cores are to spare."""
    on_gpu = accelerator.device.type == "cuda"
    is_slow = (
        not isinstance(batches.examples.source, Tensor) or "randaugment" in batches.recipe.augment
    )
    cores = (os.cpu_count() or 1) // int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    if on_gpu:
        workers = cores - 1
    elif is_slow:
        workers = cores // 4
    else:
        workers = 0
    return DataLoader(
        batches,
        batch_size=None,
        sampler=range(start, len(batches)),
        num_workers=min(max(workers, 0), MOST_WORKERS),
        pin_memory=on_gpu,
    )
