"""`sae evaluate`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gevit.cli.common import console, print_table, printable, unset
from sae.cli.options import DEFAULT_FOLDER, METRIC_HELP, Count, IndexFolder, progress_bars
from sae.layout import EVALUATION_FOLDER, METRICS_FILE, PLOTS_FILE, PREDICTIONS_FILE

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
    metric: Annotated[str, Option(help=METRIC_HELP)] = "l1",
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
    from sae.pictures import plot_evaluation

    out = out or (index if queries else Path()) / EVALUATION_FOLDER
    _check_out(out, saves_predictions=queries is not None)
    settings: dict[str, Any] = {
        "truth": truth,
        "queries": queries,
        "predictions": predictions,
        "background": background,
    }
    if predictions:
        evaluation = _from_file(predictions, truth, positives)
    else:
        assert truth
        assert queries
        evaluation, edition = _from_search(index, queries, truth, background, metric, k)
        settings |= {"metric": metric, "k": k, "index": edition}
    figures = evaluation.summary(k, threshold)
    given = {name: str(value) for name, value in settings.items() if value}
    write_json(out / METRICS_FILE.name, figures | {"settings": given})
    save_figure(plot_evaluation(evaluation), out / PLOTS_FILE.name)
    if queries:
        evaluation.predictions.save(out / PREDICTIONS_FILE.name)
    print_table(
        ["Metric", "Value"], ((n, "none" if v is None else f"{v:.6f}") for n, v in figures.items())
    )
    console(errors=True).print(f"Wrote {printable(str(out))}")


def _check_out(out: Path, saves_predictions: bool) -> None:
    """Only what the last evaluation wrote may be replaced."""
    try:
        last = json.loads((out / METRICS_FILE.name).read_bytes())
    except (FileNotFoundError, ValueError):
        last = None
    is_ours = isinstance(last, dict) and "micro_ap" in last
    others = [] if is_ours else [METRICS_FILE, PLOTS_FILE]
    if saves_predictions and not (is_ours and "queries" in last.get("settings", {})):
        others.append(PREDICTIONS_FILE)
    for path in (out / file.name for file in others):
        if path.exists():
            raise FileExistsError(f"the last evaluation did not write {path}; choose another --out")


def _from_file(path: Path, truth: Path | None, positives: int | None) -> "Evaluation":
    from sae.challenge import Names, read_predictions, read_truth
    from sae.evaluation import Evaluation

    predicted = read_predictions(path)
    if truth:
        queries, references = (
            Names(ids, are_all=False) for ids in zip(*predicted.scores, strict=True)
        )
        pairs = read_truth(truth, queries, references)
        if strays := sorted(pair for pair in pairs if pair[0] not in queries.exact):
            doubt = f"{len(strays):,} true pairs, such as {strays[0]}, have no predicted query"
            console(errors=True).print(printable(f"Warning: {doubt}. They count as missed."))
        if not any(reference in references.exact for _, reference in pairs):
            console(errors=True).print("Warning: no true reference is among the predicted ones.")
        return Evaluation(predicted, pairs)
    if predicted.marked_correct is None:
        raise ValueError(f"{path} has no column `correct`; give --truth")
    return Evaluation(predicted, predicted.marked_correct, positives)


def _from_search(
    folder: Path, queries: Path, truth: Path, background: Path | None, metric: str, k: int
) -> tuple["Evaluation", str]:
    from gevit.data.images import image_paths
    from sae.challenge import Names, read_truth
    from sae.collection import Collection
    from sae.embeddings import read_embeddings
    from sae.evaluation import Evaluation, predict
    from sae.photos import PHOTO_SUFFIXES, embed_cached

    collection = Collection(folder)
    index = collection.index_for(metric)

    def codes_of(source: Path) -> tuple[Any, Any]:
        if source.is_dir():
            with progress_bars() as progress:
                embeddings = embed_cached(source, folder, collection.encoder, progress)
        else:
            embeddings = read_embeddings(source)
        collection.embeddings.origin.check(embeddings.origin)
        codes = collection.autoencoder.encode_rows(embeddings) if metric == "l1" else embeddings[:]
        return codes, embeddings.labels

    # The ground truth is checked before the slow part. A query that cannot be read is a miss.
    home: Path | None = queries.resolve()
    if queries.is_dir():
        paths = image_paths(queries, PHOTO_SUFFIXES)
        names = [path.relative_to(queries).as_posix() for path in paths]
    else:
        saved = read_embeddings(queries)
        names, home = list(saved.labels), saved.folder
    pairs = read_truth(truth, Names(names), Names(collection.names))
    others = codes_of(background)[0] if background else None
    # A query that is itself in the index is not its own match, unless the truth says so.
    selves = set()
    if home:
        stored = {collection.path_of(name): name for name in collection.names}
        selves = {(name, stored[home / name]) for name in names if home / name in stored}
    predicted = predict(index, *codes_of(queries), k, others, without=selves - pairs)
    return Evaluation(predicted, pairs), collection.index.note
