"""What `posthoc.Invariant` costs beyond its backbone, beside ttach."""

import pytest
import torch
from torchvision.models import resnet18

from benchmarks.measure import measure
from benchmarks.workloads import DEVICE
from gevit import Group
from posthoc import Invariant
from posthoc.aggregators import AGGREGATORS

BATCH, SIDE = 8, 224


class Recorded(torch.nn.Module):
    """Stands in for ResNet-18's backbone at no cost, which leaves the wrapper's own time. As the
    difference of two whole runs, that would drown in their noise."""

    def __init__(self):
        super().__init__()
        self.register_buffer("features", torch.randn(8 * BATCH, 512))
        self.fc = torch.nn.Linear(512, 1000)

    def forward(self, images):
        return self.fc(self.features[: len(images)].add(images.contiguous()[:, 0, 0, :1]))


def wrap(model, group, name):
    if name == "ttach":
        ttach = pytest.importorskip("ttach")
        return ttach.ClassificationTTAWrapper(model, ttach.aliases.d4_transform())
    if name == "backbone":
        return lambda images: [model(images) for _ in range(len(Group(group)))]
    return Invariant(model, group, name)


def cases():
    for name in "backbone", "mean", "select", "ttach":
        yield "D4", name, True
    for name in *AGGREGATORS, "ttach":
        yield "D4", name, False
    yield "C8", "mean", False


@pytest.mark.parametrize(("group", "name", "with_backbone"), list(cases()))
def test_wrapper(benchmark, group, name, with_backbone):
    wrapped = wrap((resnet18() if with_backbone else Recorded()).to(DEVICE).eval(), group, name)
    images = torch.randn(BATCH, 3, SIDE, SIDE, device=DEVICE)
    benchmark.group = "post-hoc: " + (
        "with ResNet-18" if with_backbone else "views and aggregation alone"
    )
    benchmark.extra_info.update(name=f"{name}, {group}", with_backbone=with_backbone, batch=BATCH)
    measure(benchmark, torch.no_grad()(lambda: wrapped(images)))
