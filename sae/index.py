"""An exact index of codes, with the user's own ids."""

import operator
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gevit.files import read_tensors, write_tensors
from gevit_kernels import SearchTable, SparseRows
from gevit_kernels.l1_search import Matches
from gevit_kernels.sparse import Matrix, checked, stored_values
from sae.autoencoder import SparseAutoencoder
from sae.codes import Origin, as_matrix, join, origin_of, with_unit_sums
from sae.ids import Ids, as_ids, as_result, best_of, merge_matches
from sae.names import pack_names, unpack_names

KIND, FORMAT_VERSION = "sae_index", 1


class Index:
    """Finds the same rows as a comparison with every one, with ties in the order of adding.

    Ids are integers, which come back as tensors, or strings, which come back as NumPy arrays.
    The rows lie in a few segments of falling size, so that adding some does not rebuild them all.

    Args:
        width: of a code.
        metric: "l1", or "cosine" for the distance 1 - cosine.
        normalise: scale each row and query to an L1 norm of 1, so that distances run from 0 to 2.
        origin: what makes the codes. By default, whatever made the first that say so.
    """

    def __init__(
        self,
        width: int,
        metric: str = "l1",
        *,
        normalise: bool = False,
        origin: Origin | None = None,
        device: torch.device | str = "cpu",
        backend: str = "auto",
    ) -> None:
        self.width, self.metric, self.normalise = operator.index(width), metric, normalise
        self.origin, self.device, self.backend = origin or Origin(), torch.device(device), backend
        self._segments = [self._segment(torch.empty(0, width), as_ids([]))]
        self._next_id: int | None = 0  # None in a share, as the other shares would count alike
        self.note = ""  # any text, which is saved with it

    @classmethod
    def from_codes(cls, codes: Any, metric: str = "l1", ids: Any = None, **options: Any) -> "Index":
        """`codes` is a dense or sparse tensor, an array or a SciPy matrix. It is copied."""
        rows = as_matrix(codes)
        options.setdefault("device", rows.device)
        index = cls(rows.shape[1], metric, **options)
        index._add(rows, ids, origin_of(codes))
        return index

    @classmethod
    def from_embeddings(
        cls, embeddings: Any, autoencoder: SparseAutoencoder, ids: Any = None, **options: Any
    ) -> "Index":
        with torch.no_grad():
            return cls.from_codes(autoencoder.encode_rows(embeddings), ids=ids, **options)

    def __len__(self) -> int:
        return sum(len(table) for table, _ in self._segments)

    @property
    def ids(self) -> Any:
        return as_result(Ids.join(ids for _, ids in self._segments).values)

    @property
    def rows(self) -> Matrix:
        """All of them as they are stored, in the order of `ids`. They must not be written to."""
        return self._whole()[0].rows

    def add(self, codes: Any, ids: Any = None) -> None:
        """Without `ids`, the rows are numbered on from the largest id there has been."""
        self._add(as_matrix(codes), ids, origin_of(codes))

    def remove(self, ids: Any) -> None:
        """All of them, or none if one is not there."""
        segments = []
        for (table, own), places in zip(self._segments, self._places(as_ids(ids)), strict=True):
            kept = np.delete(np.arange(len(own)), places[places >= 0])
            if len(kept) == len(own):
                segments.append((table, own))
            else:
                rows = table.rows[torch.from_numpy(kept).to(self.device)]
                segments.append(self._segment(rows, Ids(own.values[kept])))
        self._segments = segments

    def codes(self, ids: Any) -> Tensor:
        """The stored rows of those ids, as a dense matrix."""
        wanted = as_ids(ids)
        found = torch.empty(len(wanted), self.width, dtype=torch.float32, device=self.device)
        for (table, _), places in zip(self._segments, self._places(wanted), strict=True):
            rows = torch.from_numpy(places).to(self.device)
            found[rows >= 0] = table.rows[rows[rows >= 0]].to_dense()
        return found

    def search(self, queries: Any, k: int = 10, farthest: bool = False) -> tuple[Tensor, Any]:
        """Distances and ids, both [queries, min(k, len(self))], the nearest or farthest first."""
        rows, results = self._queries(queries), []
        for table, ids in self._filled():
            distances, numbers = table.search(rows, k, farthest)
            results.append((distances, ids.of(numbers)))
        return best_of(results, k, farthest)

    def search_embeddings(
        self, embeddings: Any, autoencoder: SparseAutoencoder, k: int = 10, farthest: bool = False
    ) -> tuple[Tensor, Any]:
        """Encode and search, with no dense codes in between."""
        with torch.no_grad():
            return self.search(autoencoder.encode_rows(embeddings), k, farthest)

    def within(self, queries: Any, radius: float) -> Matches:
        """Every match at a distance of at most `radius`: its query's number, distance and id."""
        rows, results = self._queries(queries), []
        for table, ids in self._filled():
            owners, distances, numbers = table.within(rows, radius)
            results.append(Matches(owners, distances, ids.of(numbers)))
        return merge_matches(results)

    def pairs(self, radius: float) -> tuple[Tensor, Any, Any]:
        """Every two rows within `radius`, once and the nearest first: distances, and both ids."""
        table, ids = self._whole()
        first, distances, second = table.within(table.rows, radius)
        once = first < second
        distances, order = distances[once].sort(stable=True)
        return distances, ids.of(first[once][order]), ids.of(second[once][order])

    def save(self, path: str | Path) -> None:
        """One safetensors file, which replaces any earlier one only when it is whole."""
        table, ids = self._whole()
        if isinstance(table.rows, SparseRows):
            tensors = {name: getattr(table.rows, name) for name in ("offsets", "columns", "values")}
        else:
            tensors = {"rows": table.rows}
        tensors |= (
            {"names": pack_names(ids.values)} if ids.are_names else {"ids": as_result(ids.values)}
        )
        header = {"width": self.width, "metric": self.metric, "normalise": self.normalise}
        header |= vars(self.origin) | {"next_id": self._next_id, "note": self.note}
        write_tensors(Path(path), tensors, KIND, FORMAT_VERSION, header)

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: torch.device | str = "cpu",
        backend: str = "auto",
        share: tuple[int, int] = (0, 1),
    ) -> "Index":
        """On the CPU, the rows are a memory map of the file. `share` (i, n) takes the i-th of n
        ranges of them, and reads no others."""
        if not 0 <= share[0] < share[1]:
            raise ValueError(f"share must be (i, n) with 0 <= i < n, got {share}")
        tensors, header = read_tensors(Path(path), KIND, FORMAT_VERSION, "an index")
        try:
            origin = Origin(header["encoder"], header["autoencoder"])
            options = {"normalise": header["normalise"], "device": device, "backend": backend}
            index = cls(header["width"], header["metric"], origin=origin, **options)
            rows: Any = tensors.get("rows")
            if rows is None:
                rows = SparseRows(
                    tensors["offsets"], tensors["columns"], tensors["values"], index.width
                )
            ids = as_ids(unpack_names(tensors["names"]) if "names" in tensors else tensors["ids"])
            if share[1] > 1:
                some = slice(share[0] * len(ids) // share[1], (share[0] + 1) * len(ids) // share[1])
                rows, ids = rows[some], Ids(ids.values[some])
            index._segments, index.note = [index._segment(rows, ids)], header["note"]
            index._next_id = header["next_id"] if share[1] == 1 else None
        except (KeyError, ValueError) as error:
            raise ValueError(f"cannot open the index {path}: {error}") from error
        return index

    def __repr__(self) -> str:
        return f"Index({len(self):,} rows of width {self.width:,}, metric={self.metric!r})"

    def _segment(self, rows: Matrix, ids: Ids) -> tuple[SearchTable, Ids]:
        if len(ids) != len(rows):
            raise ValueError(f"there are {len(ids):,} ids for {len(rows):,} rows")
        return SearchTable(rows.to(self.device), self.metric, self.backend), ids

    def _merged(self, segments: Iterable[tuple[SearchTable, Ids]]) -> tuple[SearchTable, Ids]:
        tables, ids = zip(*segments, strict=True)
        return self._segment(join([table.rows for table in tables]), Ids.join(ids))

    def _filled(self) -> list[tuple[SearchTable, Ids]]:
        return [segment for segment in self._segments if len(segment[1])] or self._segments[-1:]

    def _whole(self) -> tuple[SearchTable, Ids]:
        first, *others = self._filled()
        return self._merged([first, *others]) if others else first

    def _add(self, rows: Matrix, given: Any, origin: Origin) -> None:
        self.origin.check(origin)
        if given is None:
            if self._next_id is None or self._next_id + len(rows) >= 2**63:
                raise ValueError("this index cannot number new rows; pass their ids")
            given = np.arange(len(rows)) + self._next_id
        ids = as_ids(given)
        segments = [segment for segment in self._segments if len(segment[1])]
        ids.check_new([own for _, own in segments])
        table, _ = self._segment(self._scaled(rows, "codes"), ids)
        if stored_values(table.rows).data_ptr() == stored_values(rows).data_ptr():
            table.rows = table.rows.clone()  # the caller may write to its own
        segments.append((table, ids))
        while len(segments) > 1 and 2 * len(segments[-1][1]) >= len(segments[-2][1]):
            segments[-2:] = [self._merged(segments[-2:])]
        self._segments, self.origin = segments, self.origin.filled_from(origin)
        if len(ids) and not ids.are_names and self._next_id is not None:
            self._next_id = max(self._next_id, int(ids.values.max()) + 1)

    def _places(self, wanted: Ids) -> list[np.ndarray]:
        """For each segment, where each id is in it, or -1."""
        places = [own.find(wanted) for _, own in self._segments]
        if len(missing := wanted.values[np.max(places, axis=0) < 0]):
            raise ValueError(f"the index has no id {missing.tolist()[0]!r}")
        return places

    def _queries(self, queries: Any) -> Matrix:
        self.origin.check(origin_of(queries))
        return self._scaled(as_matrix(queries), "queries")

    def _scaled(self, rows: Matrix, name: str) -> Matrix:
        if rows.shape[1] != self.width:
            raise ValueError(
                f"the {name} have the width {rows.shape[1]}, and the index {self.width}"
            )
        return with_unit_sums(checked(rows, name)) if self.normalise else rows
