"""Unchecked views of memory for Numba kernels.

A `Grid` is a matrix of vectors: `grid[i, j]` loads or stores the `LANES` floats that start
`i * row_stride + j * column_stride` floats in. `grid[j]` is short for `grid[0, j]`. Unlike an
array it has no bounds, negative indices or reference count, so it costs nothing in a loop.
"""

import operator
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from gevit_kernels.cpu.jit import inline
from gevit_kernels.cpu.vectors import (
    FLOATS,
    I32,
    LANES,
    Vector,
    booleans,
    broadcast,
    call_llvm,
    floats,
    lane_numbers,
)

# Kernels annotate with these. Their real types exist only inside Numba.
Grid = Any
Pointer = Any


class GridType(types.Type):
    def __init__(self) -> None:
        super().__init__("grid")


grid_type = GridType()
float_pointer = types.CPointer(types.float32)


@register_model(GridType)
class _GridModel(models.StructModel):
    def __init__(self, manager: Any, kind: GridType) -> None:
        members = [("data", float_pointer), ("rows", types.intp), ("columns", types.intp)]
        super().__init__(manager, kind, members)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit the address of `values[0][values[1]]`, as a pointer to float."""
    data, *strides = cgutils.unpack_tuple(builder, values[0], 3)
    if isinstance(signature.args[1], types.Integer):
        terms = [(values[1], signature.args[1], strides[1])]
    else:
        indices = cgutils.unpack_tuple(builder, values[1])
        terms = list(zip(indices, signature.args[1], strides, strict=True))
    for index, kind, stride in terms:
        data = builder.gep(
            data, [builder.mul(context.cast(builder, index, kind, types.intp), stride)]
        )
    return data


@infer_global(operator.getitem)
class _LoadTyping(AbstractTemplate):
    def generic(self, arguments: Any, _: Any) -> Any:
        return floats(*arguments) if arguments[0] == grid_type else None


@infer_global(operator.setitem)
class _StoreTyping(AbstractTemplate):
    def generic(self, arguments: Any, _: Any) -> Any:
        return types.none(*arguments) if arguments[0] == grid_type else None


@lower_builtin(operator.getitem, GridType, types.Any)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address = builder.bitcast(_address(context, builder, signature, values), FLOATS.as_pointer())
    return builder.load(address, align=4)


@lower_builtin(operator.setitem, GridType, types.Any, types.Any)
def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address = builder.bitcast(_address(context, builder, signature, values), FLOATS.as_pointer())
    builder.store(broadcast(context, builder, values[2], signature.args[2], floats), address, 4)
    return context.get_dummy_value()


@intrinsic
def advance(_: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return start(start, types.intp), emit


@intrinsic
def as_integers(_: Any, start: Any) -> Any:
    """Scratch memory as a pointer to int64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], ir.IntType(64).as_pointer())

    return types.CPointer(types.int64)(float_pointer), emit


@intrinsic
def grid(_: Any, start: Any, row_stride: Any, column_stride: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.make_anonymous_struct(builder, values, context.get_value_type(grid_type))

    return grid_type(float_pointer, types.intp, types.intp), emit


@intrinsic
def corner(_: Any, whole: Any, index: Any) -> Any:
    """The part of a grid that starts at `index`, a pair."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_value(values[0], _address(context, builder, signature, values), 0)

    return grid_type(grid_type, index), emit


@intrinsic(prefer_literal=True)
def registers(_: Any, rows: Any, columns: Any) -> Any:
    """A zeroed grid of constant size on the stack. Unrolled loops keep it in registers."""
    if not isinstance(rows, types.IntegerLiteral) or not isinstance(columns, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        block = ir.ArrayType(FLOATS, rows.literal_value * columns.literal_value)
        data = cgutils.alloca_once(builder, block)
        for index in range(block.count):
            builder.store(FLOATS(None), builder.gep(data, [I32(0), I32(index)]))
        strides = [cgutils.intp_t(columns.literal_value * LANES), cgutils.intp_t(LANES)]
        fields = [builder.bitcast(data, ir.FloatType().as_pointer()), *strides]
        return cgutils.make_anonymous_struct(builder, fields, context.get_value_type(grid_type))

    return grid_type(rows, columns), emit


@intrinsic
def take_ticket(_: Any, counter: Any) -> Any:
    """Add one to a shared int64 and return what it held: how threads deal out work."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], ir.IntType(64)(1), "monotonic")

    return types.int64(types.CPointer(types.int64)), emit


@intrinsic
def load_where(_: Any, condition: Any, start: Any) -> Any:
    """Load the lanes where `condition` holds. The others are 0, and their memory is not touched."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.bitcast(values[1], FLOATS.as_pointer())
        name = f"llvm.masked.load.v{LANES}f32.p0"
        return call_llvm(builder, name, FLOATS, address, I32(4), values[0], FLOATS(None))

    return floats(booleans, float_pointer), emit


@intrinsic
def store_where(_: Any, condition: Any, start: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.bitcast(values[1], FLOATS.as_pointer())
        name = f"llvm.masked.store.v{LANES}f32.p0"
        call_llvm(builder, name, ir.VoidType(), values[2], address, I32(4), values[0])
        return context.get_dummy_value()

    return types.none(booleans, float_pointer, floats), emit


@intrinsic
def prefetch(_: Any, whole: Any, index: Any) -> Any:
    """Start to bring `whole[index]`, of a grid or a pointer, into the cache. It never faults."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if whole == grid_type:
            address = _address(context, builder, signature, values)
        else:
            address = builder.gep(values[0], [values[1]])
        address = builder.bitcast(address, cgutils.voidptr_t)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))
        return context.get_dummy_value()

    return types.none(whole, types.intp), emit


@intrinsic
def stay_rolled(_: Any) -> Any:
    """Put in a loop's body, this stops LLVM from partly unrolling or vectorising the loop, which
    takes seconds to compile and gains nothing where the body is vector code already."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        return context.get_dummy_value()

    return types.none(), emit


@inline
def copy_floats(target: Pointer, source: Pointer, count: int, factor: Vector, add: bool) -> None:
    """Write `count` floats times `factor` to `target`, or add them to it."""
    to, of, whole = grid(target, 0, 1), grid(source, 0, 1), count - count % LANES
    for i in range(0, whole, LANES):
        stay_rolled()
        to[i] = of[i] * factor + to[i] if add else of[i] * factor
    if whole < count:
        rest, end = lane_numbers() < count - whole, advance(target, whole)
        last = load_where(rest, advance(source, whole)) * factor
        store_where(rest, end, last + load_where(rest, end) if add else last)


@inline
def clear(start: Grid, count: int) -> None:
    """Zero `count` vectors in a row."""
    for j in range(count):
        stay_rolled()  # or it becomes a call to memset, which is slow for a few vectors
        start[j] = 0.0


if binding.get_process_triple().startswith("x86_64"):

    @intrinsic
    def swap_float_mode(_: Any, mode: Any) -> Any:
        """Set this thread's floating-point control word, and return the previous one."""

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            old, new = (
                cgutils.alloca_once(builder, I32),
                cgutils.alloca_once_value(builder, *values),
            )
            for name, word in ("stmxcsr", old), ("ldmxcsr", new):
                address = builder.bitcast(word, cgutils.voidptr_t)
                call_llvm(builder, f"llvm.x86.sse.{name}", ir.VoidType(), address)
            return builder.load(old)

        return types.int32(types.int32), emit

else:  # other processors handle subnormal numbers at full speed

    @inline
    def swap_float_mode(mode: int) -> int:
        return mode


FLUSH_SUBNORMALS = 0x9FC0  # x86's default control word, plus flush-to-zero and denormals-are-zero
