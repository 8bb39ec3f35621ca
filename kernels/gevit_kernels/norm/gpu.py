"""The norm in Triton. Torch gives a whole image to one multiprocessor; here each span of each
channel has a program. A first kernel leaves two sums for each span, and a second one adds up its
image's sums and applies them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gevit_kernels.gpu import Pointer, Scalar, Tile, kernel, launch
from gevit_kernels.sizes import ceil_div

BLOCK = tl.constexpr(1024)
SPANS = tl.constexpr(256)  # an image has about this many at most, since each reads all their sums


def forward(
    maps: Tensor, weight: Tensor, bias: Tensor, eps: float, swish: bool
) -> tuple[Tensor, Tensor]:
    """The output, and each image's mean and inverse deviation."""
    grid, sizes = _spans(maps)
    out = torch.empty_like(maps, dtype=torch.promote_types(maps.dtype, weight.dtype))
    sums = maps.new_empty(*grid, 2, dtype=torch.float64)
    moments = maps.new_empty(len(maps), 2, dtype=torch.float32)
    launch(sum_powers, grid, sums, maps, *sizes)
    launch(standardise, grid, sums, maps, *sizes, weight, bias, moments, out, eps, swish)
    return out, moments


def backward(
    grad: Tensor, maps: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, swish: bool
) -> tuple[Tensor, ...]:
    grid, sizes = _spans(maps)
    sums = moments.new_empty(*grid, 2)
    gradients = tuple(map(torch.empty_like, (maps, weight, bias)))
    common = sums, maps, *sizes, weight, bias, moments, grad
    launch(sum_gradients, grid, *common, swish)
    launch(spread_gradients, grid, *common, *gradients, swish, maxnreg=64)  # or it spills to 56
    return gradients


def _spans(maps: Tensor) -> tuple[tuple[int], tuple[int, int, int]]:
    channels, positions = maps.shape[1], maps.shape[2:].numel()
    spans = min(ceil_div(positions, BLOCK.value), ceil_div(SPANS.value, channels))
    return (len(maps) * channels * spans,), (channels, positions, spans)


@triton.jit
def own_span(channels: Scalar, positions: Scalar, spans: Scalar) -> tuple[Scalar, ...]:
    """The image, the channel, and where the span starts and stops in the maps."""
    row, length = tl.program_id(0) // spans, tl.cdiv(tl.cdiv(positions, spans), 32) * 32
    first, offset = row.to(tl.int64) * positions, tl.program_id(0) % spans * length
    stop = first + tl.minimum(offset + length, positions)
    return row // channels, row % channels, first + offset, stop


@triton.jit
def store_sums(sums: Pointer, first: Tile, second: Tile) -> None:
    tl.store(sums + 2 * tl.program_id(0), tl.sum(first))
    tl.store(sums + 2 * tl.program_id(0) + 1, tl.sum(second))


@triton.jit
def image_means(
    sums: Pointer,
    weight: Pointer,
    image: Scalar,
    channels: Scalar,
    positions: Scalar,
    spans: Scalar,
) -> tuple[Scalar, Scalar]:
    """Both sums over the image, for each of its values. `weight` may weigh the channels."""
    total = tl.zeros((SPANS, 2), sums.dtype.element_ty)
    sums += 2 * image * channels * spans + tl.arange(0, 2)[None, :]
    for first in range(0, channels * spans, SPANS):
        span = first + tl.arange(0, SPANS)[:, None]
        pairs = tl.load(sums + 2 * span, span < channels * spans, other=0.0)
        if weight is not None:
            pairs *= tl.load(weight + span // spans, span < channels * spans, other=0.0).to(
                tl.float32
            )
        total += pairs
    return tl.split(tl.sum(total, 0) / channels / positions)


@kernel
def sum_powers(
    sums: Pointer, maps: Pointer, channels: Scalar, positions: Scalar, spans: Scalar
) -> None:
    """In float64, so that the variance survives a large mean."""
    _, _, start, stop = own_span(channels, positions, spans)
    total, squares = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for first in range(start, stop, BLOCK):
        n = first + tl.arange(0, BLOCK)
        values = tl.load(maps + n, n < stop, other=0.0).to(tl.float32).to(tl.float64)
        total += values
        squares += values * values
    store_sums(sums, total, squares)


@kernel
def standardise(
    sums: Pointer,
    maps: Pointer,
    channels: Scalar,
    positions: Scalar,
    spans: Scalar,
    weight: Pointer,
    bias: Pointer,
    moments: Pointer,
    out: Pointer,
    eps: Scalar,
    SWISH: tl.constexpr,
) -> None:
    image, channel, start, stop = own_span(channels, positions, spans)
    mean, square = image_means(sums, None, image, channels, positions, spans)
    inverse = tl.rsqrt(tl.abs(square - mean * mean).to(tl.float32) + eps)
    centre = mean.to(tl.float32)
    if tl.program_id(0) % (channels * spans) == 0:
        tl.store(moments + 2 * image, centre)
        tl.store(moments + 2 * image + 1, inverse)
    scale, shift = tl.load(weight + channel).to(tl.float32), tl.load(bias + channel).to(tl.float32)
    for first in range(start, stop, BLOCK):
        n = first + tl.arange(0, BLOCK)
        values = tl.load(maps + n, n < stop, other=0.0).to(tl.float32)
        values = (values - centre) * (inverse * scale) + shift
        if SWISH:
            values *= tl.sigmoid(values)
        tl.store(out + n, values, n < stop)


@triton.jit
def load_gradient(
    maps: Pointer,
    grad: Pointer,
    mask: Tile,
    weight: Pointer,
    bias: Pointer,
    moments: Pointer,
    SWISH: tl.constexpr,
) -> tuple[Tile, Tile]:
    """The standardised values, and the gradient before Swish. Both are 0 outside the mask."""
    values = tl.load(maps, mask, other=0.0).to(tl.float32)
    values = tl.where(mask, (values - tl.load(moments)) * tl.load(moments + 1), 0.0)
    gradient = tl.load(grad, mask, other=0.0).to(tl.float32)
    if SWISH:
        shifted = values * tl.load(weight).to(tl.float32) + tl.load(bias).to(tl.float32)
        gate = tl.sigmoid(shifted)
        gradient *= gate * (1 + shifted * (1 - gate))
    return values, gradient


@kernel
def sum_gradients(
    sums: Pointer,
    maps: Pointer,
    channels: Scalar,
    positions: Scalar,
    spans: Scalar,
    weight: Pointer,
    bias: Pointer,
    moments: Pointer,
    grad: Pointer,
    SWISH: tl.constexpr,
) -> None:
    image, channel, start, stop = own_span(channels, positions, spans)
    weight, bias, moments = weight + channel, bias + channel, moments + 2 * image
    total, products = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(start, stop, BLOCK):
        n = first + tl.arange(0, BLOCK)
        values, gradient = load_gradient(maps + n, grad + n, n < stop, weight, bias, moments, SWISH)
        total += gradient
        products += gradient * values
    store_sums(sums, total, products)


@kernel
def spread_gradients(
    sums: Pointer,
    maps: Pointer,
    channels: Scalar,
    positions: Scalar,
    spans: Scalar,
    weight: Pointer,
    bias: Pointer,
    moments: Pointer,
    grad: Pointer,
    grad_maps: Pointer,
    grad_weight: Pointer,
    grad_bias: Pointer,
    SWISH: tl.constexpr,
) -> None:
    image, channel, start, stop = own_span(channels, positions, spans)
    mean, slope = image_means(sums, weight, image, channels, positions, spans)
    weight, bias, moments = weight + channel, bias + channel, moments + 2 * image
    scale, inverse = tl.load(weight).to(tl.float32), tl.load(moments + 1)
    for first in range(start, stop, BLOCK):
        n = first + tl.arange(0, BLOCK)
        values, gradient = load_gradient(maps + n, grad + n, n < stop, weight, bias, moments, SWISH)
        tl.store(grad_maps + n, (gradient * scale - mean - values * slope) * inverse, n < stop)

    if tl.program_id(0) == channel * spans:  # a channel's first program sums it over the batch
        count, total = tl.num_programs(0) // channels, tl.zeros((SPANS, 2), tl.float32)
        for first_share in range(0, count, SPANS):
            share = first_share + tl.arange(0, SPANS)[:, None]
            span = (share // spans * channels + channel) * spans + share % spans
            total += tl.load(sums + 2 * span + tl.arange(0, 2)[None, :], share < count, other=0.0)
        of_bias, of_weight = tl.split(tl.sum(total, 0))
        tl.store(grad_bias + channel, of_bias)
        tl.store(grad_weight + channel, of_weight)
