"""Keeps a file of embeddings in step with a folder of photos.

New embeddings go to small journal files beside it, so a killed run loses seconds of work.
"""

import glob
import hashlib
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

import torch
from rich.progress import Progress
from torch import Tensor

from gevit.cli.common import printable
from gevit.data.images import SUFFIXES, image_paths
from gevit.files import holds, locked, remove_partial
from sae.embeddings import KIND, Embeddings, read_embeddings
from sae.layout import PLOTS_FILE

if TYPE_CHECKING:
    from sae.encoders import Encoder

JOURNAL_SECONDS = 10
UNREAD_SUFFIXES = ".heic", ".heif"  # listed, so that each is reported
PHOTO_SUFFIXES = SUFFIXES.union(UNREAD_SUFFIXES)
File = tuple[str, int, int]  # its name, size and time


@dataclass(frozen=True)
class Update:
    embeddings: Embeddings
    embedded: int
    removed: int
    skipped: int


def saved_embeddings(path: Path) -> list[Embeddings]:
    """What earlier runs left for `path`, whether they finished or not."""
    if path.exists() and not holds(path, KIND):
        raise FileExistsError(f"{path} is damaged, or is not a file that `sae embed` wrote")
    return [read_embeddings(file) for file in (path, *_journal(path)) if file.exists()]


def embed_folder(folder: Path, path: Path, encoder: "Encoder", progress: Progress) -> Update:
    """Embed the photos that are new or changed, and forget those that are gone."""
    folder = folder.resolve()
    with locked(path.with_name(f".{path.name}.lock"), f"another process is writing {path}"):
        earlier = saved_embeddings(path)
        for part in earlier:
            _check_fits(part, path, folder, encoder)
        own = path.resolve().parent / PLOTS_FILE  # if the index lies among the photos
        photos = image_paths(folder, PHOTO_SUFFIXES)
        files = [_describe(photo, folder) for photo in photos if photo != own]
        known = {file: row for part in earlier for file, row in _rows_by_file(part)}
        places = [(part.folder, part.encoder and part.encoder.name) for part in earlier]
        if path.exists() and places == [(folder, encoder.spec.name)] and known.keys() == set(files):
            return Update(earlier[0], 0, 0, 0)
        gone = _follow_moves(known, files, folder)
        wanted = [file for file in files if file not in known]

        def gathered(rows: dict[File, Tensor]) -> Embeddings:
            stamps = torch.tensor([file[1:] for file in rows])
            names = [file[0] for file in rows]
            return Embeddings(torch.stack([*rows.values()]), names, encoder.spec, folder, stamps)

        embedded = 0
        for rows in _embed(wanted, folder, encoder, progress):
            gathered(rows).save(path.with_name(f".{path.name}.{uuid4().hex}.journal"))
            known |= rows
            embedded += len(rows)
        if not (kept := {file: known[file] for file in files if file in known}):
            raise ValueError(f"{folder} holds no image that can be read")
        embeddings = gathered(kept)
        embeddings.save(path)
        for part_path in _journal(path):
            part_path.unlink()
        remove_partial(path.parent, glob.escape(path.name))
    return Update(embeddings, embedded, gone, len(wanted) - embedded)


def embed_cached(folder: Path, cache: Path, encoder: "Encoder", progress: Progress) -> Embeddings:
    """They are kept in the folder `cache`, in a file that is made again if it is damaged."""
    key = hashlib.sha256(bytes(folder.resolve()) + str(encoder.spec).encode()).hexdigest()[:12]
    path = cache / f"images-{key}.safetensors"
    try:
        saved_embeddings(path)
    except (FileExistsError, ValueError):
        for file in path, *_journal(path):
            file.unlink(missing_ok=True)
    return embed_folder(folder, path, encoder, progress).embeddings


def _follow_moves(known: dict[File, Tensor], files: list[File], folder: Path) -> int:
    """A file that turns up in another folder keeps its embedding. Returns how many are gone."""
    names = {file[0] for file in files}
    missing = [file for file in known if file[0] not in names]
    if not missing:
        return 0
    for parent in {folder / place for file in missing for place in Path(file[0]).parents}:
        if parent.is_symlink() and not parent.exists():
            raise FileNotFoundError(
                f"the link {parent} is broken; mend it, or remove it to forget its photos"
            )
    looks = Counter((Path(file[0]).name, *file[1:]) for file in missing)
    rows = {(Path(file[0]).name, *file[1:]): known[file] for file in missing}
    for file in files:
        look = Path(file[0]).name, *file[1:]
        # Whole seconds, as archives have, may be the same for two folders' tiles of one name.
        if file not in known and looks[look] == 1 and file[2] % 10**9:
            known[file], looks[look] = rows[look], 0
    return looks.total()


def _journal(path: Path) -> list[Path]:
    return list(path.parent.glob(f".{glob.escape(path.name)}.*.journal"))


def _check_fits(part: Embeddings, path: Path, folder: Path, encoder: "Encoder") -> None:
    if part.file:
        raise ValueError(f"{path} holds the embeddings of {part.file}; choose another --out")
    if part.encoder != encoder.spec:
        raise ValueError(
            f"{path} holds embeddings by {part.encoder or 'an unknown encoder'}, "
            f"not {encoder.spec}; choose another --out"
        )
    if part.folder != folder and not _has_moved(part, folder):
        raise ValueError(f"{path} holds the photos of {part.folder}; choose another --out")


def _has_moved(part: Embeddings, folder: Path) -> bool:
    """Whether its own folder is gone, and most of its files are in this one."""
    files = [(folder / file[0], file[1]) for file, _ in _rows_by_file(part)]
    here = sum(path.is_file() and path.stat().st_size == size for path, size in files)
    return not (part.folder and part.folder.exists()) and 2 * here > len(files)


def _describe(photo: Path, folder: Path) -> File:
    status = photo.stat() if photo.exists() else photo.lstat()  # a broken link is reported later
    return photo.relative_to(folder).as_posix(), status.st_size, status.st_mtime_ns


def _rows_by_file(part: Embeddings) -> Iterator[tuple[File, Tensor]]:
    assert part.stamps is not None
    for name, (size, written), row in zip(part.labels, part.stamps.tolist(), part[:], strict=True):
        yield (name, size, written), row


def _embed(
    files: list[File], folder: Path, encoder: "Encoder", progress: Progress
) -> Iterator[dict[File, Tensor]]:
    """Every few seconds, the embeddings since the last time."""

    def read(file: File) -> Tensor | None:
        try:
            return encoder.prepare(folder / file[0])
        except ValueError as error:
            progress.console.print(f"Skipped: {printable(str(error))}")
            return None

    bar, size = progress.add_task("Embedding", total=len(files)), encoder.batch_size
    rows: dict[File, Tensor] = {}
    saved_at = time.monotonic()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        coming = pool.map(read, files[:size])
        for start in range(0, len(files), size):
            pairs = list(zip(files[start : start + size], coming, strict=True))
            coming = pool.map(read, files[start + size : start + 2 * size])  # while the model runs
            if images := {file: image for file, image in pairs if image is not None}:
                rows |= zip(images, encoder.embed_images([*images.values()]), strict=True)
            progress.advance(bar, len(pairs))
            if rows and (
                time.monotonic() - saved_at > JOURNAL_SECONDS or start + size >= len(files)
            ):
                yield rows
                rows, saved_at = {}, time.monotonic()
