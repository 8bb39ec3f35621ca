"""CIFAR-10 (Krizhevsky, 2009)."""

from pathlib import Path

import torch

from gevit.data.finding import find_file, need_file
from gevit.data.splits import Examples, Request, Splits
from gevit.data.statistics import CIFAR10

ARCHIVE, FIRST_FILE = "cifar-10-python.tar.gz", "data_batch_1"


def cifar10(folder: Path, request: Request) -> Splits:
    """The files are pickles. torchvision opens them only if they have the official checksums."""
    from torchvision import datasets

    if not find_file(folder, FIRST_FILE):
        archive = need_file(folder, ARCHIVE)
        if not datasets.utils.check_integrity(archive, datasets.CIFAR10.tgz_md5):
            raise ValueError(f"{archive} is damaged: it does not have the official checksum")
        datasets.utils.extract_archive(archive)
    batches = need_file(folder, FIRST_FILE).parent

    class Here(datasets.CIFAR10):
        base_folder = ""

    try:
        files = [Here(batches, train) for train in (True, False)]
    except RuntimeError as error:
        raise ValueError(f"{batches} does not hold CIFAR-10's official files, whole") from error
    rest, test = (
        Examples(torch.from_numpy(file.data).permute(0, 3, 1, 2), torch.tensor(file.targets))
        for file in files
    )
    validation, train = rest.shuffled(request.seed).divide(0.1)
    parts = train, validation, test, tuple(files[0].classes)
    return Splits("CIFAR-10", ("cifar10",), *parts, **CIFAR10, augment=("flip", "shift"))
