"""What several commands take."""

from pathlib import Path
from typing import Annotated

from rich.progress import MofNCompleteColumn, Progress
from typer import Option

from gevit.cli.common import console

DEFAULT_FOLDER = Path("sae-index")
IndexFolder = Annotated[Path, Option(help="The folder that `sae index` made.")]
METRIC_HELP = "l1 on the codes, or cosine on the embeddings."
Count = Annotated[int, Option("-k", "--k", min=1, help="Results for each query.")]
Sheet = Annotated[Path | None, Option(help="Draw a contact sheet, as a .png.")]


def progress_bars() -> Progress:
    return Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=console(errors=True)
    )
