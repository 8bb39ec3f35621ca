"""Group convolutional networks."""

from dataclasses import dataclass

from torch import Tensor, nn

from gevit.layers import GroupConv, LiftingConv, Norm, Pointwise, SymmetricMaxPool
from gevit.models.base import Classifier, ModelConfig, smallest_input


@dataclass(frozen=True, kw_only=True)
class GCNNConfig(ModelConfig):
    convolutions: tuple[tuple[int, ...], ...]  # each stage's widths; a pooling lies between stages
    group: str = "C4"
    lifting_size: int = 5  # the side of the first layer's filters
    kernel_size: int = 5  # and of the others'
    padded: bool = True
    relu: bool = False  # in place of Swish


class Convolutions(nn.Sequential):
    """Images -> maps [B, `channels`, G, H', W']"""

    def __init__(self, config: GCNNConfig, backend: str) -> None:
        super().__init__()
        self.channels = config.in_channels
        kind: type[GroupConv | LiftingConv] = LiftingConv
        size = config.lifting_size
        for stage, widths in enumerate(config.convolutions):
            if stage:
                self.append(SymmetricMaxPool())
            for width in widths:
                padding = size // 2 if config.padded else 0
                self.append(kind(config.group, self.channels, width, size, padding))
                self.append(Norm(width, swish=not config.relu, backend=backend))
                if config.relu:
                    self.append(nn.ReLU())
                self.channels, kind, size = width, GroupConv, config.kernel_size
        if kind is LiftingConv:
            raise ValueError("convolutions must hold the width of at least one layer")


class GCNN(Classifier):
    """Group convolutions, a mean over space, and a maximum over the group."""

    def __init__(self, config: GCNNConfig, backend: str = "auto") -> None:
        super().__init__(config, backend)
        self.convolutions = Convolutions(config, backend)
        self.to_classes = Pointwise(self.convolutions.channels, config.num_classes, backend=backend)
        self.smallest_side = smallest_input(self)

    @property
    def head(self) -> nn.Module:
        return self.to_classes

    def classify(self, inputs: Tensor) -> Tensor:
        return (
            self.to_classes(self.convolutions(inputs).mean((3, 4), keepdim=True)).flatten(2).amax(2)
        )
