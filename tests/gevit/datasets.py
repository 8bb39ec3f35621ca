"""Tiny datasets of two classes that any turn keeps apart: a small disc, and a large one."""

import gzip
import struct

import torch
from PIL import Image
from typer.testing import CliRunner

from gevit.cli import app


def discs(count, side=12, seed=0):
    """Images [N, side, side] as uint8, and their labels."""
    distance = torch.hypot(*torch.meshgrid(*[torch.linspace(-5.5, 5.5, side)] * 2, indexing="ij"))
    labels, generator = torch.arange(count) % 2, torch.Generator().manual_seed(seed)
    grain = torch.randint(200, 256, (count, side, side), generator=generator)
    return ((distance < 2 + 3 * labels.view(-1, 1, 1)) * grain).byte(), labels


def write_idx(path, array):
    content = (
        struct.pack(f">4B{array.dim()}I", 0, 0, 8, array.dim(), *array.shape)
        + array.byte().numpy().tobytes()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)


def write_digits(folder, rename=lambda name: name):
    for split, count in ("train", 90), ("t10k", 20):
        images, labels = discs(count, seed=count)
        write_idx(folder / rename(f"{split}-images-idx3-ubyte"), images)
        write_idx(folder / rename(f"{split}-labels-idx1-ubyte"), labels)
    return folder


def write_classes(folder, count=40, classes=("small", "large"), seed=0):
    for number, (image, label) in enumerate(zip(*discs(count, seed=seed), strict=True)):
        (folder / classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.numpy()).save(folder / classes[label] / f"{seed}-{number}.png")
    return folder


def gevit(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
