"""Helpers for kernels that search and compare bytes, 64 at a time."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from feedline_server.kernels.jit import ByteArray, UInt64, inline

VECTOR_BYTES = 64


@intrinsic  # type: ignore[untyped-decorator]
def _match_vector_range(typing_context: Any, address: Any, low: Any, high: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, zeros = ir.VectorType(ir.IntType(8), VECTOR_BYTES), ir.VectorType(ir.IntType(32), VECTOR_BYTES)(None)
        low, span = (
            builder.shuffle_vector(builder.insert_element(vector(None), byte, ir.IntType(32)(0)), vector(None), zeros)
            for byte in (arguments[1], builder.sub(arguments[2], arguments[1]))
        )
        data = builder.load(builder.inttoptr(arguments[0], vector.as_pointer()), align=1)
        return builder.bitcast(builder.icmp_unsigned("<=", builder.sub(data, low), span), ir.IntType(VECTOR_BYTES))

    return types.uint64(types.uintp, types.uint8, types.uint8), generate


@intrinsic  # type: ignore[untyped-decorator]
def _compare_vectors(typing_context: Any, left: Any, right: Any) -> Any:
    """Returns a bit mask of the bytes that differ at two addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = ir.VectorType(ir.IntType(8), VECTOR_BYTES).as_pointer()
        vectors = (builder.load(builder.inttoptr(address, pointer), align=1) for address in arguments)
        return builder.bitcast(builder.icmp_unsigned("!=", *vectors), ir.IntType(VECTOR_BYTES))

    return types.uint64(types.uintp, types.uintp), generate


@intrinsic  # type: ignore[untyped-decorator]
def count_trailing_zeros(typing_context: Any, word: Any) -> Any:
    """Returns the index of the lowest set bit, or 64 if `word` is zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate


@inline
def match_byte_range(data: ByteArray, start: int, low: int, high: int) -> UInt64:
    """Returns a bit mask of the next VECTOR_BYTES bytes, set where `low <= byte <= high`."""
    if 0 <= start <= len(data) - VECTOR_BYTES:
        return _match_vector_range(data.ctypes.data + np.uintp(start), np.uint8(low), np.uint8(high))
    mask = np.uint64(0)
    for offset in range(start, len(data)):
        mask |= np.uint64(low <= data[offset] <= high) << np.uint64(offset - start)
    return mask


@inline
def match_byte(data: ByteArray, start: int, byte: int) -> UInt64:
    return match_byte_range(data, start, byte, byte)


@inline
def find_any_byte(data: ByteArray, start: int, first: int, second: int, third: int) -> int:
    """Returns the offset of the next occurrence of any of three bytes, or the end of `data`."""
    for offset in range(start, len(data), VECTOR_BYTES):
        mask = match_byte(data, offset, first) | match_byte(data, offset, second) | match_byte(data, offset, third)
        if mask:
            return offset + int(count_trailing_zeros(mask))
    return max(start, len(data))


@inline
def are_bytes_equal(left: ByteArray, left_start: int, right: ByteArray, right_start: int, size: int) -> bool:
    while size > 0 and 0 <= left_start <= len(left) - VECTOR_BYTES and 0 <= right_start <= len(right) - VECTOR_BYTES:
        mask = _compare_vectors(left.ctypes.data + np.uintp(left_start), right.ctypes.data + np.uintp(right_start))
        if count_trailing_zeros(mask) < min(size, VECTOR_BYTES):
            return False
        left_start, right_start, size = left_start + VECTOR_BYTES, right_start + VECTOR_BYTES, size - VECTOR_BYTES
    for i in range(size):  # noqa: SIM110
        if left[left_start + i] != right[right_start + i]:
            return False
    return True
