"""Where a thread works, and its sums along the channels.

A thread has one pixel and one group element, and never talks to another. Tiles are
[the other element or a run of channels, m, thread]. A head's channels are a tuple of such runs, so
they are never padded to a power of two. Offsets into maps are 64-bit.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from gevit_kernels.gpu import Pointer, Scalar, Tile, zeros_like

Channels: TypeAlias = tl.tuple  # of tiles
QUERY, KEY, VALUE = map(tl.constexpr, range(3))


class Place(NamedTuple):
    element: Tile
    index: Tile  # of the pixel, counted from the chunk's start
    exists: Tile  # threads past the chunk's end repeat its last pixel
    image: Tile
    pixel: Tile
    y: Tile
    x: Tile
    height: Scalar
    width: Scalar
    heads: Scalar


class Tap(NamedTuple):
    """Outside the image the pixel itself stands in, with a weight of 0: that is cheaper than
    masked loads."""

    t: Tile  # the offset's number in the window
    shift: Tile  # how far along the map it lies
    inside: Tile
    back: Tile  # the step that leads from there to this pixel


class Scratch(NamedTuple):
    """A pixel's first entry in its block, for each of the two layouts of a sheet."""

    rows: Pointer
    taps: Pointer


@triton.jit
def threads(PLAN: tl.constexpr) -> Tile:
    return tl.program_id(0) * PLAN.LANES + tl.arange(0, PLAN.LANES)[None, None, :]


@triton.jit
def locate(
    thread: Tile,
    start: Scalar,
    stop: Scalar,
    height: Scalar,
    width: Scalar,
    ELEMENTS: tl.constexpr,
    PLAN: tl.constexpr,
) -> Place:
    """Threads run through [block, element, pixel], so those that share loads share a cache."""
    heads = tl.num_programs(1)
    if PLAN.HEIGHT > 0:
        height, width = tl.full((), PLAN.HEIGHT, tl.int32), tl.full((), PLAN.WIDTH, tl.int32)
        heads = tl.full((), PLAN.HEADS, tl.int32)
    index = thread // (ELEMENTS * PLAN.PIXELS) * PLAN.PIXELS + thread % PLAN.PIXELS
    pixels = height * width
    offset = (start % pixels).to(tl.int32) + tl.minimum(index, (stop - start).to(tl.int32) - 1)
    image, pixel = (start // pixels).to(tl.int64) + offset // pixels, offset % pixels
    element, exists = thread // PLAN.PIXELS % ELEMENTS, index < stop - start
    return Place(
        element, index, exists, image, pixel, pixel // width, pixel % width, height, width, heads
    )


@triton.jit
def per_thread(pointer: Pointer, offsets: Tile) -> Pointer:
    """Their sum, with a hint that makes Triton spread a load over the last axis alone. It would
    otherwise pick an axis by its version, and shuffle tiles through shared memory. These pointers
    are not known to be aligned, so the hint cannot widen a load."""
    pointer += offsets
    # With one axis there is nothing to pick, and the sum may fold to a scalar, which takes no hint.
    if pointer.shape[0] * pointer.shape[1] > 1 and pointer.shape[2] > 1:
        pointer = tl.max_contiguous(pointer, [1, 1, pointer.shape[2]])
    return pointer


@triton.jit
def own_scratch(scratch: Pointer, index: Tile, block_floats: Scalar, PLAN: tl.constexpr) -> Scratch:
    """The scratch is [block, head, block_floats]."""
    block = (index // PLAN.PIXELS).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    first, pixel = block * block_floats, index % PLAN.PIXELS
    return Scratch(per_thread(scratch, first + pixel), scratch + (first + pixel * PLAN.KEYS))


@triton.jit
def first_channel(
    maps: Pointer, image: Tile, element: Tile, at: Place, ELEMENTS: tl.constexpr, D: tl.constexpr
) -> tuple[Pointer, Scalar]:
    """The thread's pixel in maps [images, D, heads, ELEMENTS, pixels], and the channels' stride."""
    pixels, heads = (at.height * at.width).to(tl.int64), at.heads
    plane = (image * D * heads + tl.program_id(1)) * ELEMENTS + element
    return per_thread(maps, plane * pixels + at.pixel), pixels * heads * ELEMENTS


@triton.jit
def part_of(
    qkv: Pointer, PART: tl.constexpr, element: Tile, at: Place, PLAN: tl.constexpr
) -> tuple[Pointer, Scalar]:
    return first_channel(qkv, 3 * at.image + PART, element, at, PLAN.G, PLAN.D)


@triton.jit
def along_axis(
    position: Tile, size: Scalar, step: Scalar, STEPS: tl.constexpr, K: tl.constexpr
) -> tuple[Tile, Tile, Tile]:
    """A step's offset, whether that counts, and the step back. Steps run through the window, or
    through the whole axis if that is shorter."""
    if STEPS == K:
        offset, back = step - K // 2, K - 1 - step
        inside = (position + offset).to(tl.uint32) < size
    else:
        offset, back = step - position, position
        inside = tl.abs(offset) <= K // 2
    return offset, inside, back


@triton.jit
def tap_at(at: Place, step: Scalar, PLAN: tl.constexpr) -> Tap:
    K: tl.constexpr = PLAN.K
    dy, has_row, row = along_axis(at.y, at.height, step // PLAN.COLUMNS, PLAN.ROWS, K)
    dx, has_column, column = along_axis(at.x, at.width, step % PLAN.COLUMNS, PLAN.COLUMNS, K)
    inside, t = has_row & has_column, step
    if PLAN.TAPS < K * K:
        t = tl.where(inside, dy * K + dx + K * K // 2, 0)
    return Tap(t, tl.where(inside, dy * at.width + dx, 0), inside, row * PLAN.COLUMNS + column)


@triton.jit
def zero_channels(like: Tile, D: tl.constexpr) -> Channels:
    """One by one, or for a wide head in runs: compiling takes the square of the tuple's length."""
    RUN: tl.constexpr = 8 if D > 16 else 1
    channels: Channels = ()
    for _ in tl.static_range(D // RUN):
        channels += (zeros_like(like + tl.arange(0, RUN)[:, None, None]),)
    for _ in tl.static_range(D % RUN):
        channels += (zeros_like(like),)
    return channels


@triton.jit
def next_run(maps: Pointer, stride: Scalar, run: Tile) -> tuple[Pointer, Pointer]:
    """Where a run's channels lie, and where the next run starts."""
    d = tl.arange(0, run.shape[0])[:, None, None]
    return per_thread(maps, d * stride), maps + run.shape[0] * stride


@triton.jit
def load_channels(
    maps: Pointer, stride: Scalar, scale: Scalar, at: Place, D: tl.constexpr
) -> Channels:
    return add_weighted(zero_channels(at.pixel, D), scale, maps, stride, False)


@triton.jit
def store_channels(
    maps: Pointer, stride: Scalar, channels: Channels, scale: Scalar, mask: Tile, ADD: tl.constexpr
) -> None:
    for d in tl.static_range(len(channels)):
        run, maps = next_run(maps, stride, channels[d])
        values = channels[d] * scale
        if ADD:
            values += tl.load(run, mask, other=0.0)
        tl.store(run, values, mask)


@triton.jit
def dot(centre: Channels, maps: Pointer, stride: Scalar) -> Tile:
    """Σ_d centre[d] maps[d, m]"""
    total = -0.0
    for d in tl.static_range(len(centre)):
        run, maps = next_run(maps, stride, centre[d])
        total += tl.sum(centre[d] * tl.load(run).to(tl.float32), 0, keep_dims=True)
    return total


@triton.jit
def add_weighted(
    sums: Channels, weights: Tile, maps: Pointer, stride: Scalar, OVER_M: tl.constexpr
) -> Channels:
    """sums[d] + weights * maps[d], with the products summed over m if OVER_M."""
    updated: Channels = ()
    for d in tl.static_range(len(sums)):
        run, maps = next_run(maps, stride, sums[d])
        product = weights * tl.load(run).to(tl.float32)
        if OVER_M:
            product = tl.sum(product, 1, keep_dims=True)
        updated += (sums[d] + product,)
    return updated
