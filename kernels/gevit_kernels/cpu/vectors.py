"""A SIMD vector type for Numba, so that kernels do not depend on auto-vectorisation.

A vector holds `LANES` floats, integers or booleans. It has Python's arithmetic, bitwise and
comparison operators, and a scalar beside it is broadcast. LLVM fuses `a * b + c`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from gevit_kernels.cpu.jit import inline

_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _FEATURES else 8
REGISTERS = 32 if "+avx512f" in _FEATURES else 16  # NEON has 32, and needs two for a vector
CACHE_LINE = 16  # floats

# Kernels annotate with this. Their real types exist only inside Numba.
Vector = Any

I32 = ir.IntType(32)


class VectorType(types.Type):
    def __init__(self, scalar: types.Type) -> None:
        self.scalar = scalar
        super().__init__(f"vector({scalar})")


floats, integers, booleans = map(VectorType, (types.float32, types.int32, types.boolean))
FLOATS = ir.VectorType(ir.FloatType(), LANES)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        lane = manager.lookup(vector.scalar).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def broadcast(context: Any, builder: Any, value: Any, source: Any, target: VectorType) -> Any:
    """Emit the conversion of a scalar, or of a vector of the same kind, to `target`."""
    if source == target:
        return value
    lane = context.cast(builder, value, source, target.scalar)
    empty = ir.VectorType(lane.type, LANES)(ir.Undefined)
    zeros = ir.VectorType(I32, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, lane, I32(0)), empty, zeros)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _define_operator(
    function: Callable[..., Any], emitters: dict[VectorType, Any], result: VectorType | None = None
) -> None:
    def vector_among(operands: Any) -> VectorType | None:
        return next((kind for kind in operands if kind in emitters), None)

    class Typing(AbstractTemplate):
        def generic(self, operands: Any, _: Any) -> Any:
            kind = vector_among(operands)
            return kind and (result or kind)(*operands)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = vector_among(signature.args)
        assert kind is not None
        pairs = zip(values, signature.args, strict=True)
        return emitters[kind](builder, *(broadcast(context, builder, *p, kind) for p in pairs))

    infer_global(function)(Typing)
    for pair in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(function, *pair)(lower)


def _instruction(name: str, **options: Any) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, name)(left, right, **options)


def _comparison(name: str, symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, name)(symbol, left, right)


for _name, _emitters in {
    "add": {floats: _instruction("fadd", flags=["contract"]), integers: _instruction("add")},
    "sub": {floats: _instruction("fsub", flags=["contract"]), integers: _instruction("sub")},
    "mul": {floats: _instruction("fmul", flags=["contract"]), integers: _instruction("mul")},
    "truediv": {floats: _instruction("fdiv")},
    "and": {integers: _instruction("and_"), booleans: _instruction("and_")},
    "or": {integers: _instruction("or_"), booleans: _instruction("or_")},
    "xor": {integers: _instruction("xor")},
    "lshift": {integers: _instruction("shl")},
    "rshift": {integers: _instruction("lshr")},  # logical: it serves hashing
}.items():
    _define_operator(getattr(operator, f"__{_name}__"), _emitters)
    _define_operator(getattr(operator, f"__i{_name}__"), _emitters)

for _function, _symbol in (operator.lt, "<"), (operator.gt, ">"), (operator.ge, ">="):
    _define_operator(
        _function,
        {
            floats: _comparison("fcmp_ordered", _symbol),
            integers: _comparison("icmp_signed", _symbol),
        },
        result=booleans,
    )


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """A scalar in every lane."""
    kind = integers if isinstance(value, types.Integer) else floats

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return broadcast(context, builder, values[0], value, kind)

    return kind(value), emit


@intrinsic
def lane_numbers(_: Any) -> Any:
    return integers(), lambda *_: ir.VectorType(I32, LANES)(list(range(LANES)))


@intrinsic
def where(_: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    kind = integers if chosen == integers else floats

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(values[0], *(broadcast(context, builder, *p, kind) for p in pairs))

    return kind(condition, chosen, otherwise), emit


@intrinsic
def any_lane(_: Any, condition: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call_llvm(builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), *values)

    return types.boolean(booleans), emit


@intrinsic
def lane_bits(_: Any, condition: Any) -> Any:
    """An integer with a bit for each lane that holds."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(LANES)), ir.IntType(64))

    return types.int64(booleans), emit


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.true_bit)

    return types.int64(types.int64), emit


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero = ir.FloatType()(0)
        return call_llvm(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", zero.type, zero, *values)

    return types.float32(floats), emit


@intrinsic
def reinterpret(_: Any, vector: Any) -> Any:
    """The bits of floats as integers, or the reverse."""
    kind = integers if vector == floats else floats

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(kind))

    return kind(vector), emit


@intrinsic
def to_floats(_: Any, vector: Any) -> Any:
    return floats(integers), lambda context, builder, _, values: builder.sitofp(values[0], FLOATS)


@intrinsic
def multiply_pairs(_: Any, left: Any, right: Any) -> Any:
    """Each lane holds two int16s, and gets the sum of their two products. LLVM knows the pattern:
    on x86 it is one instruction."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        short, wide = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
        products = builder.mul(*(builder.sext(builder.bitcast(v, short), wide) for v in values))
        halves = (ir.VectorType(I32, LANES)(list(range(i, 2 * LANES, 2))) for i in (0, 1))
        return builder.add(*(builder.shuffle_vector(products, products, half) for half in halves))

    return integers(integers, integers), emit


@inline
def maximum(left: Vector, right: Vector) -> Vector:
    """A NaN on the right comes through, as in x86's own instruction."""
    return where(left > right, left, right)


@inline
def minimum(left: Vector, right: Vector) -> Vector:
    return where(left < right, left, right)


@inline
def absolute(x: Vector) -> Vector:
    return reinterpret(reinterpret(x) & 0x7FFFFFFF)


@inline
def exp2(x: Vector) -> Vector:
    """2**x for x <= 127, to 2e-7. It is exactly 0 from -127 down, and keeps a NaN."""
    x = maximum(splat(-127.0), x)
    # Adding 1.5 * 2**23 rounds x to an integer in the low bits. The 127 is the exponent's bias.
    rounder = 1.5 * 2**23 + 127
    rounded = x + rounder
    f = x - (rounded - rounder)
    tail = 0.0555073374 + f * (0.00967151281 + f * 0.00132647272)  # minimax on [-1/2, 1/2]
    fraction = 1.0 + f * (0.693146978 + f * (0.240222421 + f * tail))
    return fraction * reinterpret(reinterpret(rounded) << 23)
