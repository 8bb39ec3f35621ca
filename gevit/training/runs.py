"""A training run from end to end: setting up, training, one test, and the files that it leaves."""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from gevit.training.classes import summarise
from gevit.training.evaluation import accuracy, logits_for
from gevit.training.folder import RunFolder
from gevit.training.loop import State, fit
from gevit.training.monitor import Monitor
from gevit.training.setup import Setup, with_whole_paths
from gevit.training.step import make_accelerator
from gevit_kernels import choose_backend


def run_training(
    set_up: Callable[[dict[str, Any], torch.device, Console], Setup],
    options: dict[str, Any],
    out: Path,
    console: Console,
    resume: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Train with the options that a user gave, and return the metrics. Under `torchrun`, only the
    main process writes to `out` and to the console."""
    started, folder, options = time.perf_counter(), RunFolder(out), with_whole_paths(options)
    if resume and overwrite:
        raise ValueError("--resume and --overwrite contradict each other")
    saved = folder.settings() if resume else None
    options = _agreed(options, saved, out) if saved else options
    accelerator = make_accelerator(options.get("backend", "auto"), options.get("precision", "fp32"))
    is_main = accelerator.is_main_process
    console.quiet = not is_main

    def check_free() -> None:
        if is_main and not (saved or overwrite) and folder.holds_a_run():
            raise FileExistsError(
                f"{out} already holds a run; choose another --out, or pass --resume or --overwrite"
            )

    check_free()
    (finished,) = broadcast_object_list([folder.metrics() if saved else None])
    if finished:
        console.print(f"The run in {out} is already finished")
        return finished

    with accelerator.local_main_process_first():  # one download is enough
        setup = set_up(options, accelerator.device, console)
    model, data = setup.model.to(accelerator.device), setup.data
    logits_for(model.eval(), data.train[:1].images)  # fails before an old run is replaced
    with folder.locked() if is_main else nullcontext():
        check_free()  # again, since setting up takes a while
        if is_main and not saved:
            folder.start(setup.settings)
        state = _train(setup, folder, accelerator, console)
        metrics = _test(setup, state, accelerator) | {"seconds": time.perf_counter() - started}
        if is_main:
            folder.finish(metrics)
    accelerator.end_training()
    return metrics


def _train(setup: Setup, folder: RunFolder, accelerator: Accelerator, console: Console) -> State:
    is_main, marks = accelerator.is_main_process, [setup.data.marks[-1], str(len(setup.data.train))]
    (state,) = broadcast_object_list([folder.load_state(marks) if is_main else None])
    _announce(setup, state, console)
    with ExitStack() as stack:
        monitor = None
        if is_main:
            columns = *Progress.get_default_columns(), TimeElapsedColumn()
            progress = stack.enter_context(Progress(*columns, console=console))
            monitor = Monitor(setup.save_model, folder, marks, progress, state.step)
            stack.callback(monitor.close)
        model, data = setup.trainee or (setup.model, setup.data)
        from_trained = setup.trainee is not None
        return fit(model, data, setup.recipe, accelerator, monitor, state, from_trained)


def _agreed(options: dict[str, Any], saved: dict[str, Any], out: Path) -> dict[str, Any]:
    for name, value in options.items():
        if str(value).upper() != str(saved.get(name)).upper():
            raise ValueError(
                f"the run in {out} began with {name}={saved.get(name)!r}, not {value!r}"
            )
    return saved


def _announce(setup: Setup, state: State, console: Console) -> None:
    config = setup.model.config
    console.print(
        f"Training {setup.title} on {setup.data.name}: {len(setup.data.train):,} images of "
        f"{config.in_channels}x{config.image_size}x{config.image_size} "
        f"in {config.num_classes} classes: {summarise(setup.data.classes)}"
    )
    if state.step:
        console.print(f"Resuming after step {state.step:,}")


def _test(setup: Setup, state: State, accelerator: Accelerator) -> dict[str, Any]:
    model, data, batch_size = setup.model, setup.data, setup.recipe.batch_size
    test_accuracy = accuracy(model, data.test, batch_size, accelerator)
    images = data.validation[:batch_size].images
    upright, turned = logits_for(model, images), logits_for(model, images.rot90(1, (2, 3)))
    return {
        "test_accuracy": test_accuracy,
        "validation_accuracy": state.best_accuracy,
        "quarter_turn_error": float((turned - upright).norm() / upright.norm()),
        "backend": choose_backend(model.backend, accelerator.device, torch.float32),
        "device": str(accelerator.device),
        "processes": accelerator.num_processes,
        "data": data.name,
        "examples": {name: len(getattr(data, name)) for name in ("train", "validation", "test")},
        "model": asdict(model.config),
        "recipe": asdict(setup.recipe),
        "history": state.history,
    }
