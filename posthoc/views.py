"""An image's views under a group, and the way back.

A view is a quarter turn or mirror, and then a turn by less than that. In that order, a quarter turn
of the image only permutes its views, to the last bit, though some of them are interpolated.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from gevit.data.transforms import rotate
from gevit.groups import Group


def background_of(images: Tensor) -> Tensor:
    """[B, C, 1, 1]: the median of each image's border, whatever its normalisation."""
    sides = images[..., 0, :], images[..., -1, :], images[..., 0], images[..., -1]
    border = torch.cat(sides, dim=-1).detach().sort().values
    return border[..., border.shape[-1] // 2, None, None]


def split_element(group: Group, element: int) -> tuple[int, float]:
    """Its part on the grid, and the rest of its angle in radians."""
    rest = element % (group.rotations // math.gcd(group.rotations, 4))
    return element - rest, 2 * math.pi * rest / group.rotations


def make_view(images: Tensor, group: Group, element: int) -> Tensor:
    on_grid, angle = split_element(group, element)
    view = group.transform(images, on_grid)
    if not angle:
        return view
    if not images.is_floating_point():
        raise TypeError(
            f"{group} interpolates the images, so they must be floats, not {images.dtype}"
        )
    background = background_of(view)
    return _turn(view - background, angle) + background


def turn_back(maps: Tensor, group: Group, element: int) -> tuple[Tensor, Tensor]:
    """A view's maps [B, C, H, W] in the image's own frame, and where the view covered that."""
    on_grid, angle = split_element(group, element)
    covered = maps.new_ones(1, 1, *maps.shape[2:], dtype=torch.float32)
    if angle:
        maps, covered = _turn(maps, -angle), _turn(_turn(covered, angle), -angle)
    inverse = int(group.inverses()[on_grid])
    return group.transform(maps, inverse), group.transform(covered, inverse) > 0.999


def chunks(images: Tensor, group: Group, most_images: int) -> Iterator[tuple[list[int], Tensor]]:
    """Elements, and their views as one batch. It has one view at least, and all of one shape."""
    by_shape: dict[bool, list[int]] = {}
    for element in range(group.size):
        by_shape.setdefault(_changes_shape(images, group, element), []).append(element)
    step = max(most_images // max(images.shape[0], 1), 1)
    for elements in by_shape.values():
        for start in range(0, len(elements), step):
            chosen = elements[start : start + step]
            views = [make_view(images, group, element) for element in chosen]
            yield chosen, torch.cat(views) if len(views) > 1 else views[0].contiguous()


def canonical(images: Tensor, group: Group) -> Tensor:
    """Of each image's quarter turns and mirrors, the one with the largest hash. They all give the
    same one, to the last bit, so no choice made afterwards can depend on their order."""
    if group.rotations % 4 == 0 and images.shape[-2] > images.shape[-1]:
        images = images.rot90(1, (-2, -1))
    elements = [e for e in group.grid_elements() if not _changes_shape(images, group, e)]
    by_channel, by_pixel = _hash_keys(group, tuple(elements), images.shape[1:], images.device)
    bits = (images.detach().float().view(torch.int32) * by_channel).sum(1)
    hashes = torch.stack([(bits * keys).sum((1, 2)) for keys in by_pixel])
    chosen = (elements[index] for index in hashes.argmax(0).tolist())
    return torch.stack([group.transform(image, e) for image, e in zip(images, chosen, strict=True)])


@lru_cache(maxsize=2)
def _hash_keys(
    group: Group, elements: tuple[int, ...], shape: torch.Size, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Keys that are moved back give the hash of a view without making it."""
    generator = torch.Generator().manual_seed(0)
    by_channel, by_pixel = (
        torch.randint(2**62, size, generator=generator, device="cpu").to(device) | 1
        for size in ((shape[0], 1, 1), shape[1:])
    )
    return by_channel, torch.stack(
        [group.transform(by_pixel, int(group.inverses()[e])) for e in elements]
    )


def _changes_shape(images: Tensor, group: Group, element: int) -> bool:
    quarter_turns = 4 * split_element(group, element)[0] // group.rotations
    return quarter_turns % 2 == 1 and images.shape[-1] != images.shape[-2]


def _turn(maps: Tensor, angle: float) -> Tensor:
    return rotate(
        maps,
        torch.full(maps.shape[:1], angle, dtype=torch.float64, device=maps.device),
        fill="zeros",
    )
