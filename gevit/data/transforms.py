"""Transforms of whole batches [N, C, H, W]."""

import torch
import torch.nn.functional as F
from torch import Tensor

LUMA = 0.299, 0.587, 0.114  # ITU-R BT.601
# The optical densities of haematoxylin, eosin and DAB in RGB (Ruifrok and Johnston, 2001).
STAINS = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78)


def as_floats(images: Tensor) -> Tensor:
    return images / 255 if images.dtype == torch.uint8 else images


def to_shape(images: Tensor, channels: int, side: int) -> Tensor:
    """Grey or RGB squares, in the same dtype. Nothing is cropped, so this commutes with quarter
    turns and mirrors."""
    if images.shape[1:] == (channels, side, side):
        return images
    if images.shape[1] != channels and {images.shape[1], channels} != {1, 3}:
        raise ValueError(
            f"the model takes {channels} channels, and the images have {images.shape[1]}"
        )
    shaped = images.float()
    if shaped.shape[2:] != (side, side):
        shaped = F.interpolate(shaped, (side, side), mode="bilinear", antialias=True)
    if shaped.shape[1] > channels:
        shaped = (shaped * shaped.new_tensor(LUMA).view(3, 1, 1)).sum(1, keepdim=True)
    shaped = shaped.expand(-1, channels, -1, -1)
    # The offset keeps exact halves, which are common, from rounding by the order of a sum.
    return (shaped + 0.501).to(torch.uint8) if images.dtype == torch.uint8 else shaped


def restain(images: Tensor, gains: Tensor, offsets: Tensor) -> Tensor:
    """Scale and shift how much there is of each stain, by `gains` and `offsets` [N, C], in images
    from 0 to 1 (Tellez et al., 2018). Unless they are RGB, each channel is a stain."""
    channels = images.shape[1]
    stains = (torch.tensor(STAINS) if channels == 3 else torch.eye(channels)).to(images)
    density = -images.clamp(min=1 / 255).log().flatten(2)
    amounts = stains.T.inverse() @ density * gains[..., None] + offsets[..., None]
    return (-stains.T @ amounts).exp().clamp(max=1).view_as(images)


def rotate(
    images: Tensor, angles: Tensor, shifts: Tensor | None = None, fill: str = "border"
) -> Tensor:
    """Turn float images anticlockwise by `angles` [N] in radians, and move them by `shifts` [N, 2]
    in pixels. What comes into view has the colour of the "border", or is "zeros"."""
    (height, width), exact = images.shape[2:], torch.promote_types(images.dtype, torch.float32)
    if not len(images):
        return images
    cos, sin = angles.cos(), angles.sin()
    x, y = (torch.zeros_like(cos),) * 2 if shifts is None else 2 * shifts.T
    rows = cos, -sin * height / width, x / width, sin * width / height, cos, y / height
    matrices = torch.stack(rows, dim=1).view(-1, 2, 3).to(images.device, exact)
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
        turned = F.grid_sample(images.to(exact), grid, padding_mode=fill, align_corners=False)
    return turned.to(images.dtype)
