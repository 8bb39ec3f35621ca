"""What the Triton kernels of all operators share."""

import inspect
import logging
import time
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

# All one type to Triton; the names are for the reader.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

COMPILING_SECONDS = 0.5  # a launch takes microseconds, and loading a cached kernel milliseconds
RUNS_PTX = tl.constexpr(not (triton.knobs.runtime.interpret or torch.version.hip))


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, compiled once for all sizes and alignments of its run-time arguments."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.annotation is tl.tensor]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


def launch(program: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument.

    Triton takes longer to find a compiled kernel than most of these take to run. So only the first
    call of a kind goes through it, and later ones start what that call compiled.
    """
    device = arguments[0].get_device()
    if device >= 0 and device != torch.accelerator.current_device_index():
        with torch.cuda.device(device):  # Triton takes the current one
            launch(program, grid, *arguments, **options)
        return
    known = _known_launch(program.fn, device, grid, *options.items(), *_kinds(arguments))
    if known:
        start, named = known
        start(*arguments, *named, stream=torch._C._cuda_getCurrentRawStream(device))
        return

    started = time.perf_counter()
    if torch.version.hip:  # AMD's compiler has no such option
        options.pop("maxnreg", None)
    # Triton 3.10 no longer fuses multiply-adds by default.
    compiled = program.run(*arguments, grid=grid, warmup=False, enable_fp_fusion=True, **options)
    if device >= 0 and RUNS_PTX:  # AMD's kernels depend on more than `_kinds` tells
        named = [options[name] for name in program.arg_names[len(arguments) :]]
        known[:] = compiled[(*grid, 1, 1)[:3]], named
    if device >= 0 and time.perf_counter() - started > COMPILING_SECONDS:
        _explain_pauses()


def _kinds(arguments: tuple[Any, ...]) -> list[Any]:
    """All that Triton may compile in: a tensor's dtype and alignment, and any other value."""
    kinds = []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            kinds.append((argument.dtype, argument.data_ptr() % 16))
        elif type(argument) is tuple:
            kinds += _kinds(argument)
        else:
            kinds.append(argument)
    return kinds


@lru_cache(maxsize=2**14, typed=True)
def _known_launch(*kind: Any) -> list[Any]:
    """Empty until `launch` fills it."""
    return []


@cache
def _explain_pauses() -> None:
    logging.getLogger("gevit_kernels").warning(
        "Compiling GPU kernels for new shapes; this happens once."
    )


@triton.jit
def add_product(total: Tile, left: Tile, right: Tile) -> Tile:
    """total + left @ right on the tensor cores. Three TF32 products keep float32's precision."""
    return total + tl.dot(left.to(tl.float32), right.to(tl.float32), input_precision="tf32x3")


@triton.jit
def zeros_like(tile: Tile) -> Tile:
    """In float32, whatever the tile holds."""
    return tl.zeros(tile.shape, tl.float32)


@triton.jit
def prefetch(pointer: Pointer) -> None:
    """Start to bring these entries into the cache, without holding a register for them."""
    if RUNS_PTX:
        tl.inline_asm_elementwise(
            "prefetch.global.L1 [$1];", "=r,l", [pointer.to(tl.int64)], tl.int32, False, 1
        )
