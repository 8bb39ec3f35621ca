"""The Triton back end: stencil, softmax, stencil, on one bounded chunk of pixels at a time.

Between kernels a chunk holds G²K² numbers for each pixel, never G³K². The position terms are plain
matrix products.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor

from gevit_kernels.attention.gpu_launch import (
    Chunk,
    chunks,
    softmax_backward,
    softmax_forward,
    window_dot,
    window_sum,
)
from gevit_kernels.attention.problem import Problem
from gevit_kernels.backends import autocast_device

ONE_HOT_FLOATS = 2**23


def forward(problem: Problem) -> Tensor:
    out = problem.qkv.new_empty(problem.out_shape)
    with _on_device(problem):
        queries, embeddings = _by_plane(problem)
        for chunk in chunks(problem, backward=False):
            weights = softmax_forward(chunk, *_scores(chunk, queries, embeddings))
            window_sum(chunk, out, weights, problem.qkv[:, 2], problem.kept_scale)
            del weights  # before the next chunk allocates
    return out


def backward(problem: Problem, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value = problem.qkv.unbind(1)
    with _on_device(problem):
        pieces = list(chunks(problem, backward=True))
        allocate = torch.empty_like if pieces[0].is_whole_maps else torch.zeros_like
        grad_qkv = allocate(problem.qkv, dtype=torch.float32)
        grad_query, grad_key, grad_value = grad_qkv.unbind(1)
        queries, embeddings = _by_plane(problem)
        slots = _position_slots(problem)
        positions = _position_vectors(problem, slots)
        grad_positions = torch.zeros_like(positions)

        for chunk in pieces:
            scores, logits = _scores(chunk, queries, embeddings)
            weights = window_dot(chunk, grad_out, value, problem.kept_scale, outside=0.0)
            scores, grad_terms = softmax_backward(chunk, scores, logits, weights)
            window_sum(chunk, grad_value, weights, grad_out, problem.kept_scale, transposed=True)
            window_sum(chunk, grad_key, scores, query, problem.scale, transposed=True)
            window_sum(chunk, grad_query, scores, key, problem.scale)

            grad_terms, own_queries = grad_terms.flatten(0, 1), chunk.of(queries).flatten(0, 1)
            grad_positions[chunk.plane_range].flatten(0, 1).baddbmm_(grad_terms, own_queries.mT)
            # These queries have served. Their gradient through the positions takes their place.
            own_queries.copy_(positions[chunk.plane_range].flatten(0, 1).mT @ grad_terms)
            del scores, logits, weights, grad_terms  # before the next chunk allocates

        through_positions = queries.view(
            problem.batch,
            problem.heads,
            problem.elements,
            problem.channels,
            problem.height,
            problem.width,
        )
        grad_query.add_(through_positions.permute(0, 3, 1, 2, 4, 5), alpha=problem.scale)
        return grad_qkv.to(problem.qkv.dtype), _grad_embeddings(problem, slots, grad_positions)


@contextmanager
def _on_device(problem: Problem) -> Iterator[None]:
    """Triton launches on the current device, whichever one its tensors are on."""
    device = autocast_device(problem.qkv)
    with torch.cuda.device_of(problem.qkv), torch.autocast(device, enabled=False):
        yield


def _by_plane(problem: Problem) -> tuple[Tensor, Tensor]:
    """A float32 copy of the queries, [planes, G, D, pixels], and the embeddings in base 2,
    [planes, 1, slots, D]."""
    queries = problem.qkv[:, 0].permute(0, 2, 3, 1, 4, 5)
    queries = queries.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    embeddings = problem.embeddings.expand(problem.batch, -1, -1, -1) * problem.log2_scale
    return queries.flatten(0, 1).flatten(-2), embeddings.flatten(0, 1).unsqueeze(1)


def _scores(chunk: Chunk, queries: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
    query, key, _ = chunk.problem.qkv.unbind(1)
    scores = window_dot(chunk, query, key, chunk.problem.log2_scale, outside=-inf)
    return scores, (embeddings[chunk.plane_range] @ chunk.of(queries)).contiguous()


def _position_slots(problem: Problem) -> Tensor:
    """[G, V, 2T + G]: the row, column and group slots of each softmax row."""
    window = problem.window_slots.flatten(2).unsqueeze(1).expand(-1, problem.elements, -1, -1)
    return torch.cat([*window, problem.group_slots.transpose(0, 1)], dim=2)


def _position_vectors(problem: Problem, slots: Tensor) -> Tensor:
    """[planes, G, V * (T + G), D]: what a query meets in each spatial and angular term."""
    vectors = F.embedding(slots, problem.embeddings.transpose(0, 1).flatten(1))
    rows, columns, angular = vectors.split([problem.taps, problem.taps, problem.elements], dim=2)
    vectors = torch.cat([rows + columns, angular], dim=2)
    vectors = vectors.view(problem.elements, -1, problem.heads, problem.channels)
    return vectors.permute(2, 0, 1, 3).repeat(problem.batch, 1, 1, 1)


def _grad_embeddings(problem: Problem, slots: Tensor, grad_positions: Tensor) -> Tensor:
    """The transpose of `_position_vectors`, as a product with a one-hot matrix: on CUDA, index_add
    and an embedding's backward pass use atomics."""
    grad = grad_positions.unflatten(0, (problem.batch, problem.heads)).sum(0)
    grad = grad.unflatten(2, (problem.outputs, -1))
    grad = torch.cat([grad[..., : problem.taps, :], grad], dim=3).flatten(1, 3)  # [heads, uses, D]
    all_slots = torch.arange(problem.slots, device=slots.device)[:, None]
    step = max(ONE_HOT_FLOATS // problem.slots, 1)
    total = torch.zeros_like(problem.embeddings)
    for uses, part in zip(slots.flatten().split(step), grad.split(step, dim=1), strict=True):
        one_hot = (all_slots == uses).float().expand(problem.heads, -1, -1)
        total.baddbmm_(one_hot, part, alpha=problem.scale)
    return total
