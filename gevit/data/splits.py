"""Labelled images, and their splits."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Images(Protocol):
    """A tensor, or a reader of files."""

    def __getitem__(self, rows: Tensor, /) -> Tensor:
        """[N, C, H, W]: uint8, or floats on which white is 1."""


class Examples:
    """Indexing picks examples and reads nothing; `images` reads them."""

    def __init__(self, source: Images, labels: Tensor, rows: Tensor | None = None) -> None:
        self.source, self.labels = source, labels.long()
        self.rows = torch.arange(len(labels)) if rows is None else rows

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: slice | Tensor) -> "Examples":
        return Examples(self.source, self.labels[chosen], self.rows[chosen])

    @property
    def images(self) -> Tensor:
        return self.source[self.rows]

    def shuffled(self, seed: int) -> "Examples":
        return self[torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))]

    def divide(self, share: float) -> tuple["Examples", "Examples"]:
        """The first `share` of each class, at least one example; and the rest."""
        first = torch.zeros(len(self), dtype=torch.bool)
        for label in self.labels.unique():
            (members,) = torch.where(self.labels == label)
            first[members[: max(round(share * len(members)), 1)]] = True
        return self[first], self[~first]


@dataclass(frozen=True)
class Splits:
    name: str  # for people
    marks: tuple[str, ...]  # what a model records, to know this dataset again
    train: Examples
    validation: Examples
    test: Examples
    classes: tuple[str, ...]
    mean: tuple[float, ...]  # of each channel, on a scale of 0 to 1
    std: tuple[float, ...]
    augment: tuple[str, ...] = ()  # what suits these images
    seed: int = 0  # of the splits


@dataclass(frozen=True)
class Request:
    """What a reader needs to know besides the folder."""

    seed: int = 0  # fixes whatever is split or generated here
    # Image files are decoded to this shape; by default their own, up to `largest_side`.
    channels: int | None = None
    side: int | None = None
    largest_side: int = 96
    trained_on: tuple[str, ...] = ()  # the marks of what the model has seen already
    for_training: bool = True


def numbered_classes(*parts: Examples) -> tuple[str, ...]:
    return tuple(map(str, range(1 + max(int(part.labels.max()) for part in parts))))
