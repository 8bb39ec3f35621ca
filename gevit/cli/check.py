"""`gevit check`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gevit.cli.common import (
    Backend,
    ModelOrPreset,
    Preset,
    console,
    print_table,
    ready_model,
)


def check(
    model: ModelOrPreset,
    group: Annotated[
        str | None, Option(help="Cn or Dn.", show_default="the model's, or C4")
    ] = None,
    image: Annotated[
        Path | None, Option(help="An image file.", show_default="smooth noise")
    ] = None,
    image_size: Annotated[int | None, Option(min=1, show_default="the model's")] = None,
    angle: Annotated[float, Option(help="The off-grid turn, in degrees.")] = 45,
    tolerance: Annotated[float, Option(help="The largest error that counts as rounding.")] = 1e-4,
    preset: Preset = None,
    backend: Backend = "auto",
) -> None:
    """Measure a model's equivariance, layer by layer. Exits with 1 if a layer breaks it."""
    from dataclasses import replace

    import torch

    from gevit.data.decoding import read_image
    from gevit.equivariance import check_equivariance
    from gevit.models import PRESETS
    from gevit.training.evaluation import model_inputs

    own_group = group if hasattr(PRESETS.get(model), "group") else None
    network = ready_model(
        model, preset, backend, mirrored=False, group=own_group, image_size=image_size
    )
    if image_size:
        network.config = replace(network.config, image_size=image_size)
    side = max(network.config.image_size // 4, 2)  # smooth once it is resized
    coarse = 2, network.config.in_channels, side, side
    noise = torch.rand(coarse, generator=torch.Generator().manual_seed(0))
    inputs = model_inputs(network, read_image(image)[None] if image else noise)
    report = check_equivariance(network, inputs, group, angle, tolerance)

    header = ["Layer", "Kind", f"On the grid ({report.group})", f"At {angle:g}°"]
    print_table(
        header, ((e.name, e.kind, f"{e.grid:.1e}", f"{e.off_grid:.1e}") for e in report.layers)
    )
    if broken := report.first_broken:
        console().print(
            f"The first layer that breaks equivariance under {report.group} is {broken.name} "
            f"({broken.kind}), by {broken.grid:.1e}"
        )
        console().print(f"The output changes by {report.layers[-1].grid:.1e}")
        raise typer.Exit(1)
    worst = max(layer.grid for layer in report.layers)
    console().print(f"Every layer is equivariant under {report.group} on the grid, to {worst:.1e}")
