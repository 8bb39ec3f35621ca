"""The CSV files of the 2021 Image Similarity Challenge."""

import math
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gevit.files import write_csv
from sae.photos import PHOTO_SUFFIXES, UNREAD_SUFFIXES
from sae.spreadsheets import Row, read_rows

Pair = tuple[str, str]
ENDING = "(ids?|names?|images?|files?)*"
PAIR_COLUMNS = {"query_id": f"query{ENDING}", "reference_id": f"ref(erence)?{ENDING}"}
NO_MATCH = "", "na", "n/a", "#n/a", "nan", "null", "none", "no match", "-"
THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
MARKS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class Predictions(NamedTuple):
    scores: dict[Pair, float]
    marked_correct: set[Pair] | None = None  # SpIRE's files have a column `correct`

    def save(self, path: Path) -> None:
        rows = ((*pair, score) for pair, score in self.scores.items())
        write_csv(path, [(*PAIR_COLUMNS, "score"), *rows])


class Names:
    """Finds an image's name from an id, which may differ in letter case or suffix. If these names
    `are_all` that there are, it may differ in folders and leading zeros too."""

    def __init__(self, names: Iterable[str], are_all: bool = True) -> None:
        self.exact, self.are_all = set(names), are_all
        self.loose: dict[str, list[str]] = {}
        self.short: dict[str, list[str]] = {}
        for name in sorted(self.exact):
            whole = _loose(name)
            for key in {whole, _stem(whole)}:
                self.loose.setdefault(key, []).append(name)
            if are_all:
                last = whole.rpartition("/")[2]
                stem = _stem(last)
                for key in {last, stem, stem.lstrip("0")} - {""}:
                    self.short.setdefault(key, []).append(name)

    def find(self, id_: str) -> str | None:
        if id_ in self.exact:
            return id_
        key = _loose(id_)
        found = self._like(key) or self.short.get(key, [])
        if not found and self.are_all:
            found = self._like(key.rpartition("/")[2])
        if len(found) > 1:  # a HEIC file gives way to its converted copy
            found = [name for name in found if not name.lower().endswith(UNREAD_SUFFIXES)] or found
        if len(found) > 1:
            raise ValueError(f"the id {id_!r} could be {found[0]!r} or {found[1]!r}")
        return found[0] if found else None

    def _like(self, key: str) -> list[str]:
        """The id or the name may lack the suffix, but two suffixes must agree."""
        if key in self.loose:
            return self.loose[key]
        stem = _stem(key)
        return [name for name in self.loose.get(stem, []) if _loose(name) == stem]


def read_truth(path: Path, queries: Names, references: Names) -> set[Pair]:
    """The true pairs. If the names `are_all` there are, any other id in a pair is an error."""
    pairs, knows_a_query = set(), False
    for row in read_rows(path, PAIR_COLUMNS):
        query, reference = row.cells["query_id"], row.cells["reference_id"]
        found = queries.find(query), references.find(reference)
        knows_a_query |= found[0] is not None
        if found[1] is None and reference.lower() in NO_MATCH:
            continue
        first, *others = re.split("[;,|]", reference)
        if found[1] is None and others and references.find(first):
            raise ValueError(f"{row.place}: {reference!r} is no reference; give each match a row")
        if not query:
            raise ValueError(f"{row.place}: the query is missing")
        if references.are_all and None in found:
            kind, id_ = ("query", query) if found[0] is None else ("reference", reference)
            raise ValueError(f"{row.place}: there is no {kind} {id_!r}")
        if row.may_be_header and found == (None, None):
            raise ValueError(
                f"{row.place}: {query!r} is no predicted query. If this is a header, "
                f"name its columns {' and '.join(PAIR_COLUMNS)}; if not, add such a header"
            )
        pairs.add((found[0] or query, found[1] or reference))
    if not pairs or not knows_a_query:
        raise ValueError(f"{path} names {'none of the queries' if pairs else 'no true pair'}")
    return pairs


def read_predictions(path: Path) -> Predictions:
    scores: dict[Pair, float] = {}
    marked: set[Pair] = set()
    columns = PAIR_COLUMNS | {"score": "score|similarity", "correct": "correct"}
    rows = list(read_rows(path, columns, optional=1))
    with_commas = [row for row in rows if "," in row.cells["score"]]
    if with_commas and all(THOUSANDS.fullmatch(row.cells["score"]) for row in with_commas):
        place, text = with_commas[0].place, with_commas[0].cells["score"]
        raise ValueError(
            f"{place}: the comma in {text!r} may mark thousands; write scores as 1234.5"
        )
    for row in rows:
        score, pair = _score(row), (row.cells["query_id"], row.cells["reference_id"])
        if not all(pair):
            raise ValueError(f"{row.place}: an id is missing")
        if pair in scores:
            raise ValueError(f"{row.place}: the pair {', '.join(pair)} is repeated")
        scores[pair] = score
        if (mark := row.cells.get("correct")) is not None:
            if mark.lower() not in MARKS:
                raise ValueError(f"{row.place}: `correct` must be 0 or 1, not {mark!r}")
            if MARKS[mark.lower()]:
                marked.add(pair)
    if not scores:
        raise ValueError(f"{path} holds no predictions")
    return Predictions(scores, marked if "correct" in rows[0].cells else None)


def _score(row: Row) -> float:
    text = row.cells["score"]
    try:
        score = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise ValueError(f"{row.place}: the score {text!r} is not a finite number")
    return score


def _loose(name: str) -> str:
    return unicodedata.normalize("NFKC", name).replace("\\", "/").lower()


def _stem(name: str) -> str:
    """Of a name in lower case. A `Path` would take most of an evaluation's time."""
    stem, _, suffix = name.rpartition(".")
    return stem if stem and f".{suffix}" in PHOTO_SUFFIXES else name
