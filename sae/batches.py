"""Shuffled batches from embeddings that may be larger than memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gevit_kernels.sizes import ceil_div
from gevit_kernels.sparse import check_values
from sae.embeddings import Embeddings

BUFFER_FLOATS = 2**26
RUN = 256  # neighbouring rows that are read together
MOST_HELD_OUT = 8192


class Stream:
    """One row in ten is held out, or fewer where that is plenty."""

    def __init__(self, embeddings: Embeddings, generator: torch.Generator) -> None:
        self.embeddings, self.generator, count = embeddings, generator, len(embeddings)
        if count < 2:
            raise ValueError(f"training needs at least 2 embeddings, got {count}")
        held = min(max(count // 10, 1), MOST_HELD_OUT)
        self.is_held = torch.zeros(count, dtype=torch.bool)
        self.is_held[torch.randperm(count, generator=generator)[:held]] = True
        self.training_rows = count - held

    def held_out(self) -> Tensor:
        return torch.cat([self._read(row, 1) for row in self.is_held.nonzero()[:, 0].tolist()])

    def batches(self, size: int) -> Iterator[Tensor]:
        """Without end. Runs from all over the file are read into a buffer, and shuffled there."""
        starts = torch.arange(0, len(self.embeddings), RUN)
        runs = max(BUFFER_FLOATS // self.embeddings.width, 4 * size) // RUN + 1
        buffer = None
        while True:
            for some in self._shuffled(starts).tensor_split(ceil_div(len(starts), runs)):
                if buffer is None or runs < len(starts):
                    parts = (
                        self._read(i, RUN)[~self.is_held[i : i + RUN]]
                        for i in some.sort().values.tolist()
                    )
                    buffer = torch.cat(list(parts))
                for rows in self._shuffled(torch.arange(len(buffer))).split(size):
                    if len(rows) == min(size, len(buffer)):
                        yield buffer[rows]

    def _shuffled(self, numbers: Tensor) -> Tensor:
        return numbers[torch.randperm(len(numbers), generator=self.generator)]

    def _read(self, start: int, count: int) -> Tensor:
        rows = self.embeddings[start : start + count]
        check_values(rows, f"embeddings from row {start:,} to {start + len(rows) - 1:,}")
        return rows
