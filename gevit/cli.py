"""The `gevit` command. Torch is imported inside the commands, so that --help is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from typer import Option

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

DEFAULT_IMAGES_SEEN = 32_000


@app.callback()
def main() -> None:
    """Rotation- and mirror-equivariant vision on fused kernels."""


@app.command()
def train(
    data: Annotated[
        Path | None,
        Option(help="A folder with MNIST's four IDX files.", show_default="5,000 bundled digits"),
    ] = None,
    out: Annotated[
        Path | None,
        Option(help="Where the model and metrics.json go.", show_default="runs/MODEL-TIME"),
    ] = None,
    model: Annotated[str, Option(help="A preset, such as gevit_rotmnist.")] = "gevit_small",
    group: Annotated[str | None, Option(help="Cn or Dn.", show_default="the preset's")] = None,
    window: Annotated[
        int | None, Option(help="The attention window; odd.", show_default="the preset's")
    ] = None,
    epochs: Annotated[
        int | None, Option(min=1, show_default=f"enough to see {DEFAULT_IMAGES_SEEN:,} images")
    ] = None,
    batch_size: Annotated[int, Option(min=1)] = 32,
    learning_rate: Annotated[float, Option("--learning-rate", "--lr", min=0)] = 1e-2,
    weight_decay: Annotated[float, Option(min=0)] = 1e-2,
    augment: Annotated[bool, Option(help="Turn each training image anew in every epoch.")] = True,
    seed: Annotated[int, Option(help="Fixes the splits, the angles and the training.")] = 0,
    backend: Annotated[str, Option(help="auto, numba, triton or reference.")] = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run in --out.")] = False,
) -> None:
    """Train a GE-ViT on MNIST digits turned by random angles."""
    import torch

    from gevit.data import rotated_digits
    from gevit.models import create_model
    from gevit.runs import claim_folder, run_training
    from gevit.training import Recipe

    console = Console(markup=False, highlight=False, soft_wrap=True)
    with _errors_as_messages():
        digits = rotated_digits(data, seed)
        torch.manual_seed(seed)
        network = create_model(
            model,
            group,
            window,
            digits.num_classes,
            backend=backend,
            in_channels=digits.train.images.shape[1],
            mean=digits.mean,
            std=digits.std,
        )
        out = out or Path("runs", f"{model}-{datetime.now():%Y%m%d-%H%M%S}")
        claim_folder(out, overwrite)
        epochs = epochs or max(round(DEFAULT_IMAGES_SEEN / len(digits.train)), 1)
        recipe = Recipe(epochs, batch_size, learning_rate, weight_decay, augment, seed)
        parameters = sum(parameter.numel() for parameter in network.parameters())
        console.print(
            f"Training {model} ({network.config.group}, {parameters:,} parameters) "
            f"on {len(digits.train):,} rotated digits"
        )
        with Progress(
            *Progress.get_default_columns(), TimeElapsedColumn(), console=console
        ) as progress:
            metrics = run_training(network, digits, recipe, out, progress)
    console.print(f"Test accuracy: {metrics['test_accuracy']:.1%} on {len(digits.test):,} digits")
    console.print(
        f"A quarter turn moves the logits by {metrics['quarter_turn_error']:.1e} (relative)"
    )
    console.print(
        f"Took {metrics['seconds']:.0f} s on the {metrics['backend']} back end; saved in {out}"
    )


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, FloatingPointError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error
