"""How well predicted pairs match the true ones."""

from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from sae import metrics
from sae.challenge import Pair, Predictions
from sae.index import Index

BACKGROUND_NEIGHBOURS = 3


def predict(
    index: Index,
    queries: Any,
    names: Sequence[str],
    k: int,
    background: Any = None,
    without: Set[Pair] = frozenset(),
) -> Predictions:
    """A score is the cosine, or minus the L1 distance. With `background` codes, each query's mean
    score with its nearest few of those is subtracted, so that one threshold suits all queries.
    The pairs `without`, one at most for a query, are passed over."""
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"several queries have the name {repeated[0]!r}")
    distances, ids = index.search(queries, k + 1 if without else k)
    distances = distances.cpu().double()
    if background is None:
        scores = (1 if index.metric == "cosine" else 0) - distances
    else:
        others = Index.from_codes(background, index.metric, normalise=index.normalise)
        nearest, _ = others.search(queries, BACKGROUND_NEIGHBOURS)
        scores = nearest.cpu().double().mean(1, keepdim=True) - distances
    kept: dict[Pair, float] = {}
    for query, its_ids, its_scores in zip(names, ids.tolist(), scores.tolist(), strict=True):
        found = [((query, str(id_)), score) for id_, score in zip(its_ids, its_scores, strict=True)]
        kept.update([(pair, score) for pair, score in found if pair not in without][:k])
    return Predictions(kept)


@dataclass(frozen=True)
class Evaluation:
    predictions: Predictions
    truth: set[Pair]
    positives: int | None = None  # if `truth` holds only the true pairs that were predicted

    @property
    def pooled(self) -> tuple[np.ndarray, np.ndarray, int]:
        """The arguments of the pooled metrics."""
        scores = self.predictions.scores
        correct = np.array([pair in self.truth for pair in scores], bool)
        return np.array(list(scores.values())), correct, self.positives or len(self.truth)

    def summary(self, k: int, threshold: float | None = None) -> dict[str, float | None]:
        pooled = self.pooled
        recall, surest = metrics.recall_at_precision(*pooled)
        figures = {
            "micro_ap": metrics.micro_ap(*pooled),
            "recall_at_p90": recall,
            "threshold_at_p90": surest,
        }
        if threshold is not None:
            precision, recall = metrics.at_threshold(*pooled, threshold)
            figures |= {"threshold": threshold, "precision": precision, "recall": recall}
        if self.positives is None:
            ranked = self._ranked()
            figures["map"] = metrics.mean_average_precision(*ranked)
            for rank in sorted({1, k}):
                figures[f"precision_at_{rank}"] = metrics.precision_at_k(*ranked, rank)
                figures[f"recall_at_{rank}"] = metrics.recall_at_k(*ranked, rank)
        return figures

    def _ranked(self) -> tuple[np.ndarray, np.ndarray]:
        """The hits of each query that has a match, wrong ones first within a tie."""
        relevant, results = Counter(query for query, _ in sorted(self.truth)), defaultdict(list)
        for pair, score in self.predictions.scores.items():
            if pair[0] in relevant:
                results[pair[0]].append((-score, pair in self.truth))
        hits = np.zeros((len(relevant), max(map(len, results.values()), default=0)), bool)
        for row, query in zip(hits, relevant, strict=True):
            row[: len(results[query])] = [is_true for _, is_true in sorted(results[query])]
        return hits, np.array(list(relevant.values()))
