"""The steps from photos, or from their embeddings, to a collection."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.progress import Progress

from gevit.cli.common import printable
from gevit.files import locked, remove_partial
from sae.autoencoder import SparseAutoencoder
from sae.collection import EMBEDDINGS_FILE, INDEX_FILE, Collection, autoencoder_file
from sae.embeddings import Embeddings, read_embeddings
from sae.ids import as_ids
from sae.index import Index
from sae.photos import embed_folder, saved_embeddings
from sae.training import train

# The choice of benchmarks/copy_detection.py.
RECIPE: dict[str, Any] = {"k": 64, "whiten": 0.2}


def embed_photos(photos: Path, path: Path, progress: Progress, **choices: Any) -> Embeddings:
    """`choices` are an `Encoder`'s. Those that are None stay as they were in an earlier run."""
    from sae.encoders import Encoder

    if not photos.is_dir():
        raise FileNotFoundError(f"there is no folder {photos}")
    earlier = next((part.encoder for part in saved_embeddings(path)), None)
    kept = {name: getattr(earlier, name) for name in choices} if earlier else {}
    encoder = Encoder(
        **kept | {name: value for name, value in choices.items() if value is not None}
    )
    update = embed_folder(photos, path, encoder, progress)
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
) -> Collection:
    """`source` is a folder of photos or a file of embeddings, whose images may be in `photos`.
    `recipe` changes how a new autoencoder is trained, and `choices` are the encoder's."""
    if not source.exists():
        raise FileNotFoundError(f"there is no {source}")
    if retrain and autoencoder:
        raise ValueError("--retrain and --autoencoder contradict each other")
    model = None if autoencoder is None else _open_autoencoder(autoencoder)
    with locked(out / ".lock", f"another process is indexing into {out}"):
        for name in INDEX_FILE, "autoencoder-*":
            remove_partial(out, name)
        model = model or (None if retrain else _current_autoencoder(out))
        if model and recipe:
            raise ValueError("-k and --whiten are for a new autoencoder; add --retrain")
        if source.is_dir():
            embeddings = embed_photos(source, out / EMBEDDINGS_FILE, progress, **choices)
        else:
            embeddings = _import(source, out / EMBEDDINGS_FILE, photos, **choices)
        model = model or train_with_progress(embeddings, progress, **RECIPE | (recipe or {}))
        index = Index.from_embeddings(embeddings, model, embeddings.labels, normalise=True)
        index.origin = index.origin.filled_from(embeddings.origin)
        if not source.is_dir():  # only now is it known to be sound
            embeddings.save(out / EMBEDDINGS_FILE)
        model.save(autoencoder_file(out, model.fingerprint))
        index.save(out / INDEX_FILE)
    progress.console.print(f"Indexed {len(index):,} images in {printable(str(out))}")
    return Collection(out)


def _open_autoencoder(path: Path) -> SparseAutoencoder:
    return (
        Collection(path).autoencoder
        if (path / INDEX_FILE).exists()
        else SparseAutoencoder.load(path)
    )


def _current_autoencoder(out: Path) -> SparseAutoencoder | None:
    if (out / INDEX_FILE).exists():
        return SparseAutoencoder.load(
            autoencoder_file(out, Index.load(out / INDEX_FILE).origin.autoencoder)
        )
    saved = sorted(out.glob(autoencoder_file(out, "*").name), key=lambda path: path.stat().st_mtime)
    return SparseAutoencoder.load(saved[-1]) if saved else None


def _import(file: Path, path: Path, photos: Path | None, **choices: Any) -> Embeddings:
    embeddings, earlier = read_embeddings(file), saved_embeddings(path)
    as_ids(embeddings.labels).check_new([])
    if earlier and earlier[0].file != file.resolve() and file.resolve() != path.resolve():
        raise ValueError(
            f"{path.parent} indexes {earlier[0].file or earlier[0].folder}; choose another --out"
        )
    known = earlier[0] if earlier else embeddings
    spec = embeddings.encoder or known.encoder
    if chosen := {name: value for name, value in choices.items() if value is not None}:
        from sae.encoders import Encoder

        spec = Encoder(**chosen).spec
        if embeddings.encoder not in (None, spec):
            raise ValueError(f"{file} was made by {embeddings.encoder}, not by {spec}")
    folder = (photos or embeddings.folder or known.folder or file.parent).resolve()
    return replace(embeddings, encoder=spec, folder=folder, file=embeddings.file or file.resolve())
