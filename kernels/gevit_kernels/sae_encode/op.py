"""Sparse encoding and decoding: checks, dispatch and autograd."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gevit_kernels.backends import choose_backend, load_backend
from gevit_kernels.sae_encode import reference
from gevit_kernels.sparse import SparseRows, check_values, column_dtype

CHUNK_FLOATS = 2**23  # the most of a chunk's inputs, activations or codes
BLAS_DENSITY = 1 / 8  # above this, dense products are the faster, on every back end


def sparse_encode(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    k: int | None = None,
    threshold: Tensor | None = None,
    centre: Tensor | None = None,
    backend: str = "auto",
) -> SparseRows:
    """ReLU((inputs - centre) @ weight.T + bias), as sparse rows in float32 at least.

    Args:
        inputs, weight, bias, centre: [N, D], [latents, D], [latents] and [D]. All get gradients.
        k: keep only each row's k largest. Ties go to the lower latent.
        threshold: [latents]; keep only what is strictly above it. It does not go with `k`.
    """
    latents, width = weight.shape
    column_dtype(latents)
    if inputs.dim() != 2 or inputs.shape[1] != width:
        raise ValueError(
            f"the inputs must have the shape [count, width {width}], got {list(inputs.shape)}"
        )
    if k is not None and (operator.index(k) < 1 or threshold is not None):
        raise ValueError(f"k must be positive, and come without a threshold; got k={k}")
    sized = {"bias": (bias, latents), "threshold": (threshold, latents), "centre": (centre, width)}
    for name, (vector, size) in sized.items():
        if vector is not None and vector.shape != (size,):
            raise ValueError(f"{name} must have the shape [{size}], got {list(vector.shape)}")
    dtype = _common_dtype(weight, inputs, *(v for v, _ in sized.values() if v is not None))
    backend = choose_backend(backend, weight.device, dtype)
    check_values(weight, "weights")
    check_values(bias, "biases")
    if threshold is not None and threshold.isnan().any():
        raise ValueError("the thresholds hold NaN")
    centre = weight.new_zeros(width) if centre is None else centre
    floors = torch.zeros_like(bias) if threshold is None else threshold.detach().clamp(min=0)
    tensors = (tensor.to(dtype).contiguous() for tensor in (weight, bias, centre, floors))
    offsets, columns, values = _Encode.apply(
        inputs, *tensors, min(int(k or latents), latents), backend
    )
    return SparseRows(offsets, columns, values, latents)


def sparse_decode(codes: SparseRows, vectors: Tensor, backend: str = "auto") -> Tensor:
    """codes @ vectors, for `vectors` [latents, D]. The codes' values get gradients too."""
    if vectors.dim() != 2 or codes.width != len(vectors):
        raise ValueError(
            f"codes of the width {codes.width} do not fit vectors {list(vectors.shape)}"
        )
    codes.check()
    dtype = _common_dtype(vectors, codes.values, codes.offsets, codes.columns)
    backend = choose_backend(backend, vectors.device, dtype)
    return _Decode.apply(codes.values.to(dtype), vectors.to(dtype).contiguous(), codes, backend)


def _common_dtype(weight: Tensor, *others: Tensor) -> torch.dtype:
    if strays := [tensor.device for tensor in others if tensor.device != weight.device]:
        raise ValueError(
            f"the weights are on the device {weight.device}, and a tensor on {strays[0]}"
        )
    return torch.promote_types(weight.dtype, torch.float32)


def _kernels(backend: str, codes: SparseRows | None = None) -> Any:
    if backend == "reference" or (codes is not None and not 0 < codes.density <= BLAS_DENSITY):
        return reference
    return load_backend("sae_encode", backend)


def _collect(kernels: Any, codes: SparseRows, rows: Tensor) -> tuple[Tensor, Tensor]:
    """As `reference.collect`. Sorting by latent needs no atomics, so gradients repeat exactly."""
    if kernels is reference:
        return reference.collect(codes, rows)
    by_latent = codes.transposed()
    return kernels.combine(by_latent, rows), by_latent.row_sums()


def _exact(tensor: Tensor) -> Any:
    return torch.autocast(tensor.device.type, enabled=False)


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        centre: Tensor,
        floors: Tensor,
        k: int,
        backend: str,
    ) -> tuple[Tensor, Tensor, Tensor]:
        select, parts = _kernels(backend if len(inputs) else "reference").select, []
        # Each chunk waits for a GPU, so Triton gets large ones, and cuts up the activations itself.
        row_floats = max(weight.shape[1], k if backend == "triton" else len(weight))
        for chunk in inputs.split(max(CHUNK_FLOATS // row_floats, 64)):
            centred = chunk.to(weight.dtype).contiguous() - centre
            check_values(centred, "inputs")
            with _exact(weight):
                parts.append(select(centred, weight, bias, floors, k))
        codes, ctx.backend = SparseRows.join(parts), backend
        ctx.save_for_backward(inputs, weight, centre, codes.offsets, codes.columns)
        ctx.mark_non_differentiable(codes.offsets, codes.columns)
        return codes.offsets, codes.columns, codes.values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, centre, offsets, columns = ctx.saved_tensors
        grad = SparseRows(offsets, columns, grads[2].contiguous(), len(weight))
        kernels = _kernels(ctx.backend, grad)
        with _exact(weight):
            grad_inputs = kernels.combine(grad, weight) if ctx.needs_input_grad[0] else None
            grad_weight, grad_bias = _collect(
                kernels, grad, inputs.to(weight.dtype).contiguous() - centre
            )
            return grad_inputs, grad_weight, grad_bias, -grad_bias @ weight, None, None, None


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, vectors: Tensor, codes: SparseRows, backend: str
    ) -> Tensor:
        ctx.save_for_backward(codes.offsets, codes.columns, values, vectors)
        ctx.kernels = _kernels(backend, codes)
        with _exact(vectors):
            return ctx.kernels.combine(codes.with_values(values.contiguous()), vectors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        offsets, columns, values, vectors = ctx.saved_tensors
        codes, grad = SparseRows(offsets, columns, values, len(vectors)), grad.contiguous()
        with _exact(vectors):
            return (
                ctx.kernels.sample(codes, grad, vectors) if ctx.needs_input_grad[0] else None,
                _collect(ctx.kernels, codes, grad)[0] if ctx.needs_input_grad[1] else None,
                None,
                None,
            )
