"""Which folders of a dataset are splits, and which are classes."""

import os
import re
from pathlib import Path

from gevit.data.finding import is_stray
from gevit.data.images import image_paths, is_image

SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}

Listing = dict[str, list[Path]]  # by class


def unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves its contents one folder down."""
    inside = _subfolders(folder)
    is_wrapper = len(inside) == 1 and not inside[0].is_symlink() and _subfolders(inside[0])
    return unwrapped(inside[0]) if is_wrapper else folder


def list_splits(folder: Path) -> tuple[dict[str, Listing], list[str]]:
    """The images by split and class, and the names of the folders that are not read. A folder of
    images called `train` is a class, and one of folders is a split."""
    inside = _subfolders(folder)
    named = [(split, path) for path in inside if (split := _split_of(path.name))]
    labelled = [(split, path) for split, path in named if _subfolders(path)]
    if not labelled and not (len(inside) > 1 and all(_is_split_word(p.name) for p in inside)):
        listing = _listing(folder)
        return {"train": listing}, [path.name for path in inside if path.name not in listing]

    splits = dict(labelled or named)
    if len(splits) < len(labelled) or "train" not in splits:
        found = ", ".join(path.name for _, path in named)
        raise ValueError(
            f"{folder} needs a train folder and one at most for each split, not {found}"
        )
    listings = {split: _listing(unwrapped(path)) for split, path in splits.items()}
    for split, listing in listings.items():
        if unknown := listing.keys() - listings["train"].keys():
            raise ValueError(
                f"the class {min(unknown)!r} is in {splits[split]}, but not in {splits['train']}"
            )
    unread = [path for path in inside if path not in splits.values()]
    unread += [
        p for p in _subfolders(unwrapped(splits["train"])) if p.name not in listings["train"]
    ]
    return listings, [path.name for path in unread]


def _split_of(name: str) -> str | None:
    """As in train, Training_set or seg_test."""
    words = set(re.findall("[a-z]+", name.lower()))
    return next((split for split, names in SPLIT_WORDS.items() if words & set(names)), None)


def _is_split_word(name: str) -> bool:
    return any(name.lower() in names for names in SPLIT_WORDS.values())


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if e.is_dir() and not is_stray(e.name))


def _listing(folder: Path) -> Listing:
    listing = {path.name: files for path in _subfolders(folder) if (files := image_paths(path))}
    if not listing:
        has_images = any(is_image(path.name) for path in folder.iterdir())
        problem = "has images, but no folder for each class" if has_images else "holds no images"
        raise ValueError(f"{folder} {problem}")
    return listing
