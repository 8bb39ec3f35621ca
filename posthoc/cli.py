"""The `posthoc` command. Torch is imported inside the commands, so that --help is quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gevit.cli import common
from gevit.cli.common import DATA_HELP, BatchSize, Mirrored, Root, console, print_table, unset
from gevit.cli.plot import ImageFile, picture_from
from gevit.cli.train import (
    Augment,
    Fraction,
    LabelSmoothing,
    Out,
    Overwrite,
    Precision,
    Resume,
    WeightDecay,
    start_run,
)
from gevit.cli.use import Csv, Data, Images, Split, describe_split, report_predictions, split_for

if TYPE_CHECKING:
    from posthoc.finetuning import Wrapped

MODEL_HELP = "timm:NAME, hf:NAME, torchvision:NAME, or a run's folder or model file."
Model = Annotated[str, Argument(help=MODEL_HELP)]
GroupName = Annotated[str | None, unset("Cn or Dn.", "a wrapped model's, or D4")]
Aggregate = Annotated[
    str | None,
    unset(
        "mean, max, sum, most_likely, most_certain, weighted, attention, tta or select.",
        "a wrapped model's, or mean",
    ),
]
ImageSize = Annotated[int | None, unset("The side to resize to.", "the model's", min=1)]


def evaluate(
    model: Model,
    data: Data = None,
    root: Root = None,
    split: Split = "test",
    group: GroupName = None,
    image_size: ImageSize = None,
    batch_size: BatchSize = 32,
    mirrored: Mirrored = None,
) -> None:
    """Print every aggregator's accuracy, from one pass of the backbone."""
    from posthoc.comparison import Comparison

    wrapped = _ready(model, group, None, image_size, mirrored)
    splits, examples = split_for(wrapped, Path(model), data, root, split)
    comparison = Comparison(wrapped)
    scores = comparison.accuracies(examples, batch_size)
    rows = (
        (n, f"{score:.2%}", "untrained" if n in comparison.untrained else "")
        for n, score in scores.items()
    )
    print_table(["Aggregator", "Accuracy", ""], rows)
    console().print(f"Under {wrapped.invariant.group}, {describe_split(splits, examples, split)}")


def finetune(
    model: Annotated[str | None, Argument(help=MODEL_HELP, show_default=False)] = None,
    data: Annotated[str | None, unset(DATA_HELP, "none")] = None,
    root: Root = None,
    fraction: Fraction = None,
    group: GroupName = None,
    aggregate: Aggregate = None,
    regime: Annotated[
        str | None, unset("What trains besides a learned aggregator: none, head or whole.", "head")
    ] = None,
    image_size: ImageSize = None,
    epochs: Annotated[int | None, unset("", "10; 1 for whole", min=1)] = None,
    batch_size: Annotated[int | None, unset("Over all processes.", "32", min=1)] = None,
    learning_rate: Annotated[
        float | None, unset("", "0.003; 0.0001 for whole", "--learning-rate", "--lr", min=0)
    ] = None,
    weight_decay: WeightDecay = None,
    label_smoothing: LabelSmoothing = None,
    precision: Precision = None,
    augment: Augment = None,
    seed: Annotated[int | None, unset("Fixes new weights and the batches.", "0")] = None,
    data_seed: Annotated[int | None, unset("Fixes the splits.", "the model's")] = None,
    mirrored: Mirrored = None,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a wrapped model's aggregator, its head, or all of it."""
    options = dict(locals(), command="posthoc finetune")
    from gevit.models.factory import MODEL_FILE, model_file
    from posthoc.pretrained import is_pretrained_name
    from posthoc.runs import set_up

    if model and not is_pretrained_name(model):
        options["model"] = str(Path(model).resolve())
        if overwrite and out and (out / MODEL_FILE).resolve() == model_file(Path(model)).resolve():
            raise ValueError(f"--overwrite would delete {model}, which the run starts from")
    start_run(options, set_up)


def predict(
    model: Model,
    images: Images,
    csv: Csv = None,
    group: GroupName = None,
    aggregate: Aggregate = None,
    image_size: ImageSize = None,
    batch_size: BatchSize = 32,
    mirrored: Mirrored = None,
) -> None:
    """Classify image files, whichever way up they are."""
    report_predictions(
        lambda: _ready(model, group, aggregate, image_size, mirrored), images, csv, batch_size
    )


def plot(
    model: Model,
    image: ImageFile = None,
    group: GroupName = None,
    image_size: ImageSize = None,
    out: Annotated[Path, Option(help="The folder for the pictures.")] = Path("plots"),
    mirrored: Mirrored = None,
) -> None:
    """Draw each aggregator's probabilities, and a learned one's weights as the input turns."""
    from gevit.plots import save_figure
    from posthoc.plots import plot_probabilities, plot_weights

    wrapped, picture = _ready(model, group, None, image_size, mirrored), picture_from(image)
    drawings = {"aggregators": plot_probabilities}
    if wrapped.invariant.aggregate in ("attention", "weighted"):
        drawings["weights"] = plot_weights
    for name, draw in drawings.items():
        save_figure(draw(wrapped, picture), out / f"{name}.png")
        console().print(f"Wrote {out / name}.png")


def _ready(
    source: str,
    group: str | None,
    aggregate: str | None,
    image_size: int | None,
    mirrored: bool | None,
) -> "Wrapped":
    import torch

    from posthoc.runs import open_wrapped

    torch.manual_seed(0)  # for an aggregator that is not yet trained
    wrapped = open_wrapped(source, group, aggregate, image_size)
    common.put_to_use(wrapped.invariant.model, source, mirrored)  # type: ignore[arg-type]
    return wrapped.to(next(wrapped.parameters()).device)


app = common.make_app(
    "Makes any trained image model invariant to rotations and mirrors.",
    evaluate,
    finetune,
    predict,
    plot,
)
