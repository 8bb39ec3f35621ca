"""Epoch time for each patch size and window, fused beside eager."""

import copy
import statistics
from dataclasses import dataclass, replace
from typing import Any

import torch

from gevit.data import Examples, Splits
from gevit.data.statistics import PCAM
from gevit.measuring import free_bytes, median_seconds, peak_bytes
from gevit.training import accuracy, fit, make_accelerator
from gevit.training.batches import TrainingBatches
from gevit.training.setup import Setup, set_up
from gevit.training.step import EAGER_CALLS, Step, repeatable

TIMED_SECONDS = 1.0
MEMORY_SHARE = 0.5  # of what is free; past it, eager's batch shrinks
QUICK_BYTES = 3 * 2**30  # and past this on a CPU, where a step would take many seconds


@dataclass(frozen=True)
class Timing:
    batch_size: int  # 0 if not even one image fits
    epoch_seconds: float
    peak_bytes: int
    was_run: bool = False  # otherwise the epoch is extrapolated from single steps


@dataclass(frozen=True)
class Profile:
    patch_size: int | None
    window: int
    fused: Timing
    eager: Timing | None
    test_accuracy: float | None = None


def noise_patches(examples: int, side: int) -> Splits:
    """Stands in for data, since a step's time does not depend on its pixels."""
    source = torch.randint(256, (8, 3, side, side), dtype=torch.uint8)
    rows = torch.arange(examples) % len(source)
    part = Examples(source, rows % 2, rows)
    return Splits("noise", (), part, part, part, ("0", "1"), **PCAM)


def options_for(patch_size: int, window: int, options: dict[str, Any]) -> dict[str, Any]:
    """A patch size of 0 is none: the published PCam model, which attends over pixels."""
    model = "gevit_patch" if patch_size else "gevit_pcam"
    return options | {"model": model, "patch_size": patch_size or None, "window": window}


def profile_one(data: Splits, options: dict[str, Any], eager: bool) -> Profile:
    """`options` are those of `gevit train`. With `epochs` among them, the fused model trains."""
    patch_size, window = options["patch_size"], options["window"]
    fused = _time_steps(set_up(options, data))
    slow = _time_steps(set_up(options | {"backend": "reference"}, data)) if eager else None
    if "epochs" not in options:
        return Profile(patch_size, window, fused, slow)

    setup = set_up(options, data)
    history = fit(setup.model, data, setup.recipe, make_accelerator()).history
    seconds = statistics.median(epoch["seconds"] for epoch in history)
    score = accuracy(setup.model, data.test, setup.recipe.batch_size)
    run = replace(fused, batch_size=setup.recipe.batch_size, epoch_seconds=seconds, was_run=True)
    return Profile(patch_size, window, run, slow, score)


@repeatable(strict=True)  # as in training
def _time_steps(setup: Setup) -> Timing:
    accelerator = make_accelerator()
    device, recipe = accelerator.device, setup.recipe
    batches = TrainingBatches(setup.data.train, setup.model.config, recipe, 0, 1)
    step = Step(setup.model, recipe, batches.size, accelerator)
    images, labels = (tensor.to(device) for tensor in batches[0])

    size = batches.size
    if setup.model.backend == "reference":
        each = _eager_bytes(setup)
        size = min(size, int(MEMORY_SHARE * free_bytes(device) / each))
        if device.type == "cpu":
            size = min(size, max(QUICK_BYTES // each, 1))
        if not size:
            return Timing(0, float("nan"), 0)
    images, labels = images[:size], labels[:size]
    if setup.model.backend != "reference":
        step.eagerly(images, labels)  # compiles
    setup.model.zero_grad()
    peak = peak_bytes(lambda: step.eagerly(images, labels), device)
    if step.is_graphed:
        for _ in range(EAGER_CALLS + 1):  # the last one captures the graph
            step(images, labels, 0.0)
    seconds = median_seconds(lambda: step(images, labels, 0.0), device, TIMED_SECONDS)
    return Timing(size, seconds / size * batches.size * batches.per_epoch, peak)


def _eager_bytes(setup: Setup) -> int:
    """What autograd saves for one image, doubled for the temporaries; found on the meta device,
    since running out of memory on a CPU kills the process."""
    config, saved = setup.model.config, []
    hollow = copy.deepcopy(setup.model).to("meta")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        hollow(
            torch.empty(1, config.in_channels, config.image_size, config.image_size, device="meta")
        )
    return 2 * sum(saved)
