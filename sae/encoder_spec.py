"""Which encoder made some embeddings."""

from dataclasses import dataclass, field

READ_TEXT = "clip", "siglip"


@dataclass(frozen=True)
class EncoderSpec:
    """What opens an encoder again. Two that compare equal give the same embeddings."""

    name: str = field(compare=False)  # on the hub, or a path
    kind: str  # its architecture
    image_size: int
    invariant: str | None
    weights: str  # a digest

    @property
    def reads_text(self) -> bool:
        return self.kind in READ_TEXT

    def __str__(self) -> str:
        group = f", invariant to {self.invariant}" if self.invariant else ""
        return f"{self.kind} ({self.weights}) at {self.image_size} pixels{group}"
