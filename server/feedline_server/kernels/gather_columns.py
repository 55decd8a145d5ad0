"""Kernels that copy a column group's rows out of its chunks, which they access by address.

A row id is `chunk index << ROW_BITS | row index within the chunk`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from feedline_server.kernels.gather import CACHE_LINE_BYTES, COPY_STREAM_COUNT, copy_memory
from feedline_server.kernels.jit import Int64Array, OutByteArray, UInt64, UInt64Array, inline, kernel
from feedline_server.kernels.memory import load_word_unchecked

ROW_BITS = 40
_ROW_MASK = (1 << ROW_BITS) - 1
#: If runs of consecutive rows are shorter than this on average, the rows are copied one by one.
_MIN_MEAN_RUN_ROWS = 16
#: A span is prefetched if it has at most this many rows per requested row, and if it fits in the CPU cache.
_MAX_SPAN_SPARSITY = 8
_MAX_SPAN_ROWS = 1 << 17


@intrinsic  # type: ignore[untyped-decorator]
def _copy_scalar(typing_context: Any, target: Any, source: Any, prototype: Any) -> Any:
    """Copies one integer that has the type of `prototype`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = ir.IntType(prototype.bitwidth).as_pointer()
        target, source = (builder.inttoptr(address, pointer) for address in arguments[:2])
        builder.store(builder.load(source, align=1), target, align=1)
        return context.get_dummy_value()

    return types.void(types.uintp, types.uintp, prototype), generate


@intrinsic  # type: ignore[untyped-decorator]
def _touch_address(typing_context: Any, address: Any) -> Any:
    """Loads and discards a byte. Some CPUs drop prefetch hints, and the compiler does not remove an atomic load."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.load_atomic(builder.inttoptr(arguments[0], ir.IntType(8).as_pointer()), "monotonic", 1)
        return context.get_dummy_value()

    return types.void(types.uintp), generate


@inline
def _prefetch_range(address: UInt64, size: int) -> None:
    """Loads `size` bytes into the CPU cache, as interleaved streams."""
    stream_bytes = size // COPY_STREAM_COUNT
    for offset in range(0, stream_bytes, CACHE_LINE_BYTES):
        for stream in range(COPY_STREAM_COUNT):
            _touch_address(address + np.uintp(offset + stream * stream_bytes))


@kernel
def find_runs(row_ids: Int64Array, chunk_row_counts: Int64Array) -> Int64Array:
    """Returns the offsets of the runs of consecutive row ids, or an empty array if the runs are short.

    Raises IndexError if a row does not exist.
    """
    offsets, count = np.empty(len(row_ids) // _MIN_MEAN_RUN_ROWS + 2, np.int64), 0
    for i in range(len(row_ids)):
        if row_ids[i] < 0 or row_ids[i] & _ROW_MASK >= chunk_row_counts[row_ids[i] >> ROW_BITS]:
            raise IndexError("a row is outside its chunk")
        if count < len(offsets) and (i == 0 or row_ids[i] != row_ids[i - 1] + 1):
            offsets[count] = i
            count += 1
    if count == len(offsets):
        return offsets[:0]
    offsets[count] = len(row_ids)
    return offsets[: count + 1]


@kernel
def find_spans(row_ids: Int64Array, chunk_count: int) -> Int64Array:
    """Returns flat triples (index of first use, minimum row id, maximum row id) for the densely read chunks.

    Prefetching such a span sequentially, just before its first use, is faster than missing on each cache line.
    """
    spans, order, count = np.zeros((chunk_count, 4), np.int64), np.empty(chunk_count, np.int64), 0
    for i, row_id in enumerate(row_ids):
        chunk = row_id >> ROW_BITS
        if not spans[chunk, 3]:  # The fourth field counts the requested rows.
            spans[chunk, 0], spans[chunk, 1], order[count], count = i, row_id, chunk, count + 1
        spans[chunk, 1], spans[chunk, 2] = min(spans[chunk, 1], row_id), max(spans[chunk, 2], row_id)
        spans[chunk, 3] += 1
    spans = spans[order[:count]]
    is_dense = spans[:, 2] - spans[:, 1] < np.minimum(_MAX_SPAN_SPARSITY * spans[:, 3], _MAX_SPAN_ROWS)
    return spans[is_dense, :3].copy().ravel()


@inline
def _get_row_address(chunk_table: UInt64, row_id: int, item_size: int) -> UInt64:
    """`chunk_table` points to one column's address in each chunk."""
    chunk_address = load_word_unchecked(chunk_table + np.uintp(8 * (row_id >> ROW_BITS)))
    return chunk_address + np.uintp((row_id & _ROW_MASK) * item_size)


@inline
def _gather_scalars(
    chunk_table: UInt64, row_ids: Int64Array, spans: Int64Array, target: UInt64, item_size: int, prototype: Any
) -> None:
    start = 0
    for span in range(0, len(spans) + 1, 3):
        stop = spans[span] if span < len(spans) else len(row_ids)
        for i, row_id in enumerate(row_ids[start:stop], start):
            _copy_scalar(target + np.uintp(i * item_size), _get_row_address(chunk_table, row_id, item_size), prototype)
        if span < len(spans):
            span_bytes = (spans[span + 2] - spans[span + 1] + 1) * item_size
            _prefetch_range(_get_row_address(chunk_table, spans[span + 1], item_size), span_bytes)
        start = stop


@kernel
def gather_columns(
    addresses: UInt64Array,
    item_sizes: Int64Array,
    row_ids: Int64Array,
    runs: Int64Array,
    spans: Int64Array,
    members: Int64Array,
    out_offsets: Int64Array,
    out: OutByteArray,
) -> None:
    """Writes the rows of column `members[i]` at `out_offsets[i]`.

    `addresses` is a flat [member, chunk] table. `runs` and `spans` are from `find_runs` and `find_spans` on `row_ids`.
    """
    for i, member in enumerate(members):
        item_size, offset = item_sizes[member], out_offsets[i]
        if member < 0 or offset < 0 or offset + len(row_ids) * item_size > len(out):
            raise IndexError("a column is outside its buffer")
        chunk_table = addresses.ctypes.data + np.uintp(8 * member * (len(addresses) // len(item_sizes)))
        target = out.ctypes.data + np.uintp(offset)
        if len(runs):
            for run in range(len(runs) - 1):
                first, size = runs[run], (runs[run + 1] - runs[run]) * item_size
                source = _get_row_address(chunk_table, row_ids[first], item_size)
                copy_memory(target + np.uintp(first * item_size), source, size, len(out), source)
        elif item_size == 8:
            _gather_scalars(chunk_table, row_ids, spans, target, 8, np.uint64(0))
        elif item_size == 4:
            _gather_scalars(chunk_table, row_ids, spans, target, 4, np.uint32(0))
        elif item_size == 2:
            _gather_scalars(chunk_table, row_ids, spans, target, 2, np.uint16(0))
        else:
            _gather_scalars(chunk_table, row_ids, spans, target, 1, np.uint8(0))
