"""Datasets by name or by folder, and their downloads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gevit.data import amat, cifar, digits, pcam
from gevit.data.finding import find_file
from gevit.data.folders import image_folder
from gevit.data.splits import Request, Splits
from gevit.extras import require

ROTATED_URL = f"http://www.iro.umontreal.ca/~lisa/icml2007data/{amat.ARCHIVE}"
ROTATED_MD5 = "0f9a947ff3d30e95cd685462cbf3b847"


@dataclass(frozen=True)
class Dataset:
    read: Callable[[Path, Request], Splits]
    signs: tuple[str, ...]  # files, any of which shows that a folder holds it
    download: Callable[[Path], object]
    files: str  # for a user who must fetch them
    is_fetched: Callable[[Path], object] | None = None  # for one that has no signs

    def is_in(self, folder: Path) -> bool:
        return any(find_file(folder, name) for name in self.signs)


def _from_torchvision(name: str, *splits: dict[str, str]) -> Callable[[Path], object]:
    def download(folder: Path) -> None:
        from torchvision import datasets

        if name == "PCAM":
            require("gdown", "pcam")
        for split in splits or [{}]:
            getattr(datasets, name)(folder, download=True, **split)

    return download


def _download_rotated(folder: Path) -> None:
    from torchvision.datasets.utils import download_url

    download_url(ROTATED_URL, folder, md5=ROTATED_MD5)


def _imagenette_in(folder: Path) -> Path | None:
    places = folder, *sorted(folder.glob("imagenette*")), *sorted(folder.glob("imagenette/*"))
    return next((place for place in places if (place / "train").is_dir()), None)


def _imagenette(folder: Path, request: Request) -> Splits:
    splits = image_folder(_imagenette_in(folder) or folder, request)
    return replace(splits, name="Imagenette", augment=("flip", "shift"))


_MNIST = Dataset(
    digits.upright_mnist,
    (digits.FIRST_FILE,),
    _from_torchvision("MNIST"),
    "{train,t10k}-images-idx3-ubyte and {train,t10k}-labels-idx1-ubyte, gzipped or not",
)
# A folder is read as the first of these that it holds.
DATASETS = {
    "rotmnist": Dataset(
        amat.official_rotated_mnist,
        (amat.FILES[0], amat.ARCHIVE),
        _download_rotated,
        f"{ROTATED_URL} or its two .amat files",
    ),
    digits.GENERATED: replace(_MNIST, read=digits.generated_rotated_mnist),
    "mnist": _MNIST,
    "pcam": Dataset(
        pcam.patch_camelyon,
        (pcam.FILE.format("train", "x"),),
        _from_torchvision("PCAM", *({"split": split} for split in ("test", "val", "train"))),
        pcam.FILE.format("{train,valid,test}", "{x,y}") + ", gzipped or not",
    ),
    "cifar10": Dataset(
        cifar.cifar10,
        (cifar.FIRST_FILE, cifar.ARCHIVE),
        _from_torchvision("CIFAR10"),
        f"{cifar.ARCHIVE} or its folder cifar-10-batches-py",
    ),
    "imagenette": Dataset(
        _imagenette,
        (),
        _from_torchvision("Imagenette", {"size": "320px"}),
        "the unpacked imagenette2-320.tgz, with its folders train and val",
        _imagenette_in,
    ),
}
NAMES = "digits", *DATASETS


def load_data(
    source: str | Path = "digits",
    request: Request | None = None,
    root: Path | None = None,
    fraction: float = 1.0,
) -> Splits:
    """Read a dataset.

    Args:
        source: one of `NAMES`, or a folder: of images by class, or with a named dataset's files.
        request: the seed of the splits, and the shape of decoded images.
        root: where a named dataset's files are, or are downloaded to.
        fraction: the share of each class's training images to keep.
    """
    if not 0 < fraction <= 1:
        raise ValueError(f"the fraction must be above 0 and at most 1, got {fraction}")
    request = request or Request()
    if source == "digits":
        splits = digits.bundled_digits(request)
    elif isinstance(source, str) and source in DATASETS:
        splits = DATASETS[source].read(_fetch(source, root), request)
    elif (folder := Path(source)).is_dir():
        readers = (dataset.read for dataset in DATASETS.values() if dataset.is_in(folder))
        splits = next(readers, image_folder)(folder, request)
    else:
        raise FileNotFoundError(f"{source} is not a folder, nor one of {', '.join(NAMES)}")
    splits = replace(splits, seed=request.seed)
    if fraction == 1:
        return splits
    return replace(splits, train=splits.train.shuffled(request.seed).divide(fraction)[0])


def _fetch(name: str, root: Path | None) -> Path:
    dataset, cache = DATASETS[name], Path.home() / ".cache" / "gevit"
    folder = root or cache / ("mnist" if name == digits.GENERATED else name)
    if (dataset.is_fetched or dataset.is_in)(folder):
        return folder
    partial = folder / f".{name}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Hidden until it is whole, so that half a download is never taken for the dataset.
        dataset.download(partial)
    except Exception as error:  # each downloader has errors of its own
        if isinstance(error, ImportError):
            raise
        reason = "".join(str(error).strip().splitlines()[-1:])
        raise FileNotFoundError(
            f"cannot download {name} ({reason}). Put {dataset.files} in {folder}, or point "
            "--root at them."
        ) from error
    return partial.rename(folder / name)
