"""CSV files as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gevit.files import from_text

SEPARATORS = ",;\t|"
LEADING_ROWS = 20  # among which a header is looked for


class Row(NamedTuple):
    place: str  # for messages
    cells: dict[str, str]
    may_be_header: bool  # one whose headings are not known


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from error


def read_rows(path: Path, columns: dict[str, str], optional: int = 0) -> Iterator[Row]:
    """The rows that are not empty, under any header and whatever stands above it.

    `columns` gives a pattern for each column's heading, in the order of a file without a header.
    The last `optional` of them may be absent from a file.
    """
    text = re.sub(r"(?i)\Asep=.$", "", read_text(path), flags=re.MULTILINE)  # a hint for Excel
    start = [line for line in text[: 2**16].splitlines() if line.strip()][:LEADING_ROWS]
    separator = max(SEPARATORS, key=lambda mark: _score(start, mark, columns))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        lines = [(reader.line_num, [from_text(cell.strip()) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from error
    lines = [(number, cells) for number, cells in lines if any(cells)]
    required, header = list(columns)[: len(columns) - optional], None
    for position, (_, cells) in enumerate(lines[:LEADING_ROWS]):
        if len(places := _headings(cells, columns)) > 1:
            header, lines = cells, lines[position + 1 :]
            if missing := [name for name in required if name not in places]:
                raise ValueError(f"the header of {path} has no column {missing[0]}")
            break
    else:
        margin = min(
            (next(i for i, cell in enumerate(cells) if cell) for _, cells in lines), default=0
        )
        places = {name: margin + place for place, name in enumerate(required)}
    width = len(header) if header else max(places.values()) + 1
    first = next((number for number, cells in lines if sum(map(bool, cells)) > 1), None)
    for number, cells in lines:
        if any(cells[width:]):
            raise ValueError(
                f"{path}, line {number}: there are more cells than the columns {', '.join(places)}"
            )
        if cells != header:  # joined files repeat it
            cells += [""] * (width - len(cells))
            yield Row(
                f"{path}, line {number}",
                {name: cells[i] for name, i in places.items()},
                not header and number == first,
            )


def _headings(cells: list[str], columns: dict[str, str]) -> dict[str, int]:
    words = [re.sub("[^a-z0-9]", "", cell.lower()) for cell in cells]
    return {
        name: place
        for name, pattern in columns.items()
        for place, word in reversed(list(enumerate(words)))
        if re.fullmatch(pattern, word)
    }


def _score(lines: list[str], separator: str, columns: dict[str, str]) -> tuple[bool, int, bool]:
    """Best is the separator that reveals a header, or else the one in most lines. Commas also
    stand in decimals and names, so they lose a tie."""
    rows = [next(csv.reader([line], delimiter=separator)) for line in lines]
    has_header = any(len(_headings(cells, columns)) > 1 for cells in rows)
    return has_header, sum(len(cells) > 1 for cells in rows), separator != ","
