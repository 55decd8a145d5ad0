"""Kernels that gather rows: unchanged, with non-temporal stores, or downcast to narrower integers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from feedline.schema import Array
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, UInt64, inline, kernel
from feedline_server.kernels.memory import check_copy_bounds, memcpy, prefetch, prefetch_address

CACHE_LINE_BYTES = 64
#: A core prefetches several address streams at once, so a long row is copied faster as this many interleaved parts.
COPY_STREAM_COUNT = 8
_MIN_INTERLEAVED_BYTES = 128 << 10
#: An output this large bypasses the CPU cache, since it would evict everything else before anyone reads it.
_MIN_NON_TEMPORAL_OUTPUT_BYTES = 8 << 20
_MIN_NON_TEMPORAL_ROW_BYTES = 1 << 10
_PREFETCH_ROWS = 32
_PAGE_BYTES = 4 << 10
_STREAM_PAGE_OFFSET = _PAGE_BYTES // COPY_STREAM_COUNT


@intrinsic  # type: ignore[untyped-decorator]
def _copy_line_non_temporal(typing_context: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = ir.VectorType(ir.IntType(64), 8).as_pointer()
        target, source = (builder.inttoptr(address, pointer) for address in arguments)
        store = builder.store(builder.load(source, align=1), target, align=CACHE_LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.void(types.uintp, types.uintp), generate


@inline
def copy_memory(target: UInt64, source: UInt64, size: int, output_bytes: int, next_source: UInt64) -> None:
    """Copies `size` bytes between addresses that the caller has checked, into an output of `output_bytes`.

    A non-temporal copy of one stream also prefetches as many bytes at `next_source`, because the CPU cannot predict
    the next row. Acquiring the GIL afterwards makes the non-temporal stores visible to other threads.
    """
    head = -int(np.intp(target)) % CACHE_LINE_BYTES
    if output_bytes < _MIN_NON_TEMPORAL_OUTPUT_BYTES or (
        size < _MIN_NON_TEMPORAL_ROW_BYTES and (head or size % CACHE_LINE_BYTES)
    ):
        memcpy(target, source, size)
        return
    stream_count = COPY_STREAM_COUNT if size >= _MIN_INTERLEAVED_BYTES else 1
    stream_bytes = (size - head) // (stream_count * CACHE_LINE_BYTES) * CACHE_LINE_BYTES
    if stream_count > 1:
        # Streams that are a multiple of 4 KiB apart compete for the same cache sets, which is three times as slow.
        stream_bytes -= (stream_bytes - _STREAM_PAGE_OFFSET) % _PAGE_BYTES
    tail = head + stream_count * stream_bytes
    if head:
        memcpy(target, source, head)
    if tail < size:
        memcpy(target + np.uintp(tail), source + np.uintp(tail), size - tail)
    if stream_count == 1:
        for line in range(head, tail, CACHE_LINE_BYTES):
            prefetch_address(next_source + np.uintp(line))
            _copy_line_non_temporal(target + np.uintp(line), source + np.uintp(line))
        return
    for line in range(head, head + stream_bytes, CACHE_LINE_BYTES):
        for stream in range(COPY_STREAM_COUNT):
            offset = np.uintp(line + stream * stream_bytes)
            _copy_line_non_temporal(target + offset, source + offset)


@kernel
def gather_rows(
    source: ByteArray, indices: Int64Array, out_indices: Int64Array, row_bytes: int, out: OutByteArray
) -> None:
    """`out[out_indices] = source[indices]`. If `out_indices` is empty, the rows are written consecutively."""
    for i in range(len(indices)):
        if i + _PREFETCH_ROWS < len(indices):
            prefetch(source, indices[i + _PREFETCH_ROWS] * row_bytes)
            prefetch(source, (indices[i + _PREFETCH_ROWS] + 1) * row_bytes - 1)
        start, offset = indices[i] * row_bytes, (out_indices[i] if len(out_indices) else i) * row_bytes
        check_copy_bounds(source, start, out, offset, row_bytes)
        out_address, source_address = out.ctypes.data + np.uintp(offset), source.ctypes.data + np.uintp(start)
        if (
            row_bytes == CACHE_LINE_BYTES
            and not out_address % np.uintp(CACHE_LINE_BYTES)
            and len(out) >= _MIN_NON_TEMPORAL_OUTPUT_BYTES
        ):
            _copy_line_non_temporal(out_address, source_address)
        else:
            next_address = source.ctypes.data + np.uintp(indices[min(i + 1, len(indices) - 1)] * row_bytes)
            copy_memory(out_address, source_address, row_bytes, len(out), next_address)


@inline
def _downcast_rows(source: Array, indices: Int64Array, out_indices: Int64Array, row_length: int, out: Array) -> UInt64:
    bits = source.dtype.type(0)
    for i in range(len(indices)):
        source_row, out_row = source[indices[i] * row_length :], out[out_indices[i] * row_length :]
        if len(source_row) < row_length or len(out_row) < row_length:  # This check lets the loop be vectorized.
            raise IndexError("a row is outside its buffer")
        for j in range(row_length):
            bits = source.dtype.type(bits | source_row[j])
            out_row[j] = source_row[j]
    return np.uint64(bits)


@kernel
def gather_downcast(
    source: ByteArray,
    indices: Int64Array,
    out_indices: Int64Array,
    row_length: int,
    item_size: int,
    out_item_size: int,
    out: OutByteArray,
) -> UInt64:
    """Like `gather_rows`, but truncates each integer to `out_item_size` bytes. Returns the OR of the originals."""
    if item_size == 2:
        return _downcast_rows(source.view(np.uint16), indices, out_indices, row_length, out)
    if item_size == 4 and out_item_size == 1:
        return _downcast_rows(source.view(np.uint32), indices, out_indices, row_length, out)
    if item_size == 4:
        return _downcast_rows(source.view(np.uint32), indices, out_indices, row_length, out.view(np.uint16))
    if out_item_size == 1:
        return _downcast_rows(source.view(np.uint64), indices, out_indices, row_length, out)
    if out_item_size == 2:
        return _downcast_rows(source.view(np.uint64), indices, out_indices, row_length, out.view(np.uint16))
    return _downcast_rows(source.view(np.uint64), indices, out_indices, row_length, out.view(np.uint32))
