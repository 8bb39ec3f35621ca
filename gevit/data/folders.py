"""A folder of images for each class, with or without a folder for each split."""

import hashlib
import os
from pathlib import Path
from statistics import median_low

import torch

from gevit.data.decoding import read_header
from gevit.data.images import ImageFiles, on_threads
from gevit.data.layout import Listing, list_splits, unwrapped
from gevit.data.splits import Examples, Images, Request, Splits
from gevit.data.statistics import measure_statistics

HELD_OUT = 0.1  # of each class, for a split that has no folder
PRELOADED_BYTES = 2**30  # a larger dataset is decoded batch by batch
MARKED_FILES = 16
CHECKED_AT_ONCE = 256


def image_folder(folder: Path, request: Request) -> Splits:
    folder = unwrapped(folder)
    listings, unread = list_splits(folder)
    classes = tuple(listings["train"])
    if request.for_training and len(classes) < 2:
        raise ValueError(f"{folder} needs a folder of images for each of two or more classes")
    paths = [path for listing in listings.values() for files in listing.values() for path in files]
    names = [os.fsencode(path.relative_to(folder).as_posix()) for path in paths]
    # In the order of the names' hashes, a new file moves few others between splits.
    keys = [_digest(b"%d %s" % (request.seed, name)) for name in names]
    parts = _labelled(listings, _source(paths, request), keys)

    name = f"the images in {folder}"
    if unread:
        name += f" (not reading {', '.join(unread)})"
    if len(parts) == 1 and not request.for_training and not _was_seen(paths, keys, request):
        name = f"all of {name}"
        parts = dict.fromkeys(["train", "validation", "test"], parts["train"])
    if parts.keys() == {"train", "validation"}:  # as in Imagenette, whose `val` is for reporting
        parts["test"] = parts.pop("validation")
    for split in "test", "validation":
        if split not in parts:
            parts[split], parts["train"] = parts["train"].divide(HELD_OUT)
    train, validation, test = parts["train"], parts["validation"], parts["test"]
    if not request.for_training:
        return Splits(name, (), train, validation, test, classes, (), ())

    if missing := set(range(len(classes))) - set(train.labels.tolist()):
        raise ValueError(
            f"the class {classes[min(missing)]!r} in {folder} has too few images to split"
        )
    if not isinstance(train.source, torch.Tensor):  # a bad file would otherwise show after training
        for rows in torch.cat([validation.rows, test.rows]).split(CHECKED_AT_ONCE):
            train.source[rows]
    marked = sorted(train.rows.tolist(), key=keys.__getitem__)[-MARKED_FILES:]
    marks = *(_mark(paths[row], keys[row]) for row in marked), _digest(b"\n".join(names))
    statistics = measure_statistics(train)
    return Splits(name, marks, train, validation, test, classes, **statistics, augment=("shift",))


def _source(paths: list[Path], request: Request) -> Images:
    if request.channels and request.side and not request.for_training:
        return ImageFiles(paths, request.channels, request.side)
    channels, sides, deep = zip(*on_threads(read_header, paths), strict=True)
    side = request.side or min(median_low(sides), request.largest_side)
    files = ImageFiles(paths, request.channels or max(channels), side)
    size = len(paths) * files.channels * side**2 * (4 if any(deep) else 1)
    return files[torch.arange(len(paths))] if size <= PRELOADED_BYTES else files


def _labelled(listings: dict[str, Listing], source: Images, keys: list[str]) -> dict[str, Examples]:
    """Each split's examples, in the order of their `keys`."""
    parts, start, classes = {}, 0, list(listings["train"])
    for split, listing in listings.items():
        numbers = torch.tensor([classes.index(name) for name in listing])
        labels = numbers.repeat_interleave(torch.tensor([len(files) for files in listing.values()]))
        rows = torch.tensor(sorted(range(start, start + len(labels)), key=keys.__getitem__))
        parts[split] = Examples(source, labels[rows - start], rows)
        start += len(labels)
    return parts


def _mark(path: Path, key: str) -> str:
    """A few training files' names and contents identify a folder that has moved or changed."""
    return f"{key}:{_digest(path.read_bytes())}"


def _was_seen(paths: list[Path], keys: list[str], request: Request) -> bool:
    wanted = {mark.partition(":")[0] for mark in request.trained_on}
    marks = (_mark(path, key) for path, key in zip(paths, keys, strict=True) if key in wanted)
    return any(mark in request.trained_on for mark in marks)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
