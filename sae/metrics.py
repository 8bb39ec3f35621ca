"""Retrieval metrics, as the 2021 Image Similarity Challenge defines them.

`scores` and `correct` describe predicted pairs, and a higher score is a surer match.
`num_positives` counts the true pairs, predicted or not. `hits` [queries, ranks] says which of each
query's results are right, the best first, and `relevant` [queries] how many could have been.
"""

from typing import Any, NamedTuple

import numpy as np


class Curve(NamedTuple):
    """What accepting every score from each threshold up gives. The thresholds fall."""

    thresholds: np.ndarray
    precision: np.ndarray
    recall: np.ndarray


def micro_ap(scores: Any, correct: Any, num_positives: int) -> float:
    """The precision at each right pair, summed over all queries, over `num_positives`. Within a
    tie, the wrong pairs come first."""
    _, correct = _ranked(scores, correct, num_positives)
    return float(_precisions(correct)[correct].sum() / num_positives)


def precision_recall_curve(scores: Any, correct: Any, num_positives: int) -> Curve:
    scores, correct = _ranked(scores, correct, num_positives)
    ends_tie = np.append(scores[1:] != scores[:-1], True)[: len(scores)]
    recall = correct.cumsum() / num_positives
    return Curve(scores[ends_tie], _precisions(correct)[ends_tie], recall[ends_tie])


def recall_at_precision(
    scores: Any, correct: Any, num_positives: int, precision: float = 0.9
) -> tuple[float, float | None]:
    """The best recall with at least that precision, and its threshold if there is one."""
    curve = precision_recall_curve(scores, correct, num_positives)
    recall = np.where(curve.precision >= precision, curve.recall, 0)
    if not recall.any():
        return 0.0, None
    return float(recall.max()), float(curve.thresholds[recall.argmax()])


def at_threshold(
    scores: Any, correct: Any, num_positives: int, threshold: float
) -> tuple[float, float]:
    """The precision and recall of the pairs that score at least `threshold`."""
    scores, correct = _ranked(scores, correct, num_positives)
    accepted = correct[scores >= threshold]
    return float(accepted.sum() / max(len(accepted), 1)), float(accepted.sum() / num_positives)


def precision_at_k(hits: Any, relevant: Any, k: int) -> float:
    """Like the next two, a mean over the queries that have a true match."""
    return float(_answerable(hits, relevant, k)[0].sum(1).mean() / k)


def recall_at_k(hits: Any, relevant: Any, k: int) -> float:
    hits, relevant = _answerable(hits, relevant, k)
    return float((hits.sum(1) / relevant).mean())


def mean_average_precision(hits: Any, relevant: Any) -> float:
    hits, relevant = _answerable(hits, relevant, None)
    return float(((_precisions(hits) * hits).sum(1) / relevant).mean())


def _precisions(correct: np.ndarray) -> np.ndarray:
    return correct.cumsum(-1) / np.arange(1, correct.shape[-1] + 1)


def _array(values: Any, dtype: type) -> np.ndarray:
    return np.asarray(
        values.detach().cpu().double() if hasattr(values, "detach") else values, dtype
    )


def _ranked(scores: Any, correct: Any, num_positives: int) -> tuple[np.ndarray, np.ndarray]:
    scores, correct = _array(scores, float), _array(correct, bool)
    if scores.shape != correct.shape:
        raise ValueError(f"scores has the shape {scores.shape}, and correct {correct.shape}")
    if np.isnan(scores).any():
        raise ValueError("the scores hold NaN")
    if num_positives < max(correct.sum(), 1):
        raise ValueError(
            f"num_positives is {num_positives}; it must be at least 1, "
            f"and at least the {correct.sum()} correct pairs"
        )
    order = np.lexsort((correct.ravel(), -scores.ravel()))
    return scores.ravel()[order], correct.ravel()[order]


def _answerable(hits: Any, relevant: Any, k: int | None) -> tuple[np.ndarray, np.ndarray]:
    hits, relevant = _array(hits, bool), _array(relevant, int)
    if k is not None and k < 1:
        raise ValueError(f"k must be positive, got {k}")
    if hits.ndim != 2 or relevant.shape != hits.shape[:1] or (hits.sum(1) > relevant).any():
        raise ValueError("hits must be [queries, ranks], with at most `relevant` in each row")
    if not relevant.any():
        raise ValueError("no query has a true match")
    return hits[relevant > 0, :k], relevant[relevant > 0]
