"""The steps from photos, or from their embeddings, to a collection."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from rich.progress import Progress

from gevit.cli.common import printable
from gevit.files import locked, remove_partial
from sae.autoencoder import SparseAutoencoder
from sae.collection import Collection, index_of
from sae.embeddings import Embeddings, read_embeddings
from sae.encoder_spec import EncoderSpec
from sae.ids import as_ids
from sae.index import Index
from sae.layout import EMBEDDINGS_FILE, INDEX_FILE, autoencoder_file
from sae.photos import embed_folder, saved_embeddings
from sae.training import train

if TYPE_CHECKING:
    from sae.encoders import Encoder

# The choice of benchmarks/copy_detection.py.
RECIPE: dict[str, Any] = {"k": 64, "whiten": 0.2}


def embed_photos(photos: Path, path: Path, progress: Progress, **choices: Any) -> Embeddings:
    """`choices` are an `Encoder`'s. Those that are None stay as they were in an earlier run."""
    if not photos.is_dir():
        raise FileNotFoundError(f"there is no folder {photos}")
    earlier = next((part.encoder for part in saved_embeddings(path)), None)
    update = embed_folder(photos, path, _open_encoder(earlier, choices), progress)
    progress.console.print(
        f"{len(update.embeddings):,} images: {update.embedded:,} embedded, "
        f"{update.removed:,} removed, {update.skipped:,} skipped"
    )
    return update.embeddings


def train_with_progress(
    embeddings: Embeddings, progress: Progress, **settings: Any
) -> SparseAutoencoder:
    bar = progress.add_task("Training", total=None)
    model, quality = train(
        embeddings,
        **settings,
        on_step=lambda done, total: progress.update(bar, completed=done, total=total),
    )
    progress.console.print(str(quality))
    return model


def build(
    source: Path,
    out: Path,
    progress: Progress,
    autoencoder: Path | None = None,
    retrain: bool = False,
    photos: Path | None = None,
    recipe: dict[str, Any] | None = None,
    **choices: Any,
) -> None:
    """`source` is a folder of photos or a file of embeddings, whose images may be in `photos`.
    `recipe` changes how a new autoencoder is trained, and `choices` are the encoder's."""
    if not source.exists():
        raise FileNotFoundError(f"there is no {source}")
    if retrain and autoencoder:
        raise ValueError("--retrain and --autoencoder contradict each other")
    if photos and source.is_dir():
        raise ValueError(f"--photos is for a file of embeddings, and {source} is a folder")
    model = None if autoencoder is None else _open_autoencoder(autoencoder)
    with locked(out / ".lock", f"another process is indexing into {out}"):
        for name in INDEX_FILE, "autoencoder-*":
            remove_partial(out, name)
        model = model or (None if retrain else _current_autoencoder(out))
        if model and not (recipe or {}).items() <= (model.recipe or {}).items():
            remedy = "leave them out with --autoencoder" if autoencoder else "add --retrain"
            raise ValueError(f"-k and --whiten are for a new autoencoder; {remedy}")
        store = out / EMBEDDINGS_FILE
        if source.is_dir():
            embeddings = embed_photos(source, store, progress, **choices)
        else:
            embeddings = _import(source, store, photos, **choices)
        model = model or train_with_progress(embeddings, progress, **RECIPE | (recipe or {}))
        index = index_of(embeddings, model)
        if not source.is_dir():  # only now are they known to be sound
            embeddings.save(store)
        model.save(autoencoder_file(out, model.fingerprint))
        index.save(out / INDEX_FILE)
    progress.console.print(f"Indexed {len(index):,} images in {printable(str(out))}")


def _open_encoder(earlier: EncoderSpec | None, choices: dict[str, Any]) -> "Encoder":
    from sae.encoders import Encoder

    kept = {name: getattr(earlier, name) for name in choices} if earlier else {}
    return Encoder(**kept | {name: value for name, value in choices.items() if value is not None})


def _open_autoencoder(path: Path) -> SparseAutoencoder:
    return (
        Collection(path).autoencoder
        if (path / INDEX_FILE).exists()
        else SparseAutoencoder.load(path)
    )


def _current_autoencoder(out: Path) -> SparseAutoencoder | None:
    """The index's, or if that is missing or damaged, the newest."""
    saved = sorted(out.glob(autoencoder_file(out, "*").name), key=lambda path: path.stat().st_mtime)
    if len(saved) > 1:
        with suppress(ValueError, FileNotFoundError):
            saved.append(autoencoder_file(out, Index.load(out / INDEX_FILE).origin.autoencoder))
    return SparseAutoencoder.load(saved[-1]) if saved else None


def _import(file: Path, store: Path, photos: Path | None, **choices: Any) -> Embeddings:
    earlier = saved_embeddings(store)  # which refuses a file of the user's in that place
    if file.resolve() == store.resolve():
        embeddings = earlier[0]
    else:
        embeddings = replace(read_embeddings(file), file=file.resolve())
        as_ids(embeddings.labels).check_new([])
        for part in earlier:
            _check_same_source(part, embeddings, store.parent)
    known = earlier[0] if earlier else embeddings
    spec = embeddings.encoder or known.encoder
    if any(value is not None for value in choices.values()):
        encoder = _open_encoder(spec, choices)
        spec = encoder.spec
        width = encoder.embed_images([encoder.prepare(torch.zeros(1, 1, 1))]).shape[1]
        if width != embeddings.width:
            raise ValueError(f"{file} has the width {embeddings.width}, and {spec} gives {width}")
        if embeddings.encoder not in (None, spec):
            raise ValueError(f"{file} was made by {embeddings.encoder}, not by {spec}")
    folder = (photos or embeddings.folder or known.folder or file.parent).resolve()
    return replace(embeddings, encoder=spec, folder=folder)


def _check_same_source(old: Embeddings, new: Embeddings, out: Path) -> None:
    """The file may have changed, or have moved, but not both."""
    if old.file == new.file:
        return
    if not (old.file and old.labels == new.labels and torch.equal(old[:], new[:])):
        raise ValueError(f"{out} indexes {old.file or old.folder}; choose another --out")
