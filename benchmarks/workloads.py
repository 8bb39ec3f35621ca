"""What the attention benchmarks time."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

from gevit import FusedGroupAttention, FusedLiftingAttention, Group, create_model
from gevit.training.step import EAGER_CALLS, Graphed
from gevit_kernels import mix_channels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DROPOUT = 0.1


@dataclass(frozen=True)
class Layer:
    """The defaults are the headline layer: the first block of `gevit_rotmnist`."""

    group: str = "C4"
    batch: int = 8
    channels: int = 20
    head_width: int = 10
    heads: int = 9
    window: int = 5
    side: int = 28
    lifts: bool = False

    def build(self, backend):
        kind = FusedLiftingAttention if self.lifts else FusedGroupAttention
        layer = kind(
            self.group,
            self.channels,
            self.head_width,
            2 * self.head_width,
            self.heads,
            self.window,
            DROPOUT,
            backend=backend,
        )
        axes = () if self.lifts else (len(Group(self.group)),)
        x = torch.randn(self.batch, self.channels, *axes, self.side, self.side, device=DEVICE)
        return layer.to(DEVICE), x.requires_grad_(not self.lifts)

    def multiply_adds(self):
        """What a group layer's training step needs at the least."""
        elements, taps = len(Group(self.group)), self.window**2
        projections = 3 * elements * self.head_width * (3 * self.channels + 2 * self.head_width)
        stencils = 6 * elements**2 * taps * self.head_width
        softmax = 12 * elements**3 * taps
        return self.batch * self.heads * self.side**2 * (projections + stencils + softmax)

    def training_step(self, layer, x):
        def step():
            layer.zero_grad()
            x.grad = None
            out = layer(x)
            out.backward(out.detach())

        return step


@dataclass(frozen=True)
class Model:
    preset: str
    batch: int
    side: int
    overrides: dict = field(default_factory=dict)

    def build(self, backend):
        model = create_model(self.preset, backend=backend, **self.overrides).to(DEVICE)
        return model, torch.randn(
            self.batch, model.config.in_channels, self.side, self.side, device=DEVICE
        )

    def training_step(self, model, images):
        labels = torch.arange(self.batch, device=DEVICE) % model.config.num_classes
        optimizer = torch.optim.Adam(
            model.parameters(), 1e-3, fused=True, capturable=DEVICE.type == "cuda"
        )

        def step():
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()

        return step


class Projections(torch.nn.Module):
    """A group layer's four pointwise layers alone: what no attention kernel can save."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        layers = self.layer.query, self.layer.key, self.layer.value
        query, key, value = (mix_channels(p.weight, x, p.bias) for p in layers)
        return self.layer.wout(query + key + value)


def inference(module, x):
    module.eval()
    return torch.no_grad()(lambda: module(x))


def as_cuda_graph(step):
    graphed = Graphed(step)
    for _ in range(EAGER_CALLS + 1):
        graphed()
    return graphed


def sized(workload, on_cpu):
    """Eager needs minutes or too much memory for some batches on a CPU. Both sides then shrink."""
    return replace(workload, batch=on_cpu) if DEVICE.type == "cpu" else workload


HEADLINE = "headline layer, C4"
MAIN = {
    HEADLINE: Layer(),
    "lifting layer": Layer(lifts=True, channels=1),
    "layer, C8": sized(Layer("C8"), 2),
    "layer, D4": sized(Layer("D4"), 2),
    "gevit_rotmnist": Model("gevit_rotmnist", 8, 28),
    "gevit_pcam": sized(Model("gevit_pcam", 8, 96), 2),
    "hybrid": sized(Model("hybrid", 8, 96), 4),
    "hybrid_lifted": Model("hybrid_lifted", 32, 28),
    "gevit_patch": Model("gevit_patch", 8, 96),
}
# These have no attention to fuse.
PLAIN = {
    "gcnn": Model("gcnn", 32, 28),
    "vit_mnist": Model("vit_mnist", 64, 28),
    "vit_imagenet10": Model("vit_imagenet10", 16, 256),
}
SWEEP = {
    "layer, C12": sized(Layer("C12", batch=4), 1),
    "layer, C16": Layer("C16", batch=1),
    "layer, C6": sized(Layer("C6"), 2),
    "layer, D1": Layer("D1"),
    "layer, C1": Layer("C1"),
    "head width 4": Layer(channels=8, head_width=4),
    "head width 96, D1, 16x16": sized(Layer("D1", channels=192, head_width=96, side=16), 4),
    "window 3": Layer(window=3),
    "window 11": sized(Layer(window=11), 1),
    "6x6": Layer(side=6),
    "6x6, batch 1": Layer(side=6, batch=1),
    "256x256, 2 heads": Layer(side=256, batch=1, heads=2),
    "batch 1": Layer(batch=1),
    **({"batch 64": Layer(batch=64)} if DEVICE.type == "cuda" else {}),
    "lifting, D4, RGB 96x96": sized(Layer("D4", channels=3, head_width=6, side=96, lifts=True), 2),
    "gevit_cifar10": sized(Model("gevit_cifar10", 8, 32), 2),
    "gevit_small": Model("gevit_small", 8, 28),
    "gevit_global": sized(Model("gevit_global", 8, 28), 1),
    "gsa_rotmnist": sized(Model("gsa_rotmnist", 8, 28), 2),
}
