"""One index across the ranks of `torch.distributed`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gevit_kernels.l1_search import Matches
from sae.ids import best_of, merge_matches
from sae.index import Index


class ShardedIndex:
    """Each rank holds `local`, with ids that no other has. All ranks make each call with the same
    queries, and all get the answer of one index that held the shards in the order of their ranks.
    """

    def __init__(self, local: Index, group: dist.ProcessGroup | None = None) -> None:
        self.local, self.group = local, group
        shards = self._gather(lambda: (local.width, local.metric, local.normalise, local.origin))
        if len({shard[:3] for shard in shards}) > 1:
            raise ValueError(f"the shards differ in width, metric or normalising: {shards}")
        origin = shards[0][3]
        for *_, other in shards:
            origin.check(other)
            origin = origin.filled_from(other)
        local.origin = origin

    @classmethod
    def load(
        cls,
        path: str | Path,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str = "cpu",
    ) -> "ShardedIndex":
        """Each rank keeps its share of one saved index."""
        share = dist.get_rank(group), dist.get_world_size(group)
        loaded: list[Index] = []
        _from_all_ranks(lambda: loaded.append(Index.load(path, device, share=share)), group)
        return cls(loaded[0], group)

    def search(self, queries: Any, k: int = 10, farthest: bool = False) -> tuple[Tensor, Any]:
        return best_of(self._gather(lambda: self.local.search(queries, k, farthest)), k, farthest)

    def within(self, queries: Any, radius: float) -> Matches:
        return merge_matches(self._gather(lambda: self.local.within(queries, radius)))

    def _gather(self, work: Callable[[], Any]) -> list[Any]:
        results = _from_all_ranks(lambda: tree_map_only(Tensor, Tensor.cpu, work()), self.group)
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.local.device), results)


def _from_all_ranks(work: Callable[[], Any], group: dist.ProcessGroup | None) -> list[Any]:
    """One rank's failure is raised on all, so that none is left waiting."""
    try:
        result = work()
    except Exception as error:
        result = error
    results: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(results, result, group)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
