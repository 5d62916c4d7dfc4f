"""Vectors of 16 lanes for Numba, in portable LLVM IR. LLVM cuts them to the registers that the CPU has.

Arithmetic is strict, with no fast-math, so a sum has the order in which it is written. A scalar
beside a vector stands for that value in every lane.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from kvcache.kernels.cpu import native
from kvcache.kernels.cpu.jit.memory import Bytes, Floats, Intrinsic, Pointer, Shorts, call_llvm

LANES = 16
Vector = Any  # a value of a VectorType, whose operators only Numba knows
_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
_ELEMENTS = {types.float32: _F32, types.int32: _I32, types.boolean: ir.IntType(1)}


class VectorType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


FLOATS, INTS, FLAGS = map(VectorType, _ELEMENTS)


def _of(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


register_model(VectorType)(lambda owner, kind: models.PrimitiveModel(owner, kind, _of(_ELEMENTS[kind.element])))


def _shuffle(builder: Any, lanes: Iterable[int], first: Any, second: Any = None) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(first, second or first, _of(_I32, len(order))(order))


def _load(builder: Any, at: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(at, kind.as_pointer()), align=1)


def _store(builder: Any, at: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(at, value.type.as_pointer()), align=1)


def _emitter(emit: Callable[..., Any], kind: VectorType | None = None) -> Callable[..., Any]:
    """`emit(builder, *values)` as Numba calls it. With a `kind`, scalars are first spread to such vectors."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def spread(value: Any, source: Any) -> Any:
            if kind is None or not isinstance(source, types.Number):
                return value
            value = context.cast(builder, value, source, kind.element)
            return _shuffle(builder, [0] * LANES, builder.insert_element(_of(value.type)(None), value, _I32(0)))

        return emit(builder, *map(spread, args, signature.args))

    return lower


def _define(operations: Iterable[Any], emitters: dict[VectorType, Callable[..., Any]], result: Any = None) -> None:
    def typer(left: Any, right: Any) -> Any:
        return (result or left) if left in emitters and (right == left or isinstance(right, types.Number)) else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = signature.args[0]
        return _emitter(emitters[kind], kind)(context, builder, signature, args)

    for operation in operations:
        type_callable(operation)(lambda _: typer)
        lower_builtin(operation, VectorType, types.Any)(lower)


_Builder = ir.IRBuilder
_define((operator.add, operator.iadd), {FLOATS: _Builder.fadd, INTS: _Builder.add})
_define((operator.sub, operator.isub), {FLOATS: _Builder.fsub, INTS: _Builder.sub})
_define((operator.mul, operator.imul), {FLOATS: _Builder.fmul, INTS: _Builder.mul})
_define((operator.truediv,), {FLOATS: _Builder.fdiv})
_define((operator.and_,), {INTS: _Builder.and_, FLAGS: _Builder.and_})
_define((operator.or_, operator.ior), {INTS: _Builder.or_})
_define((operator.lshift,), {INTS: _Builder.shl})
_define((operator.rshift, operator.irshift), {INTS: _Builder.lshr})  # fills with zeros
_define(
    (operator.lt,),
    {FLOATS: lambda b, x, y: b.fcmp_ordered("<", x, y), INTS: lambda b, x, y: b.icmp_signed("<", x, y)},
    FLAGS,
)


# Making and moving vectors


@intrinsic
def splat(_: Any, value: Any) -> Intrinsic:
    kind = FLOATS if isinstance(value, types.Float) else INTS
    return kind(value), _emitter(lambda builder, spread: spread, kind)


@intrinsic
def lane_numbers(_: Any) -> Intrinsic:
    return INTS(), _emitter(lambda builder: _of(_I32)(list(range(LANES))))


@intrinsic
def load(_: Any, at: Pointer) -> Intrinsic:
    return VectorType(at.dtype)(at), _emitter(lambda builder, data: _load(builder, data, _of(_ELEMENTS[at.dtype])))


@intrinsic
def gather(_: Any, at: Pointer, step: int) -> Intrinsic:
    """Lanes that lie `step` elements apart."""

    def emit(builder: Any, data: Any, stride: Any) -> Any:
        found = _of(_ELEMENTS[at.dtype])(None)
        for lane in range(LANES):
            element = builder.load(builder.gep(data, [builder.mul(stride, stride.type(lane))]))
            found = builder.insert_element(found, element, _I32(lane))
        return found

    return VectorType(at.dtype)(at, types.int64), _emitter(emit)


@intrinsic
def store(_: Any, at: Pointer, value: Vector) -> Intrinsic:
    return types.void(at, value), _emitter(_store, VectorType(at.dtype))


@intrinsic
def load_shorts(_: Any, at: Shorts) -> Intrinsic:
    return INTS(at), _emitter(lambda builder, data: builder.zext(_load(builder, data, _of(_I16)), _of(_I32)))


@intrinsic
def store_shorts(_: Any, at: Shorts, value: Vector) -> Intrinsic:
    """Keeps the low 16 bits of each lane."""
    return types.void(at, INTS), _emitter(lambda builder, data, x: _store(builder, data, builder.trunc(x, _of(_I16))))


@intrinsic
def load_halves(_: Any, at: Shorts) -> Intrinsic:
    """Only for a CPU that converts float16 itself: elsewhere LLVM calls a library that may be missing."""
    return FLOATS(at), _emitter(lambda b, data: b.fpext(_load(b, data, _of(ir.HalfType())), _of(_F32)))


@intrinsic(prefer_literal=True)
def registers(_: Any, count: Any) -> Intrinsic:
    """Room for `count` vectors on the stack. They become registers once the loops over them are unrolled."""

    def emit(builder: Any, _count: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(_of(_F32), count.literal_value))
        return builder.bitcast(room, _F32.as_pointer())

    return Floats()(count), _emitter(emit)


# Lane by lane


@intrinsic
def to_float(_: Any, x: Vector) -> Intrinsic:
    return FLOATS(INTS), _emitter(lambda builder, value: builder.sitofp(value, _of(_F32)))


@intrinsic
def bits_of(_: Any, x: Vector) -> Intrinsic:
    return INTS(FLOATS), _emitter(lambda builder, value: builder.bitcast(value, _of(_I32)))


@intrinsic
def from_bits(_: Any, x: Vector) -> Intrinsic:
    return FLOATS(INTS), _emitter(lambda builder, value: builder.bitcast(value, _of(_F32)))


@intrinsic
def where(_: Any, flags: Vector, chosen: Any, other: Any) -> Intrinsic:
    kind = chosen if isinstance(chosen, VectorType) else other
    return kind(FLAGS, chosen, other), _emitter(_Builder.select, kind)


@intrinsic
def fma(_: Any, x: Any, y: Any, addend: Any) -> Intrinsic:
    return FLOATS(x, y, addend), _emitter(lambda b, *values: call_llvm(b, "fmuladd.v16f32", _of(_F32), *values), FLOATS)


@intrinsic
def magnitude(_: Any, x: Vector) -> Intrinsic:
    return FLOATS(FLOATS), _emitter(lambda builder, value: call_llvm(builder, "fabs.v16f32", _of(_F32), value))


def _maximum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), y, x)


@intrinsic
def maximum(_: Any, x: Vector, y: Vector) -> Intrinsic:
    """`x` where either is NaN."""
    return FLOATS(FLOATS, FLOATS), _emitter(_maximum)


# Across lanes


def _reduction(combine: Callable[..., Any]) -> Intrinsic:
    def emit(builder: Any, x: Any) -> Any:
        while half := x.type.count // 2:
            x = combine(builder, _shuffle(builder, range(half), x), _shuffle(builder, range(half, 2 * half), x))
        return builder.extract_element(x, _I32(0))

    return intrinsic(lambda _, x: (types.float32(FLOATS), _emitter(emit)))


total, largest = _reduction(_Builder.fadd), _reduction(_maximum)


@intrinsic(prefer_literal=True)
def butterfly(_: Any, x: Vector, span: Any) -> Intrinsic:
    """Each two lanes that lie a constant `span` apart become their sum and their difference."""

    def emit(builder: Any, value: Any, _span: Any) -> Any:
        partners = _shuffle(builder, (lane ^ span.literal_value for lane in range(LANES)), value)
        signs = _of(_F32)([-1.0 if lane & span.literal_value else 1.0 for lane in range(LANES)])
        return call_llvm(builder, "fmuladd.v16f32", _of(_F32), value, signs, partners)

    return FLOATS(FLOATS, span), _emitter(emit)


# Pairs of 16-bit integers, in the order of formats/planes.py


@intrinsic
def store_pairs(_: Any, at: Shorts, value: Vector) -> Intrinsic:
    """Stores the low 16 bits of each lane, with lanes k and k + 4 side by side as the codes have them."""

    def emit(builder: Any, data: Any, x: Any) -> None:
        order = (eight + k + half for eight in (0, 8) for k in range(4) for half in (0, 4))
        _store(builder, data, _shuffle(builder, order, builder.trunc(x, _of(_I16))))

    return types.void(at, INTS), _emitter(emit)


@intrinsic(prefer_literal=True)
def load_words(_: Any, at: Bytes, bits: Any) -> Intrinsic:
    """From a plane of `bits`, the words that hold 16 adjacent values of m at one c, each with its m shifted down."""
    words = bits.literal_value
    shared = 4 // words

    def emit(builder: Any, data: Any, _bits: Any) -> Any:
        runs = [_load(builder, builder.gep(data, [_I32(16 * words * g)]), _of(_I32, words)) for g in range(4)]
        fours = [_shuffle(builder, (m // shared for m in range(4)), run) for run in runs]
        eights = [_shuffle(builder, range(8), *fours[g : g + 2]) for g in (0, 2)]
        shifts = _of(_I32)([m % shared * 4 * words for m in range(LANES)])
        return builder.lshr(_shuffle(builder, range(LANES), *eights), shifts)

    return INTS(at, bits), _emitter(emit)


def _dot_in_place(builder: Any, x: Any, y: Any, sums: Any) -> Any:
    """The shape that LLVM matches to x86's pmaddwd."""
    wide = [builder.sext(builder.bitcast(v, _of(_I16, 2 * LANES)), _of(_I32, 2 * LANES)) for v in (x, y)]
    products = builder.mul(*wide)
    return builder.add(builder.add(*(_shuffle(builder, range(half, 2 * LANES, 2), products) for half in (0, 1))), sums)


def _dot_by_halves(builder: Any, x: Any, y: Any, sums: Any) -> Any:
    """Two multiply-adds. NEON would spend most of the other shape on shuffling and adding its products."""
    for shift in (0, 16):
        halves = (builder.trunc(builder.lshr(v, _of(_I32)([shift] * LANES)), _of(_I16)) for v in (x, y))
        sums = builder.add(builder.mul(*(builder.sext(half, _of(_I32)) for half in halves)), sums)
    return sums


@intrinsic
def dot_pairs(_: Any, x: Vector, y: Any, addend: Vector) -> Intrinsic:
    """Each lane of `x` and `y` is two int16. Adds their dot product to `addend`."""
    dot = _dot_in_place if "+sse2" in native.host()[1] else _dot_by_halves

    def emit(builder: Any, *values: Any) -> Any:
        # Unfenced, a chain of these sums is regrouped into a tree, which needs more registers than AVX2 has.
        sums = builder.bitcast(dot(builder, *values), _of(_F32))
        return builder.bitcast(call_llvm(builder, "arithmetic.fence.v16f32", _of(_F32), sums), _of(_I32))

    return INTS(INTS, y, INTS), _emitter(emit, INTS)
