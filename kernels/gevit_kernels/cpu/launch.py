"""Runs a Numba program over a grid of work, much as Triton launches one."""

import ctypes
import hashlib
import logging
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

import torch
from numba import types
from numba.core import event
from numba.core.ccallback import CFunc

from gevit_kernels.cpu.jit import OPTIONS
from gevit_kernels.cpu.memory import FLUSH_SUBNORMALS, advance, swap_float_mode, take_ticket
from gevit_kernels.cpu.threads import run_on_threads
from gevit_kernels.cpu.vectors import CACHE_LINE
from gevit_kernels.pages import empty_floats

logger = logging.getLogger("gevit_kernels")

Constant = Annotated[int, "compiled in"]
"""Marks a field of a plan as Triton's constexpr does: each value gets a kernel of its own."""

_SCALARS = {int: types.int64, float: types.float64}
_POINTEES = {getattr(torch, n): getattr(types, n) for n in ("float32", "int16", "int32", "int64")}


def launch(program: Callable[..., None], plan: Any, tensors: Any, units: int, scratch: int) -> None:
    """Call `program(plan, tensors, scratch, unit)` for each unit, on torch's number of threads.

    Args:
        program: a function decorated with `jit.program`.
        plan: a named tuple whose fields are annotated `int`, `float` or `Constant`, or are named
            tuples of constants.
        tensors: a named tuple of contiguous CPU tensors, which arrive as pointers.
        units: how many calls to make. They run in any order.
        scratch: how many floats of uninitialised memory each thread needs.
    """
    kinds = type(plan).__annotations__.values()
    fields = tuple(k if k in _SCALARS else value for k, value in zip(kinds, plan, strict=True))
    dtypes = tuple(tensor.dtype for tensor in tensors)
    kernel, layout = _compile(program, plan.__class__, fields, tensors.__class__, dtypes)

    threads = min(torch.get_num_threads(), units)
    scratch += -scratch % CACHE_LINE
    memory = empty_floats([threads * scratch])
    tickets = (ctypes.c_int64 * 2)()
    numbers = [n for field in plan for n in (field if isinstance(field, tuple) else (field,))]
    pointers = [tensor.data_ptr() for tensor in (*tensors, memory)]
    arguments = layout.pack(*numbers, *pointers, ctypes.addressof(tickets), units, scratch)
    run_on_threads(kernel.address, arguments, threads)


program: Any = None  # each build of `_work` has its own


def _work(arguments: Any) -> None:
    plan, tensors, memory, tickets, units, scratch = arguments[0]
    own = advance(memory, take_ticket(tickets) * scratch)
    mode = swap_float_mode(FLUSH_SUBNORMALS)  # sharp softmaxes make many, and they are slow
    while True:
        unit = take_ticket(advance(tickets, 1))
        if unit >= units:
            break
        program(plan, tensors, own, unit)
    swap_float_mode(mode)


@cache
def _compile(
    program: Any,
    plan_class: type,
    fields: tuple[Any, ...],
    tensors_class: type,
    dtypes: tuple[torch.dtype, ...],
) -> tuple[Any, struct.Struct]:
    numbers, codes = zip(*map(_describe, fields), strict=True)
    pointers = [types.CPointer(_POINTEES[dtype]) for dtype in dtypes]
    arguments = types.Tuple(
        [
            types.NamedTuple(numbers, plan_class),
            types.NamedTuple(pointers, tensors_class),
            types.CPointer(types.float32),
            types.CPointer(types.int64),
            types.int64,
            types.int64,
        ]
    )
    layout = struct.Struct(f"{''.join(codes)}{len(pointers) + 2}P2q")

    # Numba's cache misses edits in other files, and two processes that add to one function's
    # cache can swap each other's entries. A name of its own for each build avoids both.
    work = FunctionType(_work.__code__, globals() | {"program": program})
    digest = hashlib.sha256(_source_digest() + repr(arguments).encode()).hexdigest()
    work.__qualname__ = f"{program.__name__}_{digest[:16]}"
    kernel = CFunc(work, ((types.CPointer(arguments),), types.void), locals={}, options=OPTIONS)
    try:
        kernel.enable_caching()
    except RuntimeError:
        logger.warning("No folder can be written to cache kernels in; set NUMBA_CACHE_DIR to one.")
    with event.install_listener("numba:run_pass", _Notice(program.__name__)):
        kernel.compile()
    return kernel, layout


class _Notice(event.Listener):
    """Explains the pause, when a kernel is compiled and not read from the cache."""

    def __init__(self, name: str) -> None:
        self.name, self.given = name, False

    def on_start(self, _: Any) -> None:
        if not self.given:
            logger.warning(
                "Compiling the CPU kernel %s for a new shape; this happens once.", self.name
            )
        self.given = True

    def on_end(self, _: Any) -> None:
        """Nothing to say."""


def _describe(field: Any) -> tuple[Any, str]:
    """A field's Numba type and `struct` format. A constant's value is part of its type."""
    if field in _SCALARS:
        return _SCALARS[field], "d" if field is float else "q"
    if isinstance(field, tuple):
        return types.NamedTuple([*map(types.literal, field)], type(field)), f"{len(field)}q"
    return types.literal(field), "q"


@cache
def _source_digest() -> bytes:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()
