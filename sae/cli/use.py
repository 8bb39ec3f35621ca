"""`sae search`, `name` and `app`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from gevit.cli.common import console, print_table, printable, unset
from sae.cli.options import DEFAULT_FOLDER, METRIC_HELP, Count, IndexFolder, Sheet, progress_bars

if TYPE_CHECKING:
    from sae.collection import Collection

DUPLICATE_RADIUS = 0.8
TABLED_PAIRS = 2000
SHEET_MARK = {"Software": "sae"}
LISTED_CONCEPTS, EXAMPLES = 12, 6


def search(
    image: Annotated[str | None, Argument(help="A file, or the name of an indexed image.")] = None,
    text: Annotated[str | None, Option(help="Search by words, with CLIP or SigLIP.")] = None,
    duplicates: Annotated[
        bool, Option("--duplicates", help="List the pairs of near copies.")
    ] = False,
    radius: Annotated[
        float, Option(min=0, help="For --duplicates; distances run to 2.")
    ] = DUPLICATE_RADIUS,
    index: IndexFolder = DEFAULT_FOLDER,
    k: Count = 10,
    metric: Annotated[str | None, unset(METRIC_HELP, "l1")] = None,
    farthest: Annotated[bool, Option("--farthest", help="The least similar.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every concept.")] = False,
    sheet: Sheet = None,
) -> None:
    """Find similar images, with the concepts that they share and those that set them apart."""
    if (image is not None) + (text is not None) + duplicates != 1:
        raise ValueError("give one of an image, --text or --duplicates")
    if metric and image is None:
        raise ValueError("--metric is for a search by image; text goes by cosine, and copies by L1")
    if farthest and duplicates:
        raise ValueError("--farthest is for a search by image or text")
    from sae.collection import Collection, reasons

    _check_sheet(sheet)
    collection = Collection(index)
    if duplicates:
        _list_duplicates(collection, radius, as_json, sheet)
        return
    if image is None:
        hits, tiles = collection.search_text(text or "", k, farthest), []
    else:
        is_file = Path(image).is_file()
        embedding = collection.embed_image(image) if is_file else collection.embedding_of(image)
        hits = collection.search(embedding, k, metric or "l1", farthest)
        tiles = [(Path(image) if is_file else collection.path_of(image), "The query")]
    if as_json:
        print(json.dumps([asdict(hit) for hit in hits], indent=1))
    else:
        rows = ((hit.name, f"{hit.l1:.3f}", f"{hit.cosine:.3f}", *reasons(hit)) for hit in hits)
        print_table(["Image", "L1", "Cosine", "Shared", "Apart"], rows)
    if sheet:
        for hit in hits:
            lines = Path(hit.name).name, f"L1 {hit.l1:.2f}, cosine {hit.cosine:.2f}", *reasons(hit)
            tiles.append((collection.path_of(hit.name), "\n".join(lines)))
        _draw(sheet, image or text or "", tiles)


def name(
    index: IndexFolder = DEFAULT_FOLDER,
    vocabulary: Annotated[Path | None, Option(help="Your own words, one on each line.")] = None,
    csv: Annotated[Path | None, Option(help="Take the names from `index,name` rows.")] = None,
    sheet: Sheet = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier names.")] = False,
) -> None:
    """Name each latent by its nearest word, and show the top images of the commonest."""
    from sae import concepts
    from sae.collection import Collection

    _check_sheet(sheet)
    collection = Collection(index)
    is_kept = collection.names_file.exists() and not overwrite
    if vocabulary and csv:
        raise ValueError("give --vocabulary or --csv, not both")
    if is_kept and (vocabulary or csv):
        raise FileExistsError(f"{collection.names_file} exists; pass --overwrite to replace it")
    if csv:
        concepts.write_names(
            collection.names_file, concepts.read_names(csv, collection.index.width)
        )
        if collection.autoencoder.recipe:
            console(errors=True).print(
                "Warning: this autoencoder was trained here, so names that were made for another "
                "mean nothing. SpIRE's need its checkpoint, as `sae index --autoencoder`."
            )
    elif not is_kept and (vocabulary or collection.reads_text):
        encoder = collection.encoder
        words = (
            concepts.read_vocabulary(vocabulary)
            if vocabulary
            else concepts.default_vocabulary(encoder)
        )
        with progress_bars() as progress:
            vectors = concepts.embed_words(words, encoder, index, progress)
        names = concepts.nearest_words(collection.concept_directions(), words, vectors)
        concepts.write_names(collection.names_file, names)

    rows: list[tuple[str, ...]] = []
    tiles: list[tuple[Path | None, str]] = []
    for latent, count in collection.commonest_concepts(LISTED_CONCEPTS).items():
        label = collection.concept_name(latent)
        examples = list(collection.examples(latent, EXAMPLES))
        rows.append((str(latent), label, f"{count:,}", ", ".join(examples[:2])))
        tiles += [(collection.path_of(example), label) for example in examples]
        tiles += [(None, "")] * (EXAMPLES - len(examples))
    print_table(["Latent", "Name", "Images", "Strongest in"], rows)
    if collection.names_file.exists():
        console().print(f"All the names are in {printable(str(collection.names_file))}")
    else:
        console().print("No encoder here reads text; --sheet shows what each latent means.")
    _draw(sheet, "The commonest concepts, a row each", tiles)


def app(
    index: IndexFolder = DEFAULT_FOLDER, port: Annotated[int, Option(min=1, max=65535)] = 8501
) -> None:
    """Browse an index in a web page that only this machine can reach."""
    from sae.app import serve

    serve(index, port)


def _list_duplicates(
    collection: "Collection", radius: float, as_json: bool, sheet: Path | None
) -> None:
    found = collection.index.pairs(radius)
    most = None if as_json else TABLED_PAIRS
    pairs = list(zip(*(part[:most].tolist() for part in found), strict=True))
    if len(pairs) < len(found[0]):
        console(errors=True).print(f"The nearest of {len(found[0]):,} pairs; --json lists all")
    if as_json:
        listed = [{"l1": l1, "first": first, "second": second} for l1, first, second in pairs]
        print(json.dumps(listed, indent=1))
    else:
        print_table(["L1", "First", "Second"], ((f"{l1:.3f}", *names) for l1, *names in pairs))
    if sheet:
        tiles = [
            (collection.path_of(n), f"{n}\nL1 {l1:.2f}") for l1, *names in pairs for n in names
        ]
        _draw(sheet, "Near copies, in pairs", tiles)


def _check_sheet(sheet: Path | None) -> None:
    """A slip must not replace a photo."""
    from PIL import Image

    if sheet and sheet.suffix != ".png":
        raise ValueError(f"the name of a sheet must end in .png, unlike {sheet}")
    if sheet and sheet.exists():
        with Image.open(sheet) as image:
            if not SHEET_MARK.items() <= image.info.items():
                raise FileExistsError(f"{sheet} exists, and is not an earlier sheet")


def _draw(sheet: Path | None, title: str, tiles: Any) -> None:
    if sheet:
        from gevit.plots.canvas import save_figure
        from sae.pictures import contact_sheet

        save_figure(contact_sheet(title, tiles, EXAMPLES), sheet, metadata=SHEET_MARK)
        console(errors=True).print(f"Wrote {printable(str(sheet))}")
