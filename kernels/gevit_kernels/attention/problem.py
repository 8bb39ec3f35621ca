"""One attention call, in the form that both fused back ends read."""

import math
from dataclasses import dataclass

from torch import Tensor

from gevit_kernels.attention import dropout


@dataclass(frozen=True)
class Problem:
    """Contiguous tensors, shaped as `local_attention` describes, and their sizes by name."""

    qkv: Tensor
    embeddings: Tensor
    window_slots: Tensor
    group_slots: Tensor
    keys: Tensor | None  # None turns dropout off
    scale: float
    threshold: int
    kept_scale: float
    batch: int
    channels: int  # D
    heads: int
    elements: int  # G
    height: int
    width: int
    outputs: int  # V
    window: int  # K
    slots: int

    @classmethod
    def of(
        cls,
        qkv: Tensor,
        embeddings: Tensor,
        window_slots: Tensor,
        group_slots: Tensor,
        keys: Tensor | None,
        scale: float,
        rate: float,
    ) -> "Problem":
        batch, _, channels, heads, elements, height, width = qkv.shape
        return cls(
            qkv=qkv.contiguous(),
            embeddings=embeddings.contiguous(),
            window_slots=window_slots.contiguous(),
            group_slots=group_slots.contiguous(),
            keys=keys,
            scale=scale,
            threshold=dropout.threshold(rate),
            kept_scale=dropout.kept_scale(rate),
            batch=batch,
            channels=channels,
            heads=heads,
            elements=elements,
            height=height,
            width=width,
            outputs=window_slots.shape[1],
            window=window_slots.shape[2],
            slots=embeddings.shape[1],
        )

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def taps(self) -> int:
        """The number of window offsets."""
        return self.window**2

    @property
    def halo(self) -> int:
        """How far the window reaches along the flattened map."""
        radius = self.window // 2
        return min(radius, self.height - 1) * self.width + radius

    @property
    def log2_scale(self) -> float:
        """Turns a dot product into a score in base 2, the base of the hardware's exponential."""
        return self.scale * math.log2(math.e)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.batch, self.channels, self.heads, self.outputs, self.height, self.width
