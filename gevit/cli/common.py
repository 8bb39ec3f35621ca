"""What the commands share."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Option

if TYPE_CHECKING:
    from gevit.models import Classifier

DATA_HELP = (
    "A folder of images by class or of a dataset's files; or digits, mnist, rotmnist, "
    "rotmnist-generated, pcam, cifar10 or imagenette."
)
ModelFile = Annotated[
    Path, Argument(help="A run's folder, a .safetensors or a published .pt file.")
]
ModelOrPreset = Annotated[
    str, Argument(help="A run's folder, a model file, or an untrained preset.")
]
Preset = Annotated[
    str | None, Option(help="The architecture of a .pt file.", show_default="detected")
]
Mirrored = Annotated[
    bool | None,
    Option(help="Whether the model learned mirrored images.", show_default="its config's"),
]
Backend = Annotated[str, Option(help="auto, numba, triton or reference.")]
Root = Annotated[
    Path | None,
    Option(help="Where a named dataset is, or goes.", show_default="~/.cache/gevit/NAME"),
]
BatchSize = Annotated[int, Option(min=1)]


def unset(text: str, default: str, *names: str, **limits: Any) -> Any:
    """An option that is None if it is left out, so that a run's or a model's own value can hold."""
    return Option(*names, help=text, show_default=default, **limits)


def make_app(summary: str, *commands: Callable[..., None]) -> typer.Typer:
    app = typer.Typer(
        help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for command in commands:
        app.command()(_with_errors_as_messages(command))
    return app


def _with_errors_as_messages(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
        except (ValueError, OSError, FloatingPointError, ImportError) as error:
            console(errors=True).print(f"Error: {printable(str(error))}")
            raise typer.Exit(1) from error
        except RuntimeError as error:
            if type(error).__name__ != "OutOfMemoryError":  # by name, so as not to import torch
                raise
            console(errors=True).print("Error: the GPU ran out of memory; lower --batch-size")
            raise typer.Exit(1) from error

    return run


def console(errors: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=errors)


def printable(text: str) -> str:
    """File names may hold control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def print_table(header: list[str], rows: Iterable[Iterable[str]]) -> None:
    """A terminal that is too narrow gets folded cells, and a pipe whole lines."""
    lines, screen = [[printable(cell) for cell in row] for row in (header, *rows)], console()
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    if screen.is_terminal and sum(widths) + 2 * len(widths) > screen.width:
        table = Table(*(Column(name, overflow="fold") for name in header), box=None, pad_edge=False)
        for line in lines[1:]:
            table.add_row(*map(Text, line))
        screen.print(table, soft_wrap=False)
    else:  # rich's layout would take a millisecond a row
        texts = ("  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines)
        screen.out("\n".join(texts))  # which, unlike print, ends quietly under `| head`


def ready_model(
    source: Path | str,
    preset: str | None,
    backend: str,
    mirrored: bool | None = None,
    **overrides: Any,
) -> "Classifier":
    """In eval mode, on the best device. A `str` may name a preset, which `overrides` change."""
    import torch

    from gevit.models import PRESETS, create_model, open_model

    overrides = {name: value for name, value in overrides.items() if value is not None}
    if isinstance(source, str) and source in PRESETS and not Path(source).exists():
        torch.manual_seed(0)
        model = create_model(source, backend=backend, **overrides).eval()
    else:
        model = open_model(Path(source), preset, backend)
    return put_to_use(model, source, mirrored)


def put_to_use(model: "Classifier", source: Path | str, mirrored: bool | None) -> "Classifier":
    """Settles whether it learned mirrored images, and moves it to the best device."""
    from gevit.training.step import uses_cpu

    if mirrored is not None:
        model.config = replace(model.config, mirrored=mirrored)
    elif model.config.mirrored:
        console(errors=True).print(
            f"{source} is taken to have learned mirrored digits, as the published rotated-MNIST "
            "models did, so its images are transposed. --no-mirrored turns that off."
        )
    return model.to("cpu" if uses_cpu(model.backend) else "cuda")
