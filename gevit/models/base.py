"""What every model has: a config, and a way to read images."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gevit.data.transforms import to_shape
from gevit.layers.basic import Standardise
from gevit_kernels.backends import check_backend


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    in_channels: int
    image_size: int  # the side that the commands resize images to
    num_classes: int = 10
    preset: str | None = None  # the one that it was derived from
    # Images from 0 to 1 are transposed if `mirrored`, and standardised by any `mean` and `std`.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    mirrored: bool = False
    prepares_images: bool = True  # False leaves those steps to the caller, as published models do
    # From training, so that the commands can name classes and keep seen images out of a test.
    classes: tuple[str, ...] = ()
    trained_on: tuple[str, ...] = ()
    data_seed: int = 0

    def shaped(self, images: Tensor) -> Tensor:
        return to_shape(images, self.in_channels, self.image_size)


class Classifier(nn.Module):
    """Images [B, C, H, W] -> logits [B, classes]."""

    config: Any
    smallest_side = 1
    is_foreign = False  # whether it holds layers of another library
    # Untrained parts of a trained model, which the low rate of fine-tuning would hardly move.
    fresh_parameters: tuple[nn.Parameter, ...] = ()

    def __init__(self, config: ModelConfig, backend: str) -> None:
        super().__init__()
        check_backend(backend)
        if config.num_classes < 1:
            raise ValueError(f"num_classes must be positive, got {config.num_classes}")
        self.config, self.backend = config, backend
        self.standardise = (
            Standardise(config.mean, config.std, persistent=config.prepares_images)
            if config.mean or config.std
            else nn.Identity()
        )

    @property
    def head(self) -> nn.Module:
        """The last layer."""
        raise NotImplementedError

    def classify(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        channels, side = self.config.in_channels, self.smallest_side
        if images.dim() != 4 or images.shape[1] != channels:
            raise ValueError(
                f"images must have the shape [batch, {channels} channels, height, width], "
                f"got {list(images.shape)}"
            )
        if min(images.shape[2:]) < side:
            raise ValueError(
                f"this model's layers need images of at least {side} pixels a side, "
                f"got the shape {list(images.shape)}"
            )
        return self.classify(self._prepare(images) if self.config.prepares_images else images)

    def inputs(self, images: Tensor) -> Tensor:
        """What this model is to be called with, for ordinary images from 0 to 1."""
        return images if self.config.prepares_images else self._prepare(images)

    def _prepare(self, images: Tensor) -> Tensor:
        return self.standardise(images.mT if self.config.mirrored else images)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.config.classes or tuple(map(str, range(self.config.num_classes)))


def smallest_input(model: nn.Module) -> int:
    """The side that outlasts the model's layers. Those that shrink maps have an `input_side`."""
    side = 1
    layers: list[Any] = list(model.modules())
    for layer in reversed(layers):
        side = layer.input_side(side) if hasattr(layer, "input_side") else side
    return side


def output_side(model: nn.Module, side: int) -> int:
    layers: list[Any] = list(model.modules())
    for layer in layers:
        side = layer.output_side(side) if hasattr(layer, "output_side") else side
    return side
