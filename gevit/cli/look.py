"""`gevit check`, `gevit plot` and `gevit info`"""

import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gevit.cli.common import (
    Backend,
    Mirrored,
    ModelOrPreset,
    Preset,
    console,
    print_table,
    ready_model,
)

if TYPE_CHECKING:
    from torch import Tensor

    from gevit.models import Classifier

PLOTS = "turning", "positions", "attention", "features"
PACKAGES = "gevit", "torch", "torchvision", "numba", "triton", "accelerate", "h5py", "tensorboard"
ImageFile = Annotated[Path | None, Option(help="An image file.", show_default="a bundled digit")]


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
    network.config = config = replace(
        network.config, image_size=image_size or network.config.image_size
    )
    coarse = 2, config.in_channels, *[max(config.image_size // 4, 2)] * 2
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


def plot(
    model: ModelOrPreset,
    kind: Annotated[
        list[str] | None, Option(help=f"Any of {', '.join(PLOTS)}.", show_default="all that apply")
    ] = None,
    image: ImageFile = None,
    beside: Annotated[
        list[str] | None, Option(help="Another model for `turning`, such as a plain ViT.")
    ] = None,
    layer: Annotated[int, Option(help="Counted from 0, or back from -1.")] = 0,
    pixel: Annotated[
        tuple[int, int] | None,
        Option(help="Row and column in the layer's maps.", show_default="centre"),
    ] = None,
    channel: Annotated[int, Option(help="For `features`.")] = 0,
    out: Annotated[Path, Option(help="The folder for the pictures.")] = Path("plots"),
    preset: Preset = None,
    mirrored: Mirrored = None,
    backend: Backend = "auto",
) -> None:
    """Draw predictions as the input turns, position embeddings, attention and feature maps."""
    if unknown := set(kind or ()) - set(PLOTS):
        raise ValueError(f"unknown plot {min(unknown)!r}; choose from {', '.join(PLOTS)}")
    from gevit import plots

    network = ready_model(model, preset, backend, mirrored)
    others = {name: ready_model(name, None, backend) for name in beside or ()}
    titled = {_title(name, each): each for name, each in ({model: network} | others).items()}
    picture = picture_from(image)
    drawings = {
        "turning": lambda: plots.plot_turning(titled, picture),
        "positions": lambda: plots.plot_positions(network, layer),
        "attention": lambda: plots.plot_attention(network, picture, layer, pixel),
        "features": lambda: plots.plot_features(network, picture, layer, channel),
    }
    applying = ["turning"] + ["positions", "attention"] * hasattr(network.config, "window")
    for name in kind or applying + ["features"] * hasattr(network.config, "group"):
        plots.save_figure(drawings[name](), out / f"{name}.png")
        console().print(f"Wrote {out / name}.png")


def _title(name: str, model: "Classifier") -> str:
    return f"{name} ({getattr(model.config, 'group', 'not equivariant')})"


def picture_from(image: Path | None) -> "Tensor":
    from gevit.data.decoding import read_image
    from gevit.data.digits import read_bundled

    if image:
        return read_image(image)
    digits = read_bundled()
    return digits[digits.labels == 7][:1].images[0]


def info() -> None:
    """List the versions, devices, back ends and presets."""
    import torch

    from gevit.models import PRESETS
    from gevit_kernels import BACKENDS, choose_backend

    vectors = torch.backends.cpu.get_cpu_capability()
    rows = [("python", platform.python_version()), *((name, _version(name)) for name in PACKAGES)]
    rows.append(("cpu", f"{torch.get_num_threads()} threads, {vectors}"))
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        rows.append((f"cuda:{index}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"))
    best = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for backend in BACKENDS:
        device = torch.device("cpu") if backend == "numba" else best
        try:
            state = f"runs {choose_backend(backend, device, torch.float32)} on {device}"
        except ValueError as error:
            state = f"unavailable: {str(error).split(';')[0]}"
        rows.append((f"backend {backend}", state))
    print_table(["What", "Here"], [*rows, ("presets", ", ".join(PRESETS))])


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
