"""`sae index`, and its steps `embed` and `train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gevit.cli.common import console, printable, unset
from sae.cli.options import DEFAULT_FOLDER, progress_bars

FILES = ".npy, .safetensors, .h5 or .pt"
WHITEN_HELP = "0 suits a search for pictures of one kind, and 0.5 one for copies."
EncoderName = Annotated[
    str | None,
    unset(
        "clip, siglip, dinov2, such a model's hub name or folder, or a gevit model.",
        "as before, or clip",
    ),
]
InvariantGroup = Annotated[
    str | None,
    unset(
        "D4 gives turned and mirrored copies one code, in 8 times the time.", "as before, or none"
    ),
]
ImageSize = Annotated[
    int | None,
    unset("The side to stretch images to.", "as before, or the encoder's", min=1, max=4096),
]


def index(
    source: Annotated[Path, Argument(help=f"A folder of photos, or embeddings as {FILES}.")],
    out: Annotated[Path, Option(help="The folder for the index.")] = DEFAULT_FOLDER,
    encoder: EncoderName = None,
    invariant: InvariantGroup = None,
    image_size: ImageSize = None,
    k: Annotated[
        int | None, unset("Concepts in an image's code.", "64", "-k", "--k", min=1)
    ] = None,
    whiten: Annotated[float | None, unset(WHITEN_HELP, "0.2", min=0, max=0.5)] = None,
    autoencoder: Annotated[
        Path | None,
        unset("A saved autoencoder, or another index's folder.", "as before, or a new one"),
    ] = None,
    retrain: Annotated[bool, Option("--retrain", help="Train a new autoencoder.")] = False,
    photos: Annotated[
        Path | None, Option(help="Where the images of a file of embeddings are.")
    ] = None,
) -> None:
    """Embed what is new, train an autoencoder if there is none, and build the index."""
    from sae.building import build

    choices = {"name": encoder, "invariant": invariant, "image_size": image_size}
    recipe = {name: value for name, value in (("k", k), ("whiten", whiten)) if value is not None}
    with progress_bars() as progress:
        build(source, out, progress, autoencoder, retrain, photos, recipe, **choices)


def embed(
    photos: Annotated[Path, Argument(help="A folder of images, at any depth.")],
    out: Annotated[Path, Option(help="A .safetensors file.")] = Path("embeddings.safetensors"),
    encoder: EncoderName = None,
    invariant: InvariantGroup = None,
    image_size: ImageSize = None,
    hdf5: Annotated[Path | None, Option(help="Also write the challenge's descriptors.")] = None,
) -> None:
    """Embed the photos that are new or changed since the last run."""
    from sae.building import embed_photos

    if out.suffix != ".safetensors" or (hdf5 and hdf5.resolve() == out.resolve()):
        raise ValueError("--out must end in .safetensors; --hdf5 writes HDF5 beside it")
    choices = {"name": encoder, "invariant": invariant, "image_size": image_size}
    with progress_bars() as progress:
        embeddings = embed_photos(photos, out, progress, **choices)
    if hdf5:
        embeddings.export_hdf5(hdf5)
    console().print(f"Wrote {printable(str(out))}")


def train(
    embeddings: Annotated[Path, Argument(help=f"{FILES}. It may be larger than memory.")],
    out: Annotated[Path, Option(help="A .safetensors file.")] = Path("autoencoder.safetensors"),
    kind: Annotated[str, Option(help="topk, batchtopk, or SpIRE's relu.")] = "topk",
    k: Annotated[int, Option("-k", "--k", min=1, help="Active latents in a code.")] = 32,
    latents: Annotated[int | None, unset("", "8 times the width", min=1)] = None,
    steps: Annotated[int | None, unset("", "30 epochs, from 300 to 10,000", min=1)] = None,
    batch_size: Annotated[int | None, unset("", "from 256 to 4,096", min=1)] = None,
    learning_rate: Annotated[
        float | None, unset("", "0.001; 0.0005 for relu", "--learning-rate", "--lr", min=0)
    ] = None,
    l1: Annotated[
        float | None, unset("The penalty on a code's sum.", "3e-5 for relu", "--l1", min=0)
    ] = None,
    whiten: Annotated[float, Option(min=0, max=0.5, help=WHITEN_HELP)] = 0,
    seed: int = 0,
    saelens: Annotated[Path | None, Option(help="Also write a folder for SAELens.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace what is there.")] = False,
) -> None:
    """Train a sparse autoencoder, and report on held-out rows."""
    from sae.building import train_with_progress
    from sae.embeddings import read_embeddings
    from sae.foreign import CONFIG

    if out.resolve() == embeddings.resolve() or out.is_dir():
        raise ValueError(f"--out must name a new file, not {out}")
    for path in out, saelens and saelens / CONFIG:
        if path and path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists; pass --overwrite to replace it")
    shape = {"d_sae": latents, "kind": kind, "k": k, "whiten": whiten}
    recipe = {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate, "l1": l1}
    with progress_bars() as progress:
        model = train_with_progress(
            read_embeddings(embeddings), progress, **shape, **recipe, seed=seed
        )
    model.save(out)
    if saelens:
        model.export_saelens(saelens)
    console().print(f"Wrote {printable(str(out))}")
