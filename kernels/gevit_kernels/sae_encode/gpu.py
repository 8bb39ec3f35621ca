"""A sparse autoencoder in Triton. `reference` defines each function.

The activations of one chunk of rows pass from the product to the selection through the L2 cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gevit_kernels.gpu import Pointer, Scalar, Tile, add_product, launch
from gevit_kernels.sizes import ceil_div, padded
from gevit_kernels.sparse import SparseRows, column_dtype, offsets_of

CACHED_FLOATS = 2**23  # the most activations that exist at a time
ROWS, COLUMNS, DEPTH = tl.constexpr(128), tl.constexpr(64), tl.constexpr(16)  # the product's tile
ENTRIES, STRIP = tl.constexpr(32), tl.constexpr(128)  # a sparse product's


def select(inputs: Tensor, weight: Tensor, bias: Tensor, floors: Tensor, k: int) -> SparseRows:
    (count, width), latents = inputs.shape, len(weight)
    step = max(CACHED_FLOATS // latents // ROWS.value, 1) * ROWS.value
    tile = min(padded(latents), 2048)
    activations = inputs.new_empty(min(count, step), latents)
    columns = inputs.new_empty(count, k, dtype=column_dtype(latents))
    values = inputs.new_empty(count, k)
    lengths = inputs.new_empty(count, dtype=torch.int64)
    for chunk, *codes in zip(
        *(t.split(step) for t in (inputs, columns, values, lengths)), strict=True
    ):
        rows, tensors = len(chunk), (activations, chunk, weight, bias, floors)
        grid = ceil_div(rows, ROWS.value), ceil_div(latents, COLUMNS.value)
        launch(activate, grid, *tensors, rows, latents, width, num_warps=8)
        launch(keep_largest, (rows,), *codes, activations, latents, k, tile)
    filled = (torch.arange(k, device=lengths.device) < lengths[:, None]).nonzero(as_tuple=True)
    return SparseRows(offsets_of(lengths), columns[filled], values[filled], latents)


def combine(codes: SparseRows, vectors: Tensor) -> Tensor:
    width = vectors.shape[1]
    out, grid = vectors.new_empty(len(codes), width), (len(codes), ceil_div(width, STRIP.value))
    parts = (part.contiguous() for part in (codes.offsets, codes.columns, codes.values))
    launch(combine_rows, grid, out, *parts, vectors, width)
    return out


def sample(codes: SparseRows, left: Tensor, vectors: Tensor) -> Tensor:
    out = left.new_empty(codes.values.shape)
    places = (codes.offsets.contiguous(), codes.columns.contiguous())
    launch(sample_rows, (len(codes),), out, *places, left, vectors, vectors.shape[1])
    return out


@triton.jit
def activate(
    out: Pointer,
    inputs: Pointer,
    weight: Pointer,
    bias: Pointer,
    floors: Pointer,
    rows: Scalar,
    LATENTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    latent = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, DEPTH):
        j = first + tl.arange(0, DEPTH)
        left = tl.load(
            inputs + row * WIDTH + j[None, :], (row < rows) & (j[None, :] < WIDTH), other=0.0
        )
        inside = (latent < LATENTS) & (j[:, None] < WIDTH)
        total = add_product(
            total, left, tl.load(weight + latent * WIDTH + j[:, None], inside, other=0.0)
        )
    total += tl.load(bias + latent, latent < LATENTS, other=0.0)
    total = tl.where(total > tl.load(floors + latent, latent < LATENTS, other=0.0), total, 0.0)
    tl.store(out + row * LATENTS + latent, total, (row < rows) & (latent < LATENTS))


@triton.jit
def load_bits(activations: Pointer, latent: Tile, LATENTS: tl.constexpr) -> Tile:
    """No activation is negative, so their bits rise with them."""
    return tl.load(activations + latent, latent < LATENTS, other=0.0).to(tl.int32, bitcast=True)


@triton.jit
def count_from(
    activations: Pointer, LATENTS: tl.constexpr, cut: Scalar, TILE: tl.constexpr
) -> Scalar:
    count = tl.zeros((TILE,), tl.int32)
    for first in range(0, LATENTS, TILE):
        count += (load_bits(activations, first + tl.arange(0, TILE), LATENTS) >= cut).to(tl.int32)
    return tl.sum(count)


@triton.jit
def keep_largest(
    columns: Pointer,
    values: Pointer,
    lengths: Pointer,
    activations: Pointer,
    LATENTS: tl.constexpr,
    k: Scalar,
    TILE: tl.constexpr,
) -> None:
    """Bisects for a cut that leaves k of one row, and writes them in the order of their latents."""
    row = tl.program_id(0).to(tl.int64)
    activations += row * LATENTS
    cut = tl.full((), 1, tl.int32)
    above = tl.where(count_from(activations, LATENTS, cut, TILE) > k, 0x7F800001, cut)
    while above - cut > 1:
        middle = cut + (above - cut) // 2
        found = count_from(activations, LATENTS, middle, TILE)
        cut = tl.where(found >= k, middle, cut)
        above = tl.where(found > k, above, middle)
    ties, length = k - count_from(activations, LATENTS, cut + 1, TILE), tl.full((), 0, tl.int32)
    for first in range(0, LATENTS, TILE):
        latent = first + tl.arange(0, TILE)
        bits = load_bits(activations, latent, LATENTS)
        is_tied = (bits == cut).to(tl.int32)
        is_kept = (bits > cut) | ((bits == cut) & (tl.cumsum(is_tied) <= ties))
        place = row * k + length + tl.cumsum(is_kept.to(tl.int32)) - 1
        tl.store(columns + place, latent.to(columns.dtype.element_ty), is_kept)
        tl.store(values + place, bits.to(tl.float32, bitcast=True), is_kept)
        ties -= tl.sum(is_tied)
        length += tl.sum(is_kept.to(tl.int32))
    tl.store(lengths + row, length)


@triton.jit
def gather(
    vectors: Pointer, columns: Pointer, entry: Tile, last: Scalar, j: Tile, WIDTH: tl.constexpr
) -> Tile:
    """[entry, j]: a strip of the vectors that some entries name."""
    column = tl.load(columns + entry, entry < last, other=0).to(tl.int64)[:, None]
    inside = (entry < last)[:, None] & (j < WIDTH)[None, :]
    return tl.load(vectors + column * WIDTH + j[None, :], inside, other=0.0)


@triton.jit
def combine_rows(
    out: Pointer,
    offsets: Pointer,
    columns: Pointer,
    values: Pointer,
    vectors: Pointer,
    WIDTH: tl.constexpr,
) -> None:
    row, j = tl.program_id(0).to(tl.int64), tl.program_id(1) * STRIP + tl.arange(0, STRIP)
    last, total = tl.load(offsets + row + 1), tl.zeros((ENTRIES, STRIP), tl.float32)
    first = tl.load(offsets + row)
    while first < last:
        entry = first + tl.arange(0, ENTRIES)
        value = tl.load(values + entry, entry < last, other=0.0)
        total += value[:, None] * gather(vectors, columns, entry, last, j, WIDTH)
        first += ENTRIES
    tl.store(out + row * WIDTH + j, tl.sum(total, 0), j < WIDTH)


@triton.jit
def sample_rows(
    out: Pointer,
    offsets: Pointer,
    columns: Pointer,
    left: Pointer,
    vectors: Pointer,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    last = tl.load(offsets + row + 1)
    first = tl.load(offsets + row)
    while first < last:
        entry, total = first + tl.arange(0, ENTRIES), tl.zeros((ENTRIES, STRIP), tl.float32)
        for start in range(0, WIDTH, STRIP):
            j = start + tl.arange(0, STRIP)
            ours = tl.load(left + row * WIDTH + j, j < WIDTH, other=0.0)
            total += ours[None, :] * gather(vectors, columns, entry, last, j, WIDTH)
        tl.store(out + entry, tl.sum(total, 1), entry < last)
        first += ENTRIES
