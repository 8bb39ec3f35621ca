"""`gevit plot`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gevit.cli.common import (
    Backend,
    Mirrored,
    ModelOrPreset,
    Preset,
    console,
    ready_model,
)

if TYPE_CHECKING:
    from torch import Tensor

    from gevit.models import Classifier

PLOTS = "turning", "positions", "attention", "features"
ImageFile = Annotated[Path | None, Option(help="An image file.", show_default="a bundled digit")]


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
    applying = ["turning"]
    if hasattr(network.config, "window"):
        applying += ["positions", "attention"]
    if hasattr(network.config, "group"):
        applying.append("features")
    for name in kind or applying:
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
