"""The ids of an index's rows, and the merging of results that carry them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gevit_kernels.l1_search import Matches


@dataclass(frozen=True)
class Ids:
    values: np.ndarray  # of int64, or of Python strings

    @classmethod
    def join(cls, parts: "Iterable[Ids]") -> "Ids":
        return cls(np.concatenate([part.values for part in parts]))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def are_names(self) -> bool:
        return self.values.dtype == object

    def of(self, rows: Tensor) -> Any:
        return as_result(self.values[rows.cpu().numpy()], rows.device)

    def find(self, wanted: "Ids") -> np.ndarray:
        """The row of each, or -1."""
        if not len(self) or wanted.are_names != self.are_names:
            return np.full(len(wanted), -1)
        places = self.values.searchsorted(wanted.values, sorter=self._order)
        rows = self._order[places.clip(max=len(self) - 1)]
        return np.where(self.values[rows] == wanted.values, rows, -1)

    def check_new(self, earlier: "list[Ids]") -> None:
        if len(self) and earlier and earlier[0].are_names != self.are_names:
            raise ValueError(f"this index's ids are {'integers' if self.are_names else 'strings'}")
        ordered = self.values[self._order]
        repeats = [ordered[1:][ordered[1:] == ordered[:-1]]]
        repeats += [self.values[ids.find(self) >= 0] for ids in earlier]
        if repeated := np.concatenate(repeats)[:1].tolist():
            raise ValueError(f"the id {repeated[0]!r} would be in the index twice")

    @cached_property
    def _order(self) -> np.ndarray:
        return self.values.argsort(kind="stable")


def as_ids(ids: Any) -> Ids:
    ids = ids.cpu().numpy() if isinstance(ids, Tensor) else ids
    if isinstance(ids, np.ndarray) and np.can_cast(ids.dtype, np.int64) and ids.dtype != bool:
        return Ids(ids.astype(np.int64).ravel())
    ids = ids.ravel().tolist() if isinstance(ids, np.ndarray) else ids
    listed = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    if listed and all(isinstance(one, str) for one in listed):
        return Ids(np.array(listed, object))
    if all(
        isinstance(i, Integral) and not isinstance(i, bool) and -(2**63) <= int(i) < 2**63
        for i in listed
    ):
        return Ids(np.array(listed, np.int64))
    raise ValueError("ids must be all strings, or all integers that fit in int64")


def as_result(ids: np.ndarray, device: torch.device | str = "cpu") -> Any:
    return ids if ids.dtype == object else torch.from_numpy(ids).to(device)


def best_of(results: list[tuple[Tensor, Any]], k: int, farthest: bool) -> tuple[Tensor, Any]:
    """Of several searches with the same queries. Ties go to the earlier."""
    if len(results) == 1:
        return results[0]
    distances = torch.cat([distances for distances, _ in results], dim=1)
    distances, order = distances.sort(descending=farthest, stable=True)
    ids = np.take_along_axis(_joined(ids for _, ids in results), order[:, :k].cpu().numpy(), 1)
    return distances[:, :k], as_result(ids, distances.device)


def merge_matches(results: list[Matches]) -> Matches:
    if len(results) == 1:
        return results[0]
    owners, distances, ids = zip(*results, strict=True)
    owner, distance = torch.cat(owners), torch.cat(distances)
    order = distance.argsort(stable=True)
    order = order[owner[order].argsort(stable=True)]
    return Matches(owner[order], distance[order], Ids(_joined(ids)).of(order))


def _joined(ids: Iterable[Any]) -> np.ndarray:
    return np.concatenate([i.cpu().numpy() if isinstance(i, Tensor) else i for i in ids], axis=-1)
