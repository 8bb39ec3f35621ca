"""Image transforms that work on whole batches."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def rotate_randomly(images: Tensor, generator: torch.Generator) -> Tensor:
    """Turn each of the square float images [N, C, S, S] by its own angle. Corners become 0."""
    angles = torch.rand(len(images), generator=generator).to(images.device) * (2 * math.pi)
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)
