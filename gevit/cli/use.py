"""`gevit evaluate` and `gevit predict`"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gevit.cli.common import (
    DATA_HELP,
    Backend,
    BatchSize,
    Mirrored,
    ModelFile,
    Preset,
    Root,
    console,
    print_table,
    printable,
    ready_model,
)

if TYPE_CHECKING:
    from gevit.data import Examples, Splits
    from gevit.models import Classifier

SPLITS = "test", "validation", "train"
Data = Annotated[str | None, Option(help=DATA_HELP, show_default="the run's")]
Split = Annotated[str, Option(help="test, validation or train.")]
Images = Annotated[list[Path], Argument(help="Image files, or folders of them.")]
Csv = Annotated[Path | None, Option(help="Write every class's probability here.")]


def evaluate(
    model: ModelFile,
    data: Data = None,
    root: Root = None,
    split: Split = "test",
    batch_size: BatchSize = 64,
    preset: Preset = None,
    mirrored: Mirrored = None,
    backend: Backend = "auto",
) -> None:
    """Print a model's accuracy on a dataset, and on each class."""
    from gevit.training.evaluation import predictions

    network = ready_model(model, preset, backend, mirrored)
    splits, examples = split_for(network, model, data, root, split)
    right = predictions(network, examples, batch_size) == examples.labels
    by_class = ((name, right[examples.labels == i]) for i, name in enumerate(network.class_names))
    rows = [(name, f"{len(r):,}", f"{r.float().mean():.1%}") for name, r in by_class if len(r)]
    print_table(["Class", "Images", "Accuracy"], rows)
    console().print(
        f"Accuracy: {right.double().mean():.2%} {describe_split(splits, examples, split)}"
    )


def split_for(
    model: "Classifier", source: Path, data: str | None, root: Path | None, split: str
) -> tuple["Splits", "Examples"]:
    """The dataset, and its split in the model's classes. `source` is where the model came from."""
    from gevit.data import Request, load_data
    from gevit.training.classes import in_model_classes
    from gevit.training.folder import RunFolder

    if split not in SPLITS:
        raise ValueError(f"unknown split {split!r}; choose from {', '.join(SPLITS)}")
    if data is None:
        run = source.exists() and RunFolder(source if source.is_dir() else source.parent).settings()
        if not run:
            raise ValueError(f"{source} is not part of a run, so --data must name the dataset")
        data, root = run["data"], root or (run["root"] and Path(run["root"]))
    config = model.config
    shape = config.in_channels, config.image_size
    request = Request(config.data_seed, *shape, trained_on=config.trained_on, for_training=False)
    splits = load_data(data, request, root)
    examples = getattr(splits, split)
    if not len(examples):
        raise ValueError(f"the {split} split of {splits.name} is empty")
    return splits, in_model_classes(model, splits, examples)


def describe_split(splits: "Splits", examples: "Examples", split: str) -> str:
    return f"on {len(examples):,} {split} images of {printable(splits.name)}"


def predict(
    model: ModelFile,
    images: Images,
    csv: Csv = None,
    batch_size: BatchSize = 64,
    preset: Preset = None,
    mirrored: Mirrored = None,
    backend: Backend = "auto",
) -> None:
    """Classify image files. One that cannot be read is named, and the rest go on."""
    report_predictions(
        lambda: ready_model(model, preset, backend, mirrored), images, csv, batch_size
    )


def report_predictions(
    open_model: Callable[[], "Classifier"], images: list[Path], csv: Path | None, batch_size: int
) -> None:
    from gevit.files import write_csv
    from gevit.prediction import list_images, predict_files

    if csv and csv.suffix.lower() != ".csv":  # a slip must not replace an image or a model
        raise ValueError(f"the name of a CSV file must end in .csv, unlike {csv}")
    paths = list_images(images)
    network = open_model()
    chances, failures = predict_files(network, paths, batch_size)
    names = network.class_names
    best = {path: names[row.index(max(row))] for path, row in chances.items()}
    if csv:
        header = ["file", "class", "probability", *(f"p({name})" for name in names)]
        rows = [
            [str(path), best[path], *(round(chance, 6) for chance in (max(row), *row))]
            for path, row in chances.items()
        ]
        write_csv(csv, [header, *rows])
        console().print(f"Wrote {len(rows):,} predictions to {csv}")
    else:
        lines = ((str(path), best[path], f"{max(row):.1%}") for path, row in chances.items())
        print_table(["File", "Class", "Probability"], lines)
    for failure in failures:
        console(errors=True).print(f"Error: {printable(failure)}")
    if failures:
        raise typer.Exit(1)
