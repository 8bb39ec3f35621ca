"""Finding a dataset's files as people leave them."""

import re
from pathlib import Path

DEPTH = 4  # as in root/mnist/MNIST/raw/file


def is_stray(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def find_file(folder: Path, name: str) -> Path | None:
    """In any letter case, with any of . - _ between its words, gzipped or not. The least deep."""
    pattern = re.compile(re.sub("[-._]", "[-._]", name) + r"(\.gz)?", re.IGNORECASE)
    for depth in range(DEPTH):
        paths = folder.glob("*/" * depth + f"*[{name[-1].lower()}{name[-1].upper()}zZ]")
        named = (path for path in paths if pattern.fullmatch(path.name) and path.is_file())
        found = sorted(p for p in named if not any(map(is_stray, p.relative_to(folder).parts)))
        if len({path.parent for path in found}) > 1:
            raise ValueError(f"{folder} holds several datasets: {', '.join(map(str, found))}")
        if found:
            return found[0]
    return None


def need_file(folder: Path, name: str) -> Path:
    if path := find_file(folder, name):
        return path
    raise FileNotFoundError(f"{folder} has no {name}")
