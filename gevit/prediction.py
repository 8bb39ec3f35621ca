"""Class probabilities for image files."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from gevit.data.images import ImageFiles, image_paths, on_threads, stack
from gevit.models import Classifier
from gevit.training.evaluation import logits_for


def list_images(sources: Iterable[Path]) -> list[Path]:
    """The files among `sources`, and the images inside its folders."""
    paths = []
    for source in sources:
        if not source.exists():
            raise FileNotFoundError(f"there is no {source}")
        found = image_paths(source) if source.is_dir() else [source]
        if not found:
            raise ValueError(f"{source} holds no images")
        paths += found
    return paths


def predict_files(
    model: Classifier, paths: list[Path], batch_size: int = 64
) -> tuple[dict[Path, list[float]], list[str]]:
    """Each readable file's probabilities, and what is wrong with each of the others."""
    files = ImageFiles(paths, model.config.in_channels, model.config.image_size)

    def attempt(path: Path) -> Tensor | str:
        try:
            return files.read(path)
        except ValueError as error:
            return str(error)

    chances: dict[Path, list[float]] = {}
    failures: list[str] = []
    for start in range(0, len(paths), batch_size):
        batch = paths[start : start + batch_size]
        results = dict(zip(batch, on_threads(attempt, batch), strict=True))
        failures += [result for result in results.values() if isinstance(result, str)]
        if images := {path: r for path, r in results.items() if isinstance(r, Tensor)}:
            rows = logits_for(model, stack(list(images.values()))).softmax(1).tolist()
            chances.update(zip(images, rows, strict=True))
    return chances, failures
