"""Raw memory for compiled code: pointers that add as C's do, records, atomics and calls by address."""

import operator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LINE = 64  # bytes
Record = Any  # a view of a structured dtype, with its fields as attributes
Intrinsic = Any  # in its definition, an intrinsic gets types, and gives a signature and a function that emits code


class Pointer(types.CPointer):
    element: Any

    def __init__(self) -> None:
        super().__init__(self.element)
        self.name = type(self).__name__

    if TYPE_CHECKING:

        def __add__(self, count: int) -> Self: ...


class Bytes(Pointer):
    element = types.uint8


class Shorts(Pointer):
    element = types.uint16


class Ints(Pointer):
    element = types.int32


class Longs(Pointer):
    element = types.int64


class Floats(Pointer):
    element = types.float32


def _reinterpreter(target: Any) -> Intrinsic:
    """An intrinsic that takes an address or any pointer as a `target`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convert = builder.inttoptr if isinstance(signature.args[0], types.Integer) else builder.bitcast
        return convert(args[0], context.get_value_type(target))

    return intrinsic(lambda _, source: (target(source), emit))


def _pointer(kind: type[Pointer]) -> Intrinsic:
    register_model(kind)(models.PointerModel)
    return _reinterpreter(kind())


as_bytes, as_shorts, as_ints, as_longs, as_floats = map(_pointer, (Bytes, Shorts, Ints, Longs, Floats))


def record_view(dtype: np.dtype) -> Intrinsic:
    return _reinterpreter(from_dtype(dtype))


@type_callable(operator.add)
def _type_offset(_: Any) -> Any:
    return lambda base, count: base if isinstance(base, Pointer) and isinstance(count, types.Integer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


@intrinsic
def fetch_add(_: Any, counter: Pointer, amount: int) -> Intrinsic:
    """Atomic. Whoever sees the new count also sees all that this thread wrote before."""
    return counter.dtype(counter, counter.dtype), lambda c, b, s, args: b.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def prefetch(_: Any, at: Bytes) -> Intrinsic:
    """Any address will do: a prefetch never faults."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, into_l1, data = map(ir.IntType(32), (0, 3, 1))
        call_llvm(builder, "prefetch.p0", ir.VoidType(), args[0], read, into_l1, data)

    return types.void(at), emit


@intrinsic
def invoke(_: Any, address: int, arguments: tuple) -> Intrinsic:
    """Calls the C function at `address`, which returns nothing."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.void(address, arguments), emit


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)
