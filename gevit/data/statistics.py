"""Each channel's mean and standard deviation, on a scale of 0 to 1."""

from typing import Any

import torch

from gevit.data.splits import Examples
from gevit.data.transforms import as_floats

MNIST: dict[str, Any] = {"mean": (0.1307,), "std": (0.3081,)}
PCAM: dict[str, Any] = {"mean": (0.701, 0.538, 0.692), "std": (0.235, 0.277, 0.213)}
CIFAR10: dict[str, Any] = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.247, 0.243, 0.262)}
SAMPLE = 256


def measure_statistics(examples: Examples) -> dict[str, Any]:
    """From a sample. A channel that never varies is left unscaled."""
    std, mean = torch.std_mean(as_floats(examples.shuffled(0)[:SAMPLE].images), (0, 2, 3))
    return {"mean": tuple(mean.tolist()), "std": tuple(std.where(std > 0, 1).tolist())}
