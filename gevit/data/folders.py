"""A folder of images for each class, with or without a folder for each split."""

import hashlib
import os
from pathlib import Path
from statistics import median_low

import torch

from gevit.data.finding import is_stray
from gevit.data.images import ImageFiles, image_paths, is_image, on_threads, read_header
from gevit.data.splits import Examples, Request, Splits
from gevit.data.statistics import measure_statistics

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
HELD_OUT = 0.1  # of each class, for a split that has no folder
PRELOADED_PIXELS = 2**30  # a larger training set is decoded batch by batch

Listing = dict[str, list[Path]]  # by class


def image_folder(folder: Path, request: Request) -> Splits:
    folder = _unwrapped(folder)
    listings = _split_listings(folder)
    classes = tuple(listings["train"])
    paths = [path for listing in listings.values() for files in listing.values() for path in files]
    names = [path.relative_to(folder).as_posix() for path in paths]
    marks = _digest(str(folder.resolve())), _digest("\n".join(names))  # either may stay the same
    is_training = request.for_training
    if is_training and len(classes) < 2:
        raise ValueError(f"{folder} needs a folder of images for each of two or more classes")

    files = _image_files(paths, request)
    preloads = is_training and len(paths) * files.channels * files.side**2 <= PRELOADED_PIXELS
    source = files[torch.arange(len(paths))] if preloads else files
    parts, start = {}, 0
    for split, listing in listings.items():
        labels = [classes.index(name) for name, members in listing.items() for _ in members]
        # In the order of the names' hashes, so that a new file moves few others between splits.
        rows = range(start, start + len(labels))
        order = sorted(rows, key=lambda row: _digest(f"{request.seed} {names[row]}"))
        parts[split] = Examples(source, torch.tensor(labels), torch.tensor(rows))[
            torch.tensor(order) - start
        ]
        start += len(labels)

    name = f"the images in {folder}"
    if len(parts) == 1 and not is_training and not set(marks) & set(request.trained_on):
        name, parts = (
            f"all of {name}",
            dict.fromkeys(["train", "validation", "test"], parts["train"]),
        )
    if parts.keys() == {"train", "validation"}:  # as in Imagenette, whose `val` is for reporting
        parts["test"] = parts.pop("validation")
    for split in "test", "validation":
        if split not in parts:
            parts[split], parts["train"] = parts["train"].divide(HELD_OUT)
    if is_training and (missing := set(range(len(classes))) - set(parts["train"].labels.tolist())):
        raise ValueError(
            f"the class {classes[min(missing)]!r} in {folder} has too few images to split"
        )
    statistics = measure_statistics(parts["train"]) if is_training else {"mean": (), "std": ()}
    splits = parts["train"], parts["validation"], parts["test"]
    return Splits(name, marks, *splits, classes, **statistics, augment=("shift",))


def _image_files(paths: list[Path], request: Request) -> ImageFiles:
    if request.channels and request.side:
        return ImageFiles(paths, request.channels, request.side)
    channels, sides = zip(*on_threads(read_header, paths), strict=True)
    side = request.side or min(median_low(sides), request.largest_side)
    return ImageFiles(paths, request.channels or max(channels), side)


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if e.is_dir() and not is_stray(e.name))


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves the dataset one folder down."""
    inside = _subfolders(folder)
    return _unwrapped(inside[0]) if len(inside) == 1 and _subfolders(inside[0]) else folder


def _split_listings(folder: Path) -> dict[str, Listing]:
    """A folder of images called `train` is a class; one of folders is a split."""
    named = [path for path in _subfolders(folder) if path.name.lower() in SPLIT_NAMES]
    splits = {SPLIT_NAMES[path.name.lower()]: path for path in named}
    if len(splits) < 2 and not any(map(_subfolders, named)):
        return {"train": _listing(folder)}
    if len(splits) < len(named) or "train" not in splits:
        found = ", ".join(path.name for path in named)
        raise ValueError(
            f"{folder} needs a train folder and one at most for each split, not {found}"
        )
    listings = {split: _listing(path) for split, path in splits.items()}
    for split, listing in listings.items():
        if unknown := listing.keys() - listings["train"].keys():
            raise ValueError(
                f"the class {min(unknown)!r} is in {splits[split]}, but not in {splits['train']}"
            )
    return listings


def _listing(folder: Path) -> Listing:
    listing = {path.name: files for path in _subfolders(folder) if (files := image_paths(path))}
    if not listing:
        has_images = any(is_image(path.name) for path in folder.iterdir())
        problem = "has images, but no folder for each class" if has_images else "holds no images"
        raise ValueError(f"{folder} {problem}")
    return listing


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
