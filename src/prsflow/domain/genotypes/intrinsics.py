"""Processor instructions that numba does not expose, written as portable LLVM. For use inside kernels."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once_value, for_range, get_or_insert_function
from numba.extending import intrinsic as typed_intrinsic

intrinsic: Any = typed_intrinsic  # Callers omit the first parameter, which a type checker cannot infer.

LANES = 16
LOW_BITS = np.uint64(0x5555555555555555)  # The lower bit of each 2-bit call.

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_VECTOR32, _VECTOR64 = ir.VectorType(_INT32, LANES), ir.VectorType(_INT64, LANES)


@intrinsic
def count_set_bits(_context: Any, word: Any) -> Any:
    """Return the population count (popcount) of `word`."""
    return types.int64(types.uint64), lambda _c, builder, _s, arguments: builder.ctpop(arguments[0])


@intrinsic
def count_trailing_zeros(_context: Any, word: Any) -> Any:
    """Return the index of the lowest set bit, or 64 if `word` is 0."""
    defined_at_zero = ir.Constant(ir.IntType(1), 0)
    return types.int64(types.uint64), lambda _c, builder, _s, words: builder.cttz(words[0], defined_at_zero)


def _get_pointer(context: Any, builder: Any, array_type: Any, array: Any, row_type: Any) -> Any:
    """Return a C-contiguous array's data as a pointer to rows of `row_type`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(data, row_type.as_pointer())


def _load_row(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(builder.gep(pointer, [index]), align=4)


def _accumulate_row(builder: Any, sums: Any, row: Any, vector: Any) -> None:
    builder.store(builder.add(_load_row(builder, sums, row), vector), builder.gep(sums, [row]), align=8)


@intrinsic
def add_rows(_context: Any, sums: Any, row: Any, values: Any, indices: Any, count: Any) -> Any:
    """sums[row] += values[indices[:count]].sum(axis=0), from int32 to int64."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        value_pointer = _get_pointer(context, builder, values, arguments[2], _VECTOR32)
        index_pointer = _get_pointer(context, builder, indices, arguments[3], _INT64)
        total = alloca_once_value(builder, _VECTOR64([0] * LANES))
        with for_range(builder, arguments[4]) as loop:
            term = _load_row(builder, value_pointer, _load_row(builder, index_pointer, loop.index))
            builder.store(builder.add(builder.load(total), builder.sext(term, _VECTOR64)), total)
        sum_pointer = _get_pointer(context, builder, sums, arguments[0], _VECTOR64)
        _accumulate_row(builder, sum_pointer, arguments[1], builder.load(total))

    return types.void(sums, types.int64, values, indices, types.int64), generate_code


@intrinsic
def fill_pair_table(
    _context: Any, table: Any, pair: Any, values: Any, first: Any, second: Any, factors: Any
) -> Any:
    """table[16 * pair + 4 * b + a] = the sum of the terms of a first call of code a and a second of code b.

    The calls' rows of `values` start at `first` and `second`: a row per code, or one for all codes.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        entries, value_pointer, factor_pointer = (
            _get_pointer(context, builder, signature.args[i], arguments[i], _VECTOR32) for i in (0, 2, 5)
        )
        last_code = builder.sub(builder.sub(arguments[4], arguments[3]), _INT64(1))

        def compute_term(start: Any, code: int) -> Any:
            row = builder.add(start, builder.and_(last_code, _INT64(code)))
            value = _load_row(builder, value_pointer, row)
            return builder.mul(value, _load_row(builder, factor_pointer, _INT64(code)))

        first_terms, second_terms = (
            [compute_term(start, code) for code in range(4)] for start in arguments[3:5]
        )
        entries = builder.gep(entries, [builder.shl(arguments[1], _INT64(4))])
        for entry in range(16):
            builder.store(
                builder.add(first_terms[entry % 4], second_terms[entry // 4]),
                builder.gep(entries, [_INT64(entry)]),
                align=4,
            )

    return types.void(table, types.int64, values, types.int64, types.int64, factors), generate_code


@intrinsic
def add_table_entries(_context: Any, sums: Any, row: Any, table: Any, first: Any, second: Any) -> Any:
    """sums[row] += table[16 * i + nibble i] over the 32 nibbles of two words, from int32 to int64."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        entries = _get_pointer(context, builder, table, arguments[2], _VECTOR32)
        totals = [_VECTOR32([0] * LANES)] * 2  # Two dependency chains, for instruction-level parallelism.
        for nibble in range(32):
            shifted = builder.lshr(arguments[3 + nibble // 16], _INT64(4 * (nibble % 16)))
            entry = builder.gep(entries, [builder.and_(shifted, _INT64(15))])
            term = _load_row(builder, entry, _INT64(16 * nibble))
            totals[nibble % 2] = builder.add(totals[nibble % 2], term)
        total = builder.add(*(builder.sext(subtotal, _VECTOR64) for subtotal in totals))
        sum_pointer = _get_pointer(context, builder, sums, arguments[0], _VECTOR64)
        _accumulate_row(builder, sum_pointer, arguments[1], total)

    return types.void(sums, types.int64, table, types.uint64, types.uint64), generate_code


@intrinsic
def fetch_cache_line(_context: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of a flat index, which may be out of bounds."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
        signature = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(0), _INT32(2), _INT32(1)])

    return types.void(array, types.int64), generate_code
