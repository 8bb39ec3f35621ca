"""Which encoder made some embeddings."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class EncoderSpec:
    """What opens an encoder again. Two that compare equal give the same embeddings."""

    name: str = field(compare=False)
    image_size: int
    invariant: str | None
    weights: str  # a digest
    reads_text: bool = False

    def __str__(self) -> str:
        group = f", invariant to {self.invariant}" if self.invariant else ""
        return f"{Path(self.name).name} ({self.weights}) at {self.image_size} pixels{group}"
