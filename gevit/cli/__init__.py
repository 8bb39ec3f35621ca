"""The `gevit` command. Torch is imported inside the commands, so that --help is quick."""

import typer

from gevit.cli.common import with_errors_as_messages
from gevit.cli.look import check, info, plot
from gevit.cli.profile import profile
from gevit.cli.train import train
from gevit.cli.use import evaluate, predict

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Rotation- and mirror-equivariant vision on fused kernels."""


for command in train, evaluate, predict, check, profile, plot, info:
    app.command()(with_errors_as_messages(command))
