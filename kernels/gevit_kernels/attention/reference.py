"""Local group attention as its formula reads: the test oracle and the eager baseline.

Letters: b image, h head, d channel, (y, x) pixel, t window offset, and three group elements:
v the output's, g the query's and m the key's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def unfold(maps: Tensor, window: int) -> Tensor:
    """[B, ..., H, W] -> [B, ..., window², H, W]: each pixel's neighbours, with zeros outside."""
    patches = F.unfold(maps.flatten(1, -3), window, padding=window // 2)
    return patches.view(*maps.shape[:-2], window**2, *maps.shape[-2:])


def probabilities(
    qkv: Tensor, embeddings: Tensor, window_slots: Tensor, group_slots: Tensor, scale: float
) -> Tensor:
    """The attention weights before dropout, as [b, h, y, x, v, g, m, t]."""
    query, key, _ = qkv.unbind(1)
    elements, window = query.shape[3], window_slots.shape[-1]
    embeddings = embeddings.to(qkv.dtype)
    rows, columns = window_slots.flatten(2)

    content = torch.einsum("bdhgyx,bdhmtyx->bhyxgmt", query, unfold(key, window))
    spatial = embeddings[:, rows] + embeddings[:, columns]
    scores = content.unsqueeze(4) + torch.einsum("bdhgyx,hvtd->bhyxvgt", query, spatial).unsqueeze(
        6
    )
    if elements > 1:  # with one key element, the softmax cancels this term
        angular = torch.einsum("bdhgyx,hvgmd->bhyxvgm", query, embeddings[:, group_slots])
        scores = scores + angular.unsqueeze(7)

    outside = unfold(qkv.new_ones(1, 1, *qkv.shape[-2:]), window)[0, 0].permute(1, 2, 0) == 0
    scores = (scores * scale).masked_fill(outside[:, :, None, None, None], -torch.inf)
    return scores.flatten(-2).softmax(-1).view(scores.shape)


def weighted_values(weights: Tensor, qkv: Tensor, window: int) -> Tensor:
    return torch.einsum("bhyxvgmt,bdhmtyx->bdhvyx", weights, unfold(qkv[:, 2], window))


def attention(
    qkv: Tensor,
    embeddings: Tensor,
    window_slots: Tensor,
    group_slots: Tensor,
    scale: float,
    dropout: float,
) -> Tensor:
    weights = probabilities(qkv, embeddings, window_slots, group_slots, scale)
    return weighted_values(F.dropout(weights, dropout), qkv, window_slots.shape[-1])
