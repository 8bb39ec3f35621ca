"""Ways to combine the views' features or logits [B, G, N] into one [B, N], whatever their order."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gevit.groups import Group
from posthoc.views import make_view

ON_FEATURES = "mean", "max", "weighted", "attention"
ON_LOGITS = "sum", "most_likely", "most_certain", "tta"
LEARNED = "weighted", "attention", "select"
AGGREGATORS = (*ON_FEATURES, *ON_LOGITS, "select")
HIDDEN, HEADS, THUMBNAIL = 64, 4, 32


def most_certain(logits: Tensor) -> Tensor:
    """Ranks by log-odds, since float32 probabilities reach 1 and tie."""
    exact = logits.detach().double()
    best, where = exact.max(2, keepdim=True)
    odds = best.squeeze(2) - exact.scatter(2, where, -torch.inf).logsumexp(2)
    # Equal odds are ranked by an irrational mixture of the logits, which only equal logits share.
    mixture = (exact * torch.arange(1, exact.shape[2] + 1).to(exact).sin()).sum(2)
    chosen = mixture.masked_fill(odds < odds.amax(1, keepdim=True), -torch.inf).argmax(1)
    return logits.take_along_dim(chosen.view(-1, 1, 1), 1).squeeze(1)


FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda features: features.mean(1),
    "max": lambda features: features.amax(1),
    "sum": lambda logits: logits.sort(1).values.sum(1),  # sorted, so that it rounds alike
    "most_likely": lambda logits: logits.log_softmax(2).sort(1).values.sum(1),
    "most_certain": most_certain,
    "tta": lambda logits: logits.mean(1),
}


class Formula(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, values: Tensor) -> Tensor:
        return FORMULAS[self.name](values)

    def extra_repr(self) -> str:
        return self.name


class Weighted(nn.Module):
    """An average with learned weights, which are positive and sum to 1. It starts as the mean."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, HIDDEN), nn.GELU(), _zeros(HIDDEN, 1)
        )

    def weights(self, features: Tensor) -> Tensor:
        """[B, 1, G]"""
        return self.score(features).mT.softmax(2)

    def forward(self, features: Tensor) -> Tensor:
        return (self.weights(features).mT * features).sum(1)


class Attention(nn.Module):
    """A class token attends over the views, which have no positions. What it reads is added to the
    features, averaged by its weights. It starts as the mean."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.class_token = nn.Parameter(torch.zeros(HEADS, HIDDEN // HEADS))
        self.norm = nn.LayerNorm(width)
        self.key, self.value = (
            nn.Sequential(nn.Linear(width, HIDDEN), nn.GELU(), nn.Unflatten(2, (HEADS, -1)))
            for _ in "kv"
        )
        self.out = _zeros(HIDDEN, width)

    def weights(self, features: Tensor) -> Tensor:
        """[B, heads, G]"""
        return (self.key(self.norm(features)) * self.class_token).sum(3).mT.softmax(2)

    def forward(self, features: Tensor) -> Tensor:
        weights = self.weights(features).mT  # [B, G, heads]
        read = (weights.unsqueeze(3) * self.value(self.norm(features))).sum(1).flatten(1)
        return (weights.mean(2, keepdim=True) * features).sum(1) + self.out(read)


class Selector(nn.Module):
    """Scores each view from a grey thumbnail, so that the backbone need see only the best."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group
        self.score = nn.Sequential(
            nn.Conv2d(1, 16, 5, stride=2, padding=2),
            nn.GELU(),
            nn.Conv2d(16, 16, 3, stride=2, padding=1),
            nn.GELU(),
            nn.Flatten(),
            nn.Linear(16 * (THUMBNAIL // 4) ** 2, HIDDEN),
            nn.GELU(),
            nn.Linear(HIDDEN, 1, bias=False),
        )

    def forward(self, thumbnails: Tensor) -> Tensor:
        """[B, G]"""
        thumbnails = thumbnails.to(self.score.get_parameter("0.weight").dtype)
        views = [make_view(thumbnails, self.group, e) for e in range(self.group.size)]
        return self.score(torch.stack(views, 1).flatten(0, 1)).view(-1, self.group.size)


def thumbnails_of(images: Tensor) -> Tensor:
    grey = images.detach().float().mean(1, keepdim=True)
    small = F.interpolate(grey, (THUMBNAIL, THUMBNAIL), mode="bilinear", antialias=True)
    return F.layer_norm(small, small.shape[1:])


def make_aggregator(name: str, group: Group, width: int | None) -> nn.Module:
    if name == "select":
        return Selector(group)
    if name not in LEARNED:
        return Formula(name)
    if width is None:
        raise ValueError(f"aggregate={name!r} needs the width of the features: pass feature_dim=")
    return Weighted(width) if name == "weighted" else Attention(width)


def _zeros(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer
