"""`gevit train`"""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any
from uuid import uuid4

from typer import Option

from gevit.cli.common import DATA_HELP, Root, console, unset

PRESETS_OWN = "the preset's"
Fraction = Annotated[float | None, unset("The share of the training images to use.", "1")]
WeightDecay = Annotated[float | None, unset("", "0.01", min=0)]
Precision = Annotated[str | None, unset("fp32, or mixed bf16 or fp16.", "fp32")]
Augment = Annotated[
    str | None,
    unset(
        "none, or some of rotate,quarter,flip,shift,stain,randaugment,mixup.", "what suits the run"
    ),
]
LabelSmoothing = Annotated[
    float | None, unset("The share of a label spread over all classes.", "0")
]
Out = Annotated[Path | None, unset("The run's folder.", "runs/TIME")]
Resume = Annotated[bool, Option("--resume", help="Go on with the run in --out.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a run in --out.")]


def train(
    data: Annotated[str | None, unset(DATA_HELP, "digits: 5,000 bundled ones, rotated")] = None,
    root: Root = None,
    fraction: Fraction = None,
    image_size: Annotated[int | None, unset("The side to resize to.", "the data's", min=1)] = None,
    model: Annotated[
        str | None, unset("A preset; `gevit info` lists them.", "hybrid_lifted")
    ] = None,
    group: Annotated[str | None, unset("Cn or Dn.", PRESETS_OWN)] = None,
    window: Annotated[int | None, unset("The attention window; odd.", PRESETS_OWN)] = None,
    patch_size: Annotated[
        int | None, unset("For gevit_patch and the ViTs.", PRESETS_OWN, min=1)
    ] = None,
    epochs: Annotated[int | None, unset("", "enough to see 64,000 images", min=1)] = None,
    batch_size: Annotated[
        int | None, unset("Over all processes.", "32; 64 for a ViT", min=1)
    ] = None,
    learning_rate: Annotated[
        float | None, unset("", "0.01; 0.001 for a ViT", "--learning-rate", "--lr", min=0)
    ] = None,
    weight_decay: WeightDecay = None,
    label_smoothing: LabelSmoothing = None,
    optimizer: Annotated[str | None, unset("muon, adamw or adam.", "muon; adamw for a ViT")] = None,
    schedule: Annotated[str | None, unset("cosine, linear or constant.", "cosine")] = None,
    precision: Precision = None,
    augment: Augment = None,
    cuda_graph: Annotated[bool | None, unset("Replay each step as a graph.", "on one GPU")] = None,
    seed: Annotated[int | None, unset("Fixes the weights and the batches.", "0")] = None,
    data_seed: Annotated[int | None, unset("Fixes the splits and their angles.", "0")] = None,
    backend: Annotated[str | None, unset("auto, numba, triton or reference.", "auto")] = None,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a model, keep its best epoch by validation, and test that once."""
    options = dict(locals(), command="gevit train")
    from gevit.training.setup import set_up

    start_run(options, lambda options, *_: set_up(options))


def start_run(arguments: dict[str, Any], set_up: Any) -> None:
    """`arguments` are a command's, and `set_up` is for `run_training`."""
    out, resume, overwrite = (arguments.pop(name) for name in ("out", "resume", "overwrite"))
    options = {name: value for name, value in arguments.items() if value is not None}
    if "augment" in options:
        names = options["augment"].lower().replace(",", " ").split()
        options["augment"] = tuple(name for name in names if name != "none")
    if resume and out is None:
        raise ValueError("--resume needs the run's folder as --out")
    from gevit.training.runs import run_training

    out = out or Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{uuid4().hex[:4]}")
    screen = console()
    metrics = run_training(set_up, options, out, screen, resume, overwrite)
    tested = metrics["examples"]["test"]
    screen.print(f"Test accuracy: {metrics['test_accuracy']:.1%} on {tested:,} images")
    screen.print(
        f"A quarter turn moves the logits by {metrics['quarter_turn_error']:.1e} (relative)"
    )
    screen.print(
        f"Took {metrics['seconds']:.0f} s on the {metrics['backend']} back end; saved in {out}"
    )
