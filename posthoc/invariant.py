"""The wrapper."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gevit.groups import Group, GroupLike
from posthoc import heads, storage
from posthoc.aggregators import (
    AGGREGATORS,
    FORMULAS,
    ON_FEATURES,
    ON_LOGITS,
    make_aggregator,
    thumbnails_of,
)
from posthoc.maps import aggregate_maps, check_classes
from posthoc.outputs import run
from posthoc.views import canonical, chunks, make_view

NEED_CLASSES = "sum", "most_likely", "most_certain"


class Views(NamedTuple):
    """What one pass of the model gives, for each image and group element."""

    features: Tensor  # [B, G, ...]: the head's input, or else the logits again
    logits: Tensor  # [B, G, classes]
    has_head: bool
    thumbnails: Tensor | None = None  # for `select`


class Invariant(nn.Module):
    """Images [B, C, H, W] -> logits that are invariant under `group`.

    A model without a head gives invariant features, and one that returns maps gives equivariant
    maps. Further arguments of a call go to the model as they are.

    Args:
        model: any module that takes images first. It is held, not copied, and is not altered.
        group: "C4", "D4", any other Cn or Dn, or a `Group`.
        aggregate: one of `AGGREGATORS`.
        head: the last layer, or its dotted name; False if there is none. By default it is found.
        feature_dim: the width of the features, where `weighted` or `attention` cannot tell it.
        chunk_size: views share a call of the model up to this many images.
    """

    def __init__(
        self,
        model: nn.Module,
        group: GroupLike = "D4",
        aggregate: str = "mean",
        head: str | nn.Module | Literal[False] | None = None,
        *,
        feature_dim: int | None = None,
        chunk_size: int = 8,
    ) -> None:
        super().__init__()
        if aggregate not in AGGREGATORS:
            raise ValueError(
                f"unknown aggregate {aggregate!r}; choose from {', '.join(AGGREGATORS)}"
            )
        self.model, self.group, self.aggregate = model, Group(group), aggregate
        self.place, self.chunk_size = heads.find_head(model, head), chunk_size
        if self.place.source == "absent" and aggregate in NEED_CLASSES:
            raise ValueError(
                f"aggregate={aggregate!r} combines logits, and the model has no head; pass head=, "
                f"or one of {', '.join(ON_FEATURES)} as aggregate"
            )
        self.feature_dim = feature_dim or heads.feature_width(model, self.place)
        self.aggregator = make_aggregator(aggregate, self.group, self.feature_dim)
        if (first := next(model.parameters(), None)) is not None:
            self.aggregator.to(first.device, first.dtype if first.is_floating_point() else None)
        self.training = self.aggregator.training = model.training

    @property
    def head(self) -> nn.Module | None:
        return None if self.place.name is None else self.model.get_submodule(self.place.name)

    def forward(self, images: Tensor | None = None, *arguments: Any, **options: Any) -> Tensor:
        return self._call(images, arguments, options, features=False)

    def features(self, images: Tensor | None = None, *arguments: Any, **options: Any) -> Tensor:
        """Invariant features [B, D]. Where the aggregator works on logits, they are the mean."""
        return self._call(images, arguments, options, features=True)

    def views(self, images: Tensor, *arguments: Any, **options: Any) -> Views:
        """One pass of the model over all views, for `combine`."""
        return self._collect(images, self._outputs(images, arguments, options))

    def combine(self, views: Views, aggregate: str | None = None, features: bool = False) -> Tensor:
        """The logits, by this wrapper's aggregator or by any that has no parameters."""
        aggregate = aggregate or self.aggregate
        function: Any = self.aggregator if aggregate == self.aggregate else FORMULAS[aggregate]
        flat = views.features.flatten(2)
        if aggregate == "select":
            return self._choose(
                flat if features else views.logits, function(views.thumbnails), features
            )
        if aggregate in ON_LOGITS:
            if aggregate in ("most_likely", "most_certain"):
                check_classes(views.logits.shape[2], aggregate)
            return flat.mean(1) if features else function(views.logits)
        if aggregate in ("weighted", "attention") and flat.shape[2] != self.feature_dim:
            raise ValueError(
                f"the features have the width {flat.shape[2]}: pass feature_dim={flat.shape[2]}"
            )
        merged = function(flat)
        if features or not views.has_head or self.head is None:
            return merged
        return self.head(merged.view(views.features[:, 0].shape)).view(views.logits[:, 0].shape)

    def train(self, mode: bool = True) -> Self:
        """Parts whose parameters are all frozen stay in eval mode."""
        super().train(mode)
        if mode:
            in_head = set(self.head.parameters()) if self.head else set()
            backbone = [p for p in self.model.parameters() if p not in in_head]
            if backbone and not any(p.requires_grad for p in backbone):
                self.model.eval()
                if self.head:
                    self.head.train()
            for module in self.model.modules():
                flags = [parameter.requires_grad for parameter in module.parameters()]
                if flags and not any(flags):
                    module.eval()
        return self

    def save(self, path: str | Path) -> None:
        """Write all weights and settings to one safetensors file."""
        storage.save(self, Path(path))

    @classmethod
    def load(cls, path: str | Path, model: nn.Module | None = None) -> "Invariant":
        """In eval mode. Unless the model came from gevit or the `posthoc` command, pass one of the
        same architecture; a copy of it gets the weights."""
        return storage.load(cls, Path(path), model)

    def _call(self, images: Tensor | None, arguments: Any, options: Any, features: bool) -> Tensor:
        images = options.pop("pixel_values", None) if images is None else images
        if not isinstance(images, Tensor) or images.dim() != 4:
            found = list(images.shape) if isinstance(images, Tensor) else type(images).__name__
            raise ValueError(
                f"images must have the shape [batch, channels, height, width], got {found}"
            )
        if self.aggregate == "select" and not self.training and len(images):
            return self._run_best_view(images, arguments, options, features)
        outputs = self._outputs(images, arguments, options)
        first = next(outputs)
        if first[1].dim() > 2:
            maps = ((element, output) for element, output, _ in chain([first], outputs))
            return aggregate_maps(maps, self.group, self.aggregate)
        return self.combine(self._collect(images, chain([first], outputs)), features=features)

    def _outputs(
        self, images: Tensor, arguments: Any, options: Any
    ) -> Iterator[tuple[int, Tensor, Tensor | None]]:
        """Each element, with the model's output and the head's input for its view."""
        # Tensors among the further arguments fit one view's batch, so views cannot share a call.
        most = 0 if _has_tensors(arguments, options) else self.chunk_size
        for elements, batch in chunks(images, self.group, most):
            output, features = self._run(batch, arguments, options)
            for index, element in enumerate(elements):
                rows = slice(index * images.shape[0], (index + 1) * images.shape[0])
                yield element, output[rows], None if features is None else features[rows]

    def _run(self, images: Tensor, arguments: Any, options: Any) -> tuple[Tensor, Tensor | None]:
        output, features = run(self.model, self.place.name, images, *arguments, **options)
        is_needed = output.dim() == 2 and self.aggregate in ON_FEATURES
        if features is None and is_needed and self.place.source in ("given", "guessed"):
            raise ValueError(
                f"cannot find the model's head: its output does not come straight from "
                f"{self.place.name!r}. Pass head= with the last layer's name, head=False if the "
                "model returns features, or aggregate='tta', which needs no head"
            )
        # A class token is a slice, which would keep all the other tokens alive.
        return output, None if features is None else features.contiguous()

    def _collect(
        self, images: Tensor, outputs: Iterator[tuple[int, Tensor, Tensor | None]]
    ) -> Views:
        _, logits, features = zip(*sorted(outputs, key=lambda output: output[0]), strict=True)
        if logits[0].dim() > 2:
            raise ValueError("the model returns maps, so it has no logits to combine")
        has_head = features[0] is not None
        thumbnails = thumbnails_of(images) if self.aggregate == "select" else None
        return Views(
            torch.stack(features if has_head else logits, 1),
            torch.stack(logits, 1),
            has_head,
            thumbnails,
        )

    def _choose(self, values: Tensor, scores: Tensor, are_features: bool) -> Tensor:
        """In training, the scores mix the views, so that the selector gets a gradient."""
        if not self.training:
            return values.take_along_dim(scores.argmax(1).view(-1, 1, 1), 1).squeeze(1)
        if are_features or self.head is None:
            return (scores.softmax(1).unsqueeze(2) * values).sum(1)
        return (scores.log_softmax(1).unsqueeze(2) + values.log_softmax(2)).logsumexp(1)

    def _run_best_view(
        self, images: Tensor, arguments: Any, options: Any, features: bool
    ) -> Tensor:
        images = canonical(images, self.group)
        best = self.aggregator(thumbnails_of(images)).argmax(1).tolist()
        views = [
            make_view(image[None], self.group, e) for image, e in zip(images, best, strict=True)
        ]
        results: dict[int, Tensor] = {}
        for shape in {view.shape for view in views}:  # two, if the images are not square
            rows = [row for row, view in enumerate(views) if view.shape == shape]
            # Further arguments fit the whole batch, so then it keeps its size.
            batch = range(len(views)) if _has_tensors(arguments, options) else rows
            inputs = torch.cat([views[row if row in rows else rows[0]] for row in batch])
            output, head_input = self._run(inputs, arguments, options)
            if output.dim() > 2:
                return aggregate_maps([], self.group, self.aggregate)  # refuses
            values = head_input.flatten(1) if features and head_input is not None else output
            results |= {row: value for row, value in zip(batch, values, strict=True) if row in rows}
        return torch.stack([results[row] for row in range(len(views))])

    def extra_repr(self) -> str:
        return f"group={self.group}, aggregate={self.aggregate!r}, head={self.place.name!r}"


def _has_tensors(*values: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(values))
