"""Triton stencils: the work along the channels. Each thread has one pixel.

Maps are [B, D, heads, elements, pixels], contiguous within each image. Weights belong to a
chunk of `count` pixels from `start`, in each plane (image and head) from `first_plane`; they are
[planes, rows, T, G, count]. Offsets into maps are 64-bit. A chunk is small enough for 32.
"""

from typing import TypeAlias

import triton
import triton.language as tl

# All one type to Triton; the names are for the reader.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

# Left unspecialised, these cause no recompiling, and no vector loads: those would give a thread
# four pixels, and spread the group axes over the warp.
SIZES = ["heads", "height", "width", "first_plane", "start", "count"]


@triton.jit
def locate(count: Scalar, PIXELS: tl.constexpr) -> tuple[Scalar, Tile]:
    """This program's plane in the chunk, and its block of `count` pixels."""
    blocks = tl.cdiv(count, PIXELS)
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * PIXELS + tl.arange(0, PIXELS)


@triton.jit
def head_maps(
    maps: Pointer,
    image_stride: Scalar,
    plane: Scalar,
    heads: Scalar,
    pixels: Scalar,
    ELEMENTS: tl.constexpr,
) -> tuple[Pointer, Scalar]:
    """A plane's first map, and the stride between its channels. `pixels` is 64-bit."""
    image, head = (plane // heads).to(tl.int64), plane % heads
    return maps + image * image_stride + head * ELEMENTS * pixels, heads * ELEMENTS * pixels


@triton.jit
def neighbour(
    pixel: Tile, dy: Scalar, dx: Scalar, height: Scalar, width: Scalar
) -> tuple[Tile, Tile]:
    """The pixel at an offset, and whether it lies inside the image."""
    y, x = pixel // width + dy, pixel % width + dx
    return y * width + x, (y >= 0) & (y < height) & (x >= 0) & (x < width)


@triton.jit(do_not_specialize=[*SIZES, "centre_image", "window_image"])
def window_dot(
    weights: Pointer,
    centres: Pointer,
    windows: Pointer,
    centre_image: Scalar,
    window_image: Scalar,
    scale: Scalar,
    outside: Scalar,
    heads: Scalar,
    height: Scalar,
    width: Scalar,
    first_plane: Scalar,
    start: Scalar,
    count: Scalar,
    ROWS: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    K: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """weights[i, t, m, p] = scale * Σ_d centres[d, i, p] windows[d, m, p + t], for one row of the
    window. Offsets that leave the image get the value `outside`."""
    plane, column = locate(count, PIXELS)
    column = column[None, None, :]
    key_blocks: tl.constexpr = (G + KEY_BLOCK - 1) // KEY_BLOCK
    i = (tl.program_id(2) // key_blocks * ROW_BLOCK + tl.arange(0, ROW_BLOCK))[:, None, None]
    m = (tl.program_id(2) % key_blocks * KEY_BLOCK + tl.arange(0, KEY_BLOCK))[None, :, None]
    pixels = (height * width).to(tl.int64)
    centres, centre_stride = head_maps(
        centres, centre_image, first_plane + plane, heads, pixels, ROWS
    )
    windows, window_stride = head_maps(windows, window_image, first_plane + plane, heads, pixels, G)
    centres += i * pixels + (start + column)
    has_centre = (i < ROWS) & (column < count)

    dy = tl.program_id(1)
    for dx in range(K):
        source, inside = neighbour(start + column, dy - K // 2, dx - K // 2, height, width)
        sums = tl.zeros((ROW_BLOCK, KEY_BLOCK, PIXELS), tl.float32)
        centre_at, key_at, has_key = centres, windows + m * pixels + source, inside & (m < G)
        for _ in tl.range(D, loop_unroll_factor=2):
            centre = tl.load(centre_at, has_centre, other=0.0).to(tl.float32)
            sums += centre * tl.load(key_at, has_key, other=0.0).to(tl.float32)
            centre_at += centre_stride
            key_at += window_stride
        entry = ((plane * ROWS + i) * K * K + dy * K + dx) * G + m
        tl.store(
            weights + entry * count + column,
            tl.where(inside, sums * scale, outside),
            has_centre & (m < G),
        )


@triton.jit(
    do_not_specialize=[*SIZES, "target_image", "source_image", "target_start", "target_count"]
)
def window_sum(
    targets: Pointer,
    weights: Pointer,
    sources: Pointer,
    target_image: Scalar,
    source_image: Scalar,
    scale: Scalar,
    target_start: Scalar,
    target_count: Scalar,
    heads: Scalar,
    height: Scalar,
    width: Scalar,
    first_plane: Scalar,
    start: Scalar,
    count: Scalar,
    ROWS: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ADD: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """targets[d, i, p] = scale * Σ_(t, m) weights[i, t, m, p] sources[d, m, p + t]

    TRANSPOSED, each target gathers from the pixels that saw it, so no atomics are needed:
    targets[d, m, p] = scale * Σ_(t, i) weights[i, t, m, p - t] sources[d, i, p - t]
    """
    TARGETS: tl.constexpr = G if TRANSPOSED else ROWS
    SOURCES: tl.constexpr = ROWS if TRANSPOSED else G
    SIGN: tl.constexpr = -1 if TRANSPOSED else 1
    plane, column = locate(target_count, PIXELS)
    column = column[None, None, :]
    pixel = target_start + column
    own = (tl.program_id(1) * ROW_BLOCK + tl.arange(0, ROW_BLOCK))[:, None, None]
    d = tl.arange(0, CHANNEL_BLOCK)[None, :, None]
    if D > CHANNEL_BLOCK:  # otherwise d is constant, and the compiler drops the padding
        d += tl.program_id(2) * CHANNEL_BLOCK
    pixels = (height * width).to(tl.int64)
    targets, target_stride = head_maps(
        targets, target_image, first_plane + plane, heads, pixels, TARGETS
    )
    sources, source_stride = head_maps(
        sources, source_image, first_plane + plane, heads, pixels, SOURCES
    )

    weight_step = K * K * G * count if TRANSPOSED else count
    sums = tl.zeros((ROW_BLOCK, CHANNEL_BLOCK, PIXELS), tl.float32)
    for t in range(K * K):
        source, inside = neighbour(
            pixel, SIGN * (t // K - K // 2), SIGN * (t % K - K // 2), height, width
        )
        attending = (source if TRANSPOSED else pixel) - start
        inside &= (attending >= 0) & (attending < count)
        # Both start at the first source element, and step through the others.
        entry = ((plane * ROWS + (0 if TRANSPOSED else own)) * K * K + t) * G + (
            own if TRANSPOSED else 0
        )
        weight_at, has_weight = weights + entry * count + attending, inside & (own < TARGETS)
        value_at, has_value = sources + d * source_stride + source, inside & (d < D)
        for _ in range(SOURCES):
            weight = tl.load(weight_at, has_weight, other=0.0)
            sums += weight * tl.load(value_at, has_value, other=0.0).to(tl.float32)
            weight_at += weight_step
            value_at += pixels

    targets += d * target_stride + own * pixels + pixel
    exists = (own < TARGETS) & (d < D) & (column < target_count)
    sums *= scale
    if ADD:
        sums += tl.load(targets, exists, other=0.0)
    tl.store(targets, sums, exists)
