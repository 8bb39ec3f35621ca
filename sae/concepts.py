"""Names for latents."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from rich.progress import Progress
from torch import Tensor

from gevit.extras import require
from gevit.files import write_csv
from gevit_kernels import SearchTable
from sae.embeddings import Embeddings, read_embeddings
from sae.spreadsheets import read_rows, read_text

if TYPE_CHECKING:
    from sae.encoders import Encoder

PROMPT = "a photo of {}."
WORDS_AT_A_TIME = 32
NAME_HEADING = "(concept)?name|concept"


def default_vocabulary(encoder: "Encoder") -> list[str]:
    """ImageNet's thousand classes, and those of its 21,000 that the encoder knows as one word."""
    info, known = require("timm.data", "search").ImageNetInfo, set(encoder.whole_words())
    few, many = (
        [text.split(",")[0].lower() for text in info(subset).label_descriptions()]
        for subset in ("imagenet-1k", "imagenet-22k")
    )
    return sorted({*few, *known.intersection(many)})


def read_vocabulary(path: Path) -> list[str]:
    """A word or a phrase on each line."""
    words = list(dict.fromkeys(filter(None, map(str.strip, read_text(path).splitlines()))))
    if not words:
        raise ValueError(f"{path} holds no words")
    return words


def embed_words(
    words: Sequence[str], encoder: "Encoder", cache: Path, progress: Progress
) -> Tensor:
    """They are kept in the folder `cache`, since a vocabulary may take minutes."""
    key = hashlib.sha256(repr((encoder.spec.weights, PROMPT, words)).encode()).hexdigest()[:12]
    path = cache / f"words-{key}.safetensors"
    with suppress(FileNotFoundError, ValueError):  # a damaged file is made again
        return read_embeddings(path)[:]
    starts = progress.track(range(0, len(words), WORDS_AT_A_TIME), description="Reading words")
    prompts = [PROMPT.format(word) for word in words]
    vectors = torch.cat([encoder.embed_text(prompts[i : i + WORDS_AT_A_TIME]) for i in starts])
    Embeddings(vectors, words).save(path)
    return vectors


def nearest_words(directions: Tensor, words: Sequence[str], vectors: Tensor) -> dict[int, str]:
    """By cosine. What all the words have in common is taken out, as the directions are centred."""
    centred = vectors - vectors.mean(0) if len(words) > 1 else vectors
    found = SearchTable(F.normalize(centred), "cosine").search(directions, 1)[1]
    return {latent: words[number] for latent, number in enumerate(found[:, 0].tolist())}


def read_names(path: Path, latents: int) -> dict[int, str]:
    """`index,name`, as SpIRE writes them. A latent may be left out."""
    names: dict[int, str] = {}
    doubtful: tuple[str, str] | None = None  # a title, or a name that has lost its index
    for place, cells, _ in read_rows(path, {"index": "index|latent|id", "name": NAME_HEADING}):
        number, name = cells["index"].removesuffix(".0"), cells["name"]
        if not names and not (name and number) and not number.isdecimal():
            # Pandas leaves its index without a heading, and calls an unnamed column 0.
            is_header = re.fullmatch(f"0|{NAME_HEADING}", name.lower())
            doubtful = None if is_header else (place, number or name)
            continue
        if not number.isdecimal() or int(number) >= latents:
            raise ValueError(f"{place}: {number!r} is no latent from 0 to {latents - 1}")
        if names.setdefault(int(number), name) != name:
            raise ValueError(f"{place}: latent {number} has two names")
    if not any(names.values()):
        raise ValueError(f"{path} holds no names")
    if doubtful and next(iter(names)) != 0:  # above latent 0, no row can be missing
        place, text = doubtful
        raise ValueError(f"{place}: {text!r} has no index; give it one, or delete the line")
    return {latent: name for latent, name in names.items() if name}


def write_names(path: Path, names: dict[int, str]) -> None:
    # The header settles the separator, whatever the names hold.
    write_csv(path, [("index", "name"), *sorted(names.items())])
