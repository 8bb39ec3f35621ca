"""The Numba back end: allocates for the kernels and launches them."""

import torch
from torch import Tensor

from gevit_kernels.attention.cpu_kernels import attend, attend_backward
from gevit_kernels.attention.cpu_plan import Tensors, make_plan
from gevit_kernels.attention.cpu_scratch import GRAD_VALUE, OUT, scratch_floats
from gevit_kernels.attention.problem import Problem
from gevit_kernels.cpu.launch import launch
from gevit_kernels.pages import empty_floats

_UNUSED = torch.empty(0, dtype=torch.float32, device="cpu")
_NO_KEYS = torch.zeros(1, dtype=torch.int32, device="cpu")


def forward(problem: Problem) -> Tensor:
    plan = make_plan(problem)
    out = empty_floats(problem.out_shape)
    tensors = _tensors(problem, out, _UNUSED, _UNUSED)
    units = problem.batch * problem.heads * plan.spans
    launch(attend, plan, tensors, units, scratch_floats(plan, OUT + 1))
    return out.to(problem.qkv.dtype)


def backward(problem: Problem, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    plan = make_plan(problem)
    grad_qkv = empty_floats(problem.qkv.shape)
    shares = grad_qkv.new_empty(
        problem.batch, problem.heads, plan.spans, *problem.embeddings.shape[1:]
    )
    tensors = _tensors(problem, grad_out.float(), grad_qkv, shares)
    if plan.spans > 1:
        grad_qkv[:, 1:].zero_()
    # Neighbouring spans add to the same keys and values, so the even ones go before the odd ones.
    for first in range(min(plan.spans, 2)):
        count = len(range(first, plan.spans, 2))
        phase = plan._replace(first_span=first, span_step=2, span_count=count)
        units = problem.batch * problem.heads * count
        launch(attend_backward, phase, tensors, units, scratch_floats(plan, GRAD_VALUE + 1))
    return grad_qkv.to(problem.qkv.dtype), shares.sum((0, 2))


def _tensors(problem: Problem, out: Tensor, grad_qkv: Tensor, grad_embeddings: Tensor) -> Tensors:
    rows, columns = problem.window_slots
    tables = rows, columns, problem.group_slots
    ranges = [(int(slots.min()), int(slots.max()) + 1) for slots in map(Tensor.numpy, tables)]
    if any(start < 0 or stop > problem.slots for start, stop in ranges):
        raise IndexError(f"a slot table points outside the {problem.slots} embeddings")
    return Tensors(
        problem.qkv.float(),
        problem.embeddings,
        *tables,
        problem.group_slots.new_tensor(ranges),
        _NO_KEYS if problem.keys is None else problem.keys | 1,
        out,
        grad_qkv,
        grad_embeddings,
    )
