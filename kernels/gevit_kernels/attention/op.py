"""The attention operator: checks, dispatch and autograd."""

from typing import Any

import torch
from torch import Tensor

from gevit_kernels.attention import reference
from gevit_kernels.attention.checks import check_dropout, check_tensors
from gevit_kernels.attention.dropout import draw_keys
from gevit_kernels.attention.problem import Problem
from gevit_kernels.backends import choose_backend, has_tangent, is_plain_call, load_backend


def local_attention(
    qkv: Tensor,
    embeddings: Tensor,
    window_slots: Tensor,
    group_slots: Tensor,
    *,
    scale: float,
    dropout: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """Attend over each pixel's window and over group elements, once per output element.

    For a pixel p, window offset t, and the output's, query's and key's elements v, g and m:

        position       = embeddings[window_slots[0, v, t]] + embeddings[window_slots[1, v, t]]
                         + embeddings[group_slots[v, g, m]]
        P[v, g, m, t]  = softmax over (m, t) of scale * query[g, p] · (key[m, p + t] + position)
        out[v, p]      = sum over g, m, t of dropout(P[v, g, m, t]) * value[m, p + t]

    Offsets outside the image take no part. Lifting is the case G = 1.

    Args:
        qkv: [B, 3, D, heads, G, H, W]: queries, keys and values.
        embeddings: [heads, slots, D]: the distinct position vectors.
        window_slots: [2, V, K, K], int64: the row and the column slot of each offset. K is odd.
        group_slots: [V, G, G], int64. Every slot must index `embeddings`. Triton does not check
            this, since that would wait for the GPU.
        scale: multiplies the scores.
        dropout: the chance that an entry of P is dropped.
        backend: "auto", "numba", "triton" or "reference".

    Returns:
        [B, D, heads, V, H, W], in the dtype of `qkv`.
    """
    check_tensors(qkv, embeddings, window_slots, group_slots)
    check_dropout(dropout)
    backend = choose_backend(backend, qkv.device, qkv.dtype)
    if backend == "reference":
        return reference.attention(qkv, embeddings, window_slots, group_slots, scale, dropout)
    if has_tangent(qkv, embeddings):  # a custom op would drop it in silence
        raise NotImplementedError(
            f"the {backend} backend has no forward-mode derivative; use backend='reference'"
        )
    columns = qkv.shape[4] * window_slots.shape[-1] ** 2
    keys = draw_keys(columns, qkv.device) if dropout else None
    run = _Direct.apply if is_plain_call(qkv, embeddings) else fused_forward
    return run(qkv, embeddings.float(), window_slots, group_slots, keys, scale, dropout, backend)


def _forward(
    qkv: Tensor,
    embeddings: Tensor,
    window_slots: Tensor,
    group_slots: Tensor,
    keys: Tensor | None,
    scale: float,
    dropout: float,
    backend: str,
) -> Tensor:
    if not len(qkv):
        return _empty_output(qkv, embeddings, window_slots)
    problem = Problem.of(qkv, embeddings, window_slots, group_slots, keys, scale, dropout)
    return load_backend("attention", backend).forward(problem)


def _backward(
    grad_out: Tensor,
    qkv: Tensor,
    embeddings: Tensor,
    window_slots: Tensor,
    group_slots: Tensor,
    keys: Tensor | None,
    scale: float,
    dropout: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    if not len(qkv):
        return qkv.new_zeros(qkv.shape), embeddings.new_zeros(embeddings.shape)
    problem = Problem.of(qkv, embeddings, window_slots, group_slots, keys, scale, dropout)
    return load_backend("attention", backend).backward(problem, grad_out.contiguous())


def _empty_output(qkv: Tensor, embeddings: Tensor, window_slots: Tensor, *_: Any) -> Tensor:
    batch, _three, channels, heads, _elements, height, width = qkv.shape
    return qkv.new_empty(batch, channels, heads, window_slots.shape[1], height, width)


def _empty_gradients(
    grad_out: Tensor, qkv: Tensor, embeddings: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    return qkv.new_empty(qkv.shape), embeddings.new_empty(embeddings.shape)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])  # backward recomputes the rest
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return *fused_backward(grad_out, *ctx.saved_tensors, *ctx.settings), *[None] * 6


class _Direct(torch.autograd.Function):
    """The custom op without its dispatch, which takes longer than a small call's kernels."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        out = _forward(*inputs)
        _save_inputs(ctx, inputs, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or not is_plain_call(grad_out):
            return _differentiate(ctx, grad_out)
        return *_backward(grad_out, *ctx.saved_tensors, *ctx.settings), *[None] * 6


fused_forward = torch.library.custom_op("gevit::local_attention", _forward, mutates_args=())
fused_backward = torch.library.custom_op(
    "gevit::local_attention_backward", _backward, mutates_args=()
)
fused_forward.register_fake(_empty_output)
fused_backward.register_fake(_empty_gradients)
fused_forward.register_autograd(_differentiate, setup_context=_save_inputs)
