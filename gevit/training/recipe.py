"""How a model is trained."""

import math
from dataclasses import dataclass, fields
from typing import Any

WARM_UP = 0.2  # the share of the steps in which the learning rate rises
CHOICES = {
    "optimizer": ("muon", "adamw", "adam"),
    "schedule": ("cosine", "linear", "constant"),
    "precision": ("fp32", "bf16", "fp16"),
    "augment": ("rotate", "quarter", "flip", "shift", "stain", "randaugment", "mixup"),
}
_VIT = {"optimizer": "adamw", "learning_rate": 1e-3, "batch_size": 64}
# Where a preset's recipe differs from the defaults.
PRESET_RECIPES: dict[str, dict[str, Any]] = {
    "vit_mnist": _VIT,
    "vit_imagenet10": _VIT | {"augment": ("flip", "randaugment", "mixup")},
}


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int = 32  # over all processes
    learning_rate: float = 1e-2
    weight_decay: float = 1e-2
    label_smoothing: float = 0.0
    optimizer: str = "muon"
    schedule: str = "cosine"
    precision: str = "fp32"
    augment: tuple[str, ...] = ()
    cuda_graph: bool = True  # where one applies
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            for value in self.augment if name == "augment" else [getattr(self, name)]:
                if value not in choices:
                    raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
        if min(self.epochs, self.batch_size) < 1:
            raise ValueError("epochs and batch_size must be positive")
        if not self.learning_rate > 0:
            raise ValueError(f"learning_rate must be positive, got {self.learning_rate}")
        if not 0 <= self.label_smoothing < 1:
            raise ValueError(
                f"label_smoothing must be from 0 to below 1, got {self.label_smoothing}"
            )

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Recipe":
        """From those of a command's options that belong to a recipe."""
        return cls(**{f.name: options[f.name] for f in fields(cls) if f.name in options})

    def batches(self, examples: int) -> tuple[int, int]:
        """The size of a batch, and how many an epoch has. What is left over sits that epoch out."""
        size = min(self.batch_size, examples)
        return size, examples // size

    def rate(self, step: int, steps: int) -> float:
        if self.schedule == "constant":
            return self.learning_rate
        rising = math.ceil(WARM_UP * steps)
        if step < rising:
            return self.learning_rate * (step + 1) / rising
        done = (step - rising) / (steps - rising)
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.learning_rate * left
