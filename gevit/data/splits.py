"""Labelled images in memory."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Examples:
    images: Tensor  # [N, C, H, W], uint8
    labels: Tensor  # [N], int64

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor) -> "Examples":
        return Examples(self.images[rows], self.labels[rows])


@dataclass(frozen=True)
class Splits:
    train: Examples
    validation: Examples
    test: Examples
    num_classes: int
    mean: tuple[float, ...]  # of each channel, on a scale of 0 to 1
    std: tuple[float, ...]
