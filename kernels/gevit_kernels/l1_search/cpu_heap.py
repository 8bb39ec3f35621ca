"""Each query's best keys so far, as a heap with the worst on top. See `keys`."""

import numpy as np

from gevit_kernels.cpu.jit import inline
from gevit_kernels.cpu.memory import Pointer


@inline
def score_to_beat(heap: Pointer) -> float:
    """The worst distance in the heap, negated in a search for the farthest."""
    bits = heap[0] >> 32
    distance = np.int32(abs(bits)).view(np.float32)
    return -distance if bits < 0 else distance  # type: ignore[return-value]


@inline
def offer(heap: Pointer, k: int, distance: float, row: int, farthest: int) -> None:
    bits = np.int64(np.float32(distance).view(np.int32))
    key = ((-bits if farthest else bits) << 32) + row
    if key >= heap[0]:
        return
    place = 0
    while 2 * place + 1 < k:
        child = 2 * place + 1
        child += heap[min(child + 1, k - 1)] > heap[child]
        if heap[child] <= key:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = key


@inline
def cosine_distance(dot: float, query_square: float, row_square: float) -> float:
    """The square root of a square is exact, so a duplicate gives 0."""
    lengths = np.sqrt(query_square * row_square)
    return max(1.0 - dot / lengths, 0.0) if lengths > 0 else 1.0
