"""Loading, prefetching and copying bytes, and scanning index arrays."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from feedline.schema import Array
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, UInt64, inline, kernel
from feedline_server.kernels.placement import allocate_bytes

#: A shorter copy keeps the GIL, because reacquiring it from another thread would take longer than the copy.
MIN_GIL_RELEASE_BYTES = 64 << 10
_SHORT_COPY_BYTES = 32
memcpy = types.ExternalFunction("memcpy", types.uintp(types.uintp, types.uintp, types.uintp))


def as_bytes(array: Array) -> ByteArray:
    """Returns the bytes of `array` in row-major order, as a view if it is contiguous."""
    return array.ravel().view(np.uint8)


def copy_into(source: ByteArray, out: ByteArray, offset: int) -> None:
    """Copies `source` to `out[offset:]`. Releases the GIL only for a long copy."""
    if len(source) < MIN_GIL_RELEASE_BYTES:
        out.data[offset : offset + len(source)] = source.data
    else:
        out[offset : offset + len(source)] = source


@intrinsic  # type: ignore[untyped-decorator]
def prefetch_address(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), int32(0), int32(3), int32(1)])
        return context.get_dummy_value()

    return types.void(types.uintp), generate


@inline
def prefetch(array: Array, index: int | np.int64) -> None:
    """Starts loading `array[index]` into the CPU cache. An index that is out of bounds is harmless."""
    prefetch_address(array.ctypes.data + np.uintp(index * array.itemsize))


@intrinsic  # type: ignore[untyped-decorator]
def load_word_unchecked(typing_context: Any, address: Any) -> Any:
    """Returns the eight bytes at `address`, whose bounds the caller has checked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()), align=1)

    return types.uint64(types.uintp), generate


@inline
def load_word(data: ByteArray, start: int, stop: int) -> UInt64:
    """Returns up to the first eight bytes of `data[start:stop]` as a little-endian word."""
    if 0 <= start <= min(stop, len(data)) - 8:
        return load_word_unchecked(data.ctypes.data + np.uintp(start))
    if 0 <= start <= stop and start <= len(data) - 8:
        mask = (np.uint64(1) << np.uint64(8 * (stop - start))) - np.uint64(1)
        return load_word_unchecked(data.ctypes.data + np.uintp(start)) & mask
    word = np.uint64(0)
    for offset in range(start, stop):
        word |= np.uint64(data[offset]) << np.uint64(8 * (offset - start))
    return word


@inline
def check_copy_bounds(source: ByteArray, start: int, out: OutByteArray, offset: int, size: int) -> None:
    if min(start, offset, size) < 0 or start + size > len(source) or offset + size > len(out):
        raise IndexError("a byte range is outside its buffer")


@inline
def copy_bytes(source: ByteArray, start: int, out: OutByteArray, offset: int, size: int) -> None:
    """Copies `size` bytes from `source[start:]` to `out[offset:]`."""
    check_copy_bounds(source, start, out, offset, size)
    memcpy(out.ctypes.data + np.uintp(offset), source.ctypes.data + np.uintp(start), size)


@intrinsic  # type: ignore[untyped-decorator]
def _copy_vector(typing_context: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = ir.VectorType(ir.IntType(8), _SHORT_COPY_BYTES).as_pointer()
        target, source = (builder.inttoptr(address, pointer) for address in arguments)
        builder.store(builder.load(source, align=1), target, align=1)
        return context.get_dummy_value()

    return types.void(types.uintp, types.uintp), generate


@inline
def append_bytes(source: ByteArray, start: int, out: OutByteArray, offset: int, size: int) -> None:
    """Like `copy_bytes`, for filling `out` in order: to avoid calling memcpy, it may overwrite the following bytes."""
    if (
        0 <= size <= _SHORT_COPY_BYTES
        and 0 <= start <= len(source) - _SHORT_COPY_BYTES
        and 0 <= offset <= len(out) - _SHORT_COPY_BYTES
    ):
        _copy_vector(out.ctypes.data + np.uintp(offset), source.ctypes.data + np.uintp(start))
    else:
        copy_bytes(source, start, out, offset, size)


@kernel
def is_contiguous_range(indices: Int64Array) -> bool:
    """Whether each index is its predecessor plus one."""
    for start in range(0, len(indices), 256):  # The inner loop has no early exit, so that it is vectorized.
        chunk, first, difference = indices[start : start + 256], indices[0] + start, 0
        for i in range(len(chunk)):
            difference |= chunk[i] ^ (first + i)
        if difference:
            return False
    return True


@kernel
def compute_min_max(values: Int64Array) -> tuple[int, int]:
    minimum = maximum = values[0]
    for i in range(len(values)):
        minimum, maximum = min(minimum, values[i]), max(maximum, values[i])
    return minimum, maximum


@kernel
def are_ranges_adjacent(starts: Int64Array, counts: Int64Array) -> bool:
    """Whether each range starts where the previous one ends."""
    for i in range(1, len(starts)):  # noqa: SIM110
        if starts[i] != starts[i - 1] + counts[i - 1]:
            return False
    return True


@kernel
def _copy_ranges(out: OutByteArray, source: ByteArray, starts: Int64Array, counts: Int64Array, row_bytes: int) -> None:
    offset = i = 0
    while i < len(starts):
        start, count = starts[i], counts[i]
        i += 1
        while i < len(starts) and starts[i] == start + count and min(count, counts[i]) >= 0:
            count, i = count + counts[i], i + 1
        append_bytes(source, start * row_bytes, out, offset, count * row_bytes)
        offset += count * row_bytes


def copy_ranges(source: Array, starts: Int64Array, counts: Int64Array) -> Array:
    """Returns the concatenation of `source[start : start + count]` for each range."""
    shape = (int(counts.sum()), *source.shape[1:])
    out = allocate_bytes(math.prod(shape) * source.itemsize).view(source.dtype).reshape(shape)
    if out.size:
        starts, counts = np.ascontiguousarray(starts), np.ascontiguousarray(counts)
        _copy_ranges(as_bytes(out), as_bytes(source), starts, counts, out.nbytes // len(out))
    return out
