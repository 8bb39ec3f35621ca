"""What the main process does with each report: shows it, logs it, and saves the run."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.progress import Progress

from gevit.models.factory import MODEL_FILE
from gevit.training.folder import RunFolder
from gevit.training.loop import Report

SAVE_SECONDS = 60  # within an epoch


class Monitor:
    def __init__(
        self,
        save_model: Callable[[Path], None],
        folder: RunFolder,
        marks: list[str],
        progress: Progress,
        step: int,
    ) -> None:
        self.save_model, self.folder = save_model, folder
        self.marks, self.progress = marks, progress
        self.bar = progress.add_task("Training", total=None, completed=step)
        self.saved_at = time.monotonic()
        self.writer: Any = None
        if find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            # Steps that an earlier process logged after its last save are run, and logged, again.
            self.writer = SummaryWriter(folder / "tensorboard", purge_step=step + 1)
        else:
            progress.console.print("For TensorBoard logs: pip install 'gevit[tensorboard]'")

    def __call__(self, report: Report) -> None:
        state = report.state
        scalars = dict(report.scalars)
        if report.ends_epoch:
            epoch = state.history[-1]
            scalars["validation/accuracy"] = score = epoch["validation_accuracy"]
            if state.last_epoch_is_best:
                self.save_model(self.folder / MODEL_FILE)
        if self.writer:
            for name, value in scalars.items():
                self.writer.add_scalar(name, value, state.step)
        if report.ends_epoch or time.monotonic() - self.saved_at > SAVE_SECONDS:
            if self.writer:
                self.writer.flush()
            self.folder.save_state(state, self.marks)
            self.saved_at = time.monotonic()
        self.progress.update(self.bar, total=report.steps, completed=state.step)
        if report.ends_epoch:
            loss = f"loss {epoch['loss']:.3f}, " if state.step else ""
            self.progress.console.print(
                f"epoch {epoch['epoch']}/{report.epochs}: {loss}validation accuracy {score:.1%}"
            )

    def close(self) -> None:
        if self.writer:
            self.writer.close()
