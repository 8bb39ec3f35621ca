"""Copy detection on a task made from any folder of photos:

    python -m benchmarks.copy_detection PHOTOS WORK --encoder dinov2 --results results.json

The images and their embeddings stay in WORK, so a second run starts from them.
"""

import csv
import tempfile
from pathlib import Path

import torch
import typer

from benchmarks.copies import make_task
from benchmarks.hardware import environment
from gevit.cli.common import console, print_table
from gevit.files import write_json
from gevit.measuring import median_seconds
from sae import Index, train
from sae.challenge import Names, read_truth
from sae.cli.options import progress_bars
from sae.encoders import Encoder
from sae.evaluation import Evaluation, predict
from sae.photos import embed_folder
from sae.whitening import Whitening

K = 10
KEPT_SHARE = 0.8  # of cosine's precision on kinds, which the chosen variant must keep
VARIANTS = [{"k": k, "whiten": whiten} for k in (32, 64) for whiten in (0, 0.2, 0.5)]
SETS = (
    "background",
    "turned",
    *(f"{p}/{s}" for p in ("tuning", "report") for s in ("references", "queries")),
)


def embed_sets(work, encoder):
    group = encoder.spec.invariant or "plain"
    with progress_bars() as progress:
        return {
            name: embed_folder(
                work / name, work / f"{name}.{group}.safetensors", encoder, progress
            ).embeddings
            for name in SETS
        }


def cosine(references, whiten=0):
    """A method is the function that makes codes, and the options of its index."""
    if not whiten:
        return lambda x: x, {"metric": "cosine"}
    mean, matrix = references[:].mean(0), Whitening.fit(references[:], whiten).matrix
    return lambda x: (x - mean) @ matrix, {"metric": "cosine"}


def autoencoded(references, normalise=True, **settings):
    return train(references, **settings)[0].encode_rows, {"normalise": normalise}


@torch.no_grad()
def measure(method, sets, work, part):
    encode, options = method
    references, queries = sets[f"{part}/references"], sets[f"{part}/queries"]
    index = Index.from_codes(encode(references[:]), ids=references.names, **options)
    truth = read_truth(work / part / "truth.csv", Names(queries.names), Names(references.names))
    figures = {}
    for suffix, background in ("", None), ("_normalised", encode(sets["background"][:])):
        found = Evaluation(predict(index, encode(queries[:]), queries.names, K, background), truth)
        figures |= {name + suffix: value for name, value in found.summary(K).items()}

    with (work / part / "kinds.csv").open(encoding="utf-8") as file:
        kinds = {f"{name}.png": kind for name, kind in csv.reader(file)}
    near = zip(references.names, index.search(encode(references[:]), K + 1)[1], strict=True)
    alike = [kinds[name] == kinds[other] for name, others in near for other in others[1:]]
    figures["same_kind"] = sum(alike) / len(alike)
    if part == "report":
        first = index.search(encode(sets["turned"][:]), 1)[1][:, 0]
        figures["turned_first"] = float((first == sets["turned"].names).mean())
        seconds = median_seconds(lambda: index.search(encode(queries[:]), K), index.device, 0.5)
        with tempfile.TemporaryDirectory() as scratch:
            index.save(path := Path(scratch, "index"))
            figures |= {"query_seconds": seconds / len(queries), "index_bytes": path.stat().st_size}
    return figures


def main(
    photos: Path,
    work: Path,
    encoder: str = "dinov2",
    image_size: int | None = None,
    seed: int = 0,
    results: Path | None = None,
):
    if not (work / "made").exists():
        make_task(photos, work, seed)
        (work / "made").write_text(f"{photos.resolve()} {seed}")
    if (work / "made").read_text() != f"{photos.resolve()} {seed}":
        raise ValueError(f"{work} holds the task of other photos or another seed")
    groups = {
        group: embed_sets(work, Encoder(encoder, group, image_size)) for group in (None, "D4")
    }

    references = groups["D4"]["tuning/references"]
    floor = KEPT_SHARE * measure(cosine(references), groups["D4"], work, "tuning")["same_kind"]
    tuning = [
        variant | measure(autoencoded(references, **variant), groups["D4"], work, "tuning")
        for variant in [{"k": 32, "whiten": 0, "normalise": False}, *VARIANTS]
    ]
    best = max(tuning, key=lambda row: (row["same_kind"] >= floor, row["micro_ap"]))
    chosen = {name: best[name] for name in ("k", "whiten", "normalise") if name in best}

    report = []
    for group, sets in groups.items():
        references = sets["report/references"]
        methods = {
            "Cosine": cosine(references),
            "Cosine, whitened": cosine(references, 0.5),
            "SpIRE": autoencoded(references, normalise=False, kind="relu"),
            "Ours": autoencoded(references, **chosen),
            "Ours, whitened fully": autoencoded(references, **chosen | {"whiten": 0.5}),
        }
        for name, method in methods.items():
            report.append(
                {"method": name, "invariant": group} | measure(method, sets, work, "report")
            )

    console().print(f"Chosen on the tuning part: {chosen}")
    columns = (
        "micro_ap",
        "micro_ap_normalised",
        "same_kind",
        "turned_first",
        "query_seconds",
        "index_bytes",
    )
    rows = ([r["method"], r["invariant"] or "", *(f"{r[c]:.3g}" for c in columns)] for r in report)
    print_table(["method", "invariant", *columns], rows)
    if results:
        task = {"encoder": str(references.encoder), "seed": seed, "references": len(references)}
        write_json(
            results, environment() | task | {"chosen": chosen, "tuning": tuning, "report": report}
        )


if __name__ == "__main__":
    typer.run(main)
