"""`sae evaluate`"""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gevit.cli.common import console, print_table, printable, unset
from sae.cli.options import DEFAULT_FOLDER, Count, IndexFolder, Metric, progress_bars

if TYPE_CHECKING:
    from sae.evaluation import Evaluation

IMAGES = "a folder of images, or a file of their embeddings"


def evaluate(
    truth: Annotated[Path | None, Option(help="CSV: query_id,reference_id.")] = None,
    queries: Annotated[Path | None, Option(help=f"To search for: {IMAGES}.")] = None,
    index: IndexFolder = DEFAULT_FOLDER,
    background: Annotated[
        Path | None,
        Option(help=f"To normalise the scores by, with no query's match in it: {IMAGES}."),
    ] = None,
    predictions: Annotated[
        Path | None, Option(help="Instead of searching, CSV: query_id,reference_id,score.")
    ] = None,
    positives: Annotated[
        int | None,
        Option(
            min=1,
            help="Instead of --truth, for predictions with a column `correct`: all true pairs.",
        ),
    ] = None,
    metric: Metric = "l1",
    k: Count = 10,
    threshold: Annotated[
        float | None, Option(help="Also give precision and recall from this score up.")
    ] = None,
    out: Annotated[
        Path | None, unset("The folder for the results.", "INDEX/evaluation, or evaluation")
    ] = None,
) -> None:
    """Score a search against the ground truth, and draw its curve and histograms."""
    if (queries is None) == (predictions is None) or (predictions and background):
        raise ValueError("give either --queries, perhaps with --background, or --predictions")
    if (truth is None) == (positives is None) or (queries and positives):
        raise ValueError("give --truth; or --positives, for --predictions with a column `correct`")
    from gevit.files import write_json
    from gevit.plots.canvas import save_figure
    from sae.collection import EVALUATION_FOLDER
    from sae.pictures import plot_evaluation

    out = out or (index if queries else Path()) / EVALUATION_FOLDER
    if predictions:
        evaluation = _from_file(predictions, truth, positives)
    else:
        assert truth
        assert queries
        evaluation = _from_search(index, queries, truth, background, metric, k)
        evaluation.predictions.save(out / "predictions.csv")
    figures = evaluation.summary(k, threshold)
    write_json(out / "metrics.json", figures)
    save_figure(plot_evaluation(evaluation), out / "plots.png")
    print_table(
        ["Metric", "Value"], ((n, "none" if v is None else f"{v:.6f}") for n, v in figures.items())
    )
    console(errors=True).print(f"Wrote {printable(str(out))}")


def _from_file(path: Path, truth: Path | None, positives: int | None) -> "Evaluation":
    from sae.challenge import Names, read_predictions, read_truth
    from sae.evaluation import Evaluation

    predicted = read_predictions(path)
    if truth:
        queries, references = map(Names, zip(*predicted.scores, strict=True))
        return Evaluation(predicted, read_truth(truth, queries, references, are_all=False))
    if predicted.marked_correct is None:
        raise ValueError(f"{path} has no column `correct`; give --truth")
    return Evaluation(predicted, predicted.marked_correct, positives)


def _from_search(
    folder: Path, queries: Path, truth: Path, background: Path | None, metric: str, k: int
) -> "Evaluation":
    from gevit.data.images import image_paths
    from sae.challenge import Names, read_truth
    from sae.collection import Collection
    from sae.embeddings import read_embeddings
    from sae.evaluation import Evaluation, predict
    from sae.photos import embed_folder

    collection = Collection(folder)
    index = collection.index_for(metric)

    def codes_of(source: Path) -> tuple[Any, Any]:
        if source.is_dir():
            key = hashlib.sha256(bytes(source.resolve())).hexdigest()[:12]
            with progress_bars() as progress:
                cache = folder / f"images-{key}.safetensors"
                embeddings = embed_folder(source, cache, collection.encoder, progress).embeddings
        else:
            embeddings = read_embeddings(source)
        collection.index.origin.check(embeddings.origin)
        codes = collection.autoencoder.encode_rows(embeddings) if metric == "l1" else embeddings[:]
        return codes, embeddings.labels

    # The ground truth is checked before the slow part. A query that cannot be read is a miss.
    if queries.is_dir():
        names = [path.relative_to(queries).as_posix() for path in image_paths(queries)]
    else:
        names = list(read_embeddings(queries).labels)
    pairs = read_truth(truth, Names(names), Names(collection.names), are_all=True)
    others = codes_of(background)[0] if background else None
    return Evaluation(predict(index, *codes_of(queries), k, others), pairs)
