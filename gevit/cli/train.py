"""`gevit train`"""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gevit.cli.common import DATA_HELP, Root, console

PRESETS_OWN = "the preset's"


def _option(text: str, default: str, *names: str, **limits: Any) -> Any:
    """Left out, an option is None: a resumed run then keeps its own value."""
    return Option(*names, help=text, show_default=default, **limits)


def train(
    data: Annotated[str | None, _option(DATA_HELP, "digits: 5,000 bundled ones, rotated")] = None,
    root: Root = None,
    fraction: Annotated[
        float | None, _option("The share of the training images to use.", "1")
    ] = None,
    image_size: Annotated[
        int | None, _option("The side to resize to.", "the data's", min=1)
    ] = None,
    model: Annotated[
        str | None, _option("A preset; `gevit info` lists them.", "hybrid_lifted")
    ] = None,
    group: Annotated[str | None, _option("Cn or Dn.", PRESETS_OWN)] = None,
    window: Annotated[int | None, _option("The attention window; odd.", PRESETS_OWN)] = None,
    patch_size: Annotated[
        int | None, _option("For gevit_patch and the ViTs.", PRESETS_OWN, min=1)
    ] = None,
    epochs: Annotated[int | None, _option("", "enough to see 48,000 images", min=1)] = None,
    batch_size: Annotated[
        int | None, _option("Over all processes.", "32; 64 for a ViT", min=1)
    ] = None,
    learning_rate: Annotated[
        float | None, _option("", "0.01; 0.001 for a ViT", "--learning-rate", "--lr", min=0)
    ] = None,
    weight_decay: Annotated[float | None, _option("", "0.01", min=0)] = None,
    optimizer: Annotated[
        str | None, _option("muon, adamw or adam.", "muon; adamw for a ViT")
    ] = None,
    schedule: Annotated[str | None, _option("cosine, linear or constant.", "cosine")] = None,
    precision: Annotated[str | None, _option("fp32, or mixed bf16 or fp16.", "fp32")] = None,
    augment: Annotated[
        str | None,
        _option("none, or some of rotate,flip,shift,randaugment,mixup.", "what suits the data"),
    ] = None,
    cuda_graph: Annotated[
        bool | None, _option("Replay each step as a graph.", "on one GPU")
    ] = None,
    seed: Annotated[int | None, _option("Fixes the weights and the batches.", "0")] = None,
    data_seed: Annotated[int | None, _option("Fixes the splits and their angles.", "0")] = None,
    backend: Annotated[str | None, _option("auto, numba, triton or reference.", "auto")] = None,
    out: Annotated[Path | None, _option("The run's folder.", "runs/TIME")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run in --out.")] = False,
) -> None:
    """Train a model, keep its best epoch by validation, and test that once."""
    options = {name: value for name, value in locals().items() if value is not None}
    for name in "out", "resume", "overwrite":
        options.pop(name, None)
    if augment is not None:
        options["augment"] = tuple(n for n in augment.replace(",", " ").split() if n != "none")
    if resume and out is None:
        raise ValueError("--resume needs the run's folder as --out")
    from gevit.training.runs import run_training

    out, screen = out or Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}"), console()
    metrics = run_training(options, out, screen, resume, overwrite)
    tested = metrics["examples"]["test"]
    screen.print(f"Test accuracy: {metrics['test_accuracy']:.1%} on {tested:,} images")
    screen.print(
        f"A quarter turn moves the logits by {metrics['quarter_turn_error']:.1e} (relative)"
    )
    screen.print(
        f"Took {metrics['seconds']:.0f} s on the {metrics['backend']} back end; saved in {out}"
    )
