"""The files of a run."""

import json
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gevit.files import (
    check_version,
    locked,
    read_tensors,
    remove_partial,
    write_json,
    write_tensors,
)
from gevit.models.factory import MODEL_FILE
from gevit.training.loop import State

FORMAT_VERSION = 1
KIND = "gevit_state"
TENSOR_FIELDS = "weights", "best_weights", "optimizer"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def files(self) -> list[Path]:
        """In the order to delete them in: what is left after a crash is never half of two runs."""
        return [
            self / name for name in ("metrics.json", "state.safetensors", MODEL_FILE, "run.json")
        ]

    def holds_a_run(self) -> bool:
        return any(path.exists() for path in self.files)

    def locked(self) -> AbstractContextManager[Any]:
        return locked(self / ".lock", f"another process is training in {self.path}")

    def start(self, settings: dict[str, Any]) -> None:
        """Replaces any run that is there."""
        for path in self.files:
            path.unlink(missing_ok=True)
        for path in (self / "tensorboard").glob("events.out.tfevents.*"):
            path.unlink()
        write_json(self / "run.json", {"format_version": FORMAT_VERSION, "settings": settings})

    def settings(self) -> dict[str, Any] | None:
        saved = self._read_json("run.json")
        if saved is None:
            return None
        if not isinstance(saved, dict) or not saved.keys() >= {"format_version", "settings"}:
            raise ValueError(f"{self / 'run.json'} is not a file that gevit wrote")
        check_version(self / "run.json", saved["format_version"], FORMAT_VERSION)
        return saved["settings"] | {"augment": tuple(saved["settings"]["augment"])}

    def metrics(self) -> dict[str, Any] | None:
        return self._read_json("metrics.json")

    def finish(self, metrics: dict[str, Any]) -> None:
        write_json(self / "metrics.json", metrics)
        (self / "state.safetensors").unlink(missing_ok=True)

    def save_state(self, state: State, marks: list[str]) -> None:
        fields = dict(vars(state))
        tensors = {
            f"{field}/{name}": tensor.to("cpu", copy=True)
            for field in TENSOR_FIELDS
            for name, tensor in fields.pop(field).items()
        }
        write_tensors(
            self / "state.safetensors", tensors, KIND, FORMAT_VERSION, fields | {"data": marks}
        )

    def load_state(self, marks: list[str]) -> State:
        """`marks` describe the data, which must be what the run began on."""
        remove_partial(self.path)
        if not (path := self / "state.safetensors").exists():
            return State()
        tensors, fields = read_tensors(path, KIND, FORMAT_VERSION, "a training state")
        if fields.pop("data") != marks:
            raise ValueError(f"the data has changed since the run in {self.path} began")
        state = State(**fields)
        for key, tensor in tensors.items():
            field, name = key.split("/", 1)
            getattr(state, field)[name] = tensor
        return state

    def _read_json(self, name: str) -> dict[str, Any] | None:
        try:
            return json.loads((self / name).read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise ValueError(f"{self / name} is damaged: {error}") from error
