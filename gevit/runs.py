"""A training run from end to end: data, model, training, test, and the files that it leaves."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress

from gevit.data import Splits
from gevit.files import write_atomically
from gevit.models import GEViT, save_model
from gevit.training import Recipe, accuracy, batch_on, fit
from gevit_kernels import choose_backend

MODEL_FILE, METRICS_FILE = "model.safetensors", "metrics.json"


def claim_folder(out: Path, overwrite: bool) -> None:
    if not overwrite and any((out / name).exists() for name in (MODEL_FILE, METRICS_FILE)):
        raise FileExistsError(
            f"{out} already holds a run; choose another --out, or pass --overwrite"
        )
    out.mkdir(parents=True, exist_ok=True)


def run_training(
    model: GEViT, data: Splits, recipe: Recipe, out: Path, progress: Progress
) -> dict[str, Any]:
    """Train, test once, and write the best model and the metrics to the folder `out`."""

    def save_best() -> None:
        save_model(model, out / MODEL_FILE)
        (out / METRICS_FILE).unlink(missing_ok=True)  # an overwritten run's

    started = time.perf_counter()
    backend = model.lifting_self_attention.backend
    on_cpu = backend == "numba" or not torch.cuda.is_available()  # no other device has kernels
    history = fit(model, data, recipe, progress, save_best, on_cpu)
    device = next(model.parameters()).device
    test_accuracy = accuracy(model, data.test, recipe.batch_size)
    images, _ = batch_on(device, data.test[: recipe.batch_size])
    with torch.no_grad():
        upright, turned = model(images), model(images.rot90(1, (2, 3)))
    metrics = {
        "test_accuracy": test_accuracy,
        "validation_accuracy": max(epoch.validation_accuracy for epoch in history),
        "quarter_turn_error": float((turned - upright).norm() / upright.norm()),
        "seconds": time.perf_counter() - started,
        "backend": choose_backend(backend, device, images.dtype),
        "device": str(device),
        "examples": {name: len(getattr(data, name)) for name in ("train", "validation", "test")},
        "model": asdict(model.config),
        "recipe": asdict(recipe),
        "history": [asdict(epoch) for epoch in history],
    }
    write_atomically(out / METRICS_FILE, json.dumps(metrics, indent=2).encode())
    return metrics
