"""Codes to the entries of a small table, by the byte shuffle that x86 and ARM both have."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.extending import intrinsic

from kvcache.kernels.cpu import native
from kvcache.kernels.cpu.jit.memory import Intrinsic, call_llvm
from kvcache.kernels.cpu.jit.vectors import INTS, LANES

_ROW = 16  # the entries that one shuffle reaches
_BYTE = ir.IntType(8)


def _bytes(values: bytes) -> Any:
    return ir.VectorType(_BYTE, len(values))(list(values))


def _shuffle_avx2(builder: Any, table: bytes, index: Any) -> Any:
    """vpshufb ignores bit 4 of an index, and gives 0 for a negative one. So a second row adds its differences."""

    def shuffle(row: bytes, at: Any) -> Any:
        return call_llvm(builder, "x86.avx2.pshuf.b", index.type, _bytes(2 * row), at)

    found = shuffle(table[:_ROW], index)
    if differences := bytes(second - first for first, second in zip(table, table[_ROW:], strict=False)):
        found = builder.add(found, shuffle(differences, builder.sub(index, _bytes(2 * _ROW * bytes([_ROW])))))
    return found


def _shuffle_neon(builder: Any, table: bytes, index: Any) -> Any:
    rows = [_bytes(table[at : at + _ROW]) for at in range(0, len(table), _ROW)]
    return call_llvm(builder, f"aarch64.neon.tbl{len(rows)}.v16i8", index.type, *rows, index)


def _shuffle_by_lanes(builder: Any, table: bytes, index: Any) -> Any:
    found = index
    for lane in map(ir.IntType(32), range(_ROW)):
        entry = builder.extract_element(_bytes(table), builder.extract_element(index, lane))
        found = builder.insert_element(found, entry, lane)
    return found


def _best_shuffle() -> tuple[Callable[[Any, bytes, Any], Any], int]:
    """With the bytes that it takes at once."""
    if "+avx2" in native.host()[1]:
        return _shuffle_avx2, 2 * _ROW
    return _shuffle_neon if llvm.get_process_triple().startswith(("aarch64", "arm64")) else _shuffle_by_lanes, _ROW


def table_reader(table: bytes) -> Intrinsic:
    """Replaces each byte of a vector with its entry, of up to 32 that rise from 0. With no table, changes nothing."""
    shuffle, size = _best_shuffle()

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not table:
            return args[0]
        codes, parts = builder.bitcast(args[0], ir.VectorType(_BYTE, 4 * LANES)), []
        for first in range(0, 4 * LANES, size):
            part = builder.shuffle_vector(codes, codes, _lanes(first, size))
            parts.append(shuffle(builder, table.ljust(_ROW, b"\0"), part))
        while len(parts) > 1:
            first, second, *parts = parts
            parts.append(builder.shuffle_vector(first, second, _lanes(0, 2 * first.type.count)))
        return builder.bitcast(parts[0], args[0].type)

    return intrinsic(lambda _, codes: (INTS(INTS), emit))


def _lanes(first: int, count: int) -> Any:
    return ir.VectorType(ir.IntType(32), count)(list(range(first, first + count)))
