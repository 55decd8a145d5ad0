"""Encodes blocks as frames: a header, and the buffers that go on the wire."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feedline._wire.frames import align_size, allocate_aligned, decode_frame, split_buffers
from feedline._wire.values import Element
from feedline.schema import Array, Schema
from feedline.v1 import service_pb2 as pb
from feedline_server.columnar.block import Block
from feedline_server.columnar.column_group_buffer import ColumnGroupBuffer
from feedline_server.columnar.column_map import GroupedColumns
from feedline_server.columnar.columns import ListColumn
from feedline_server.columnar.gather_buffer import GatherBuffer, has_resident_source
from feedline_server.columnar.lazy_buffer import LazyArray, LazyBuffer
from feedline_server.common.settings import KIB
from feedline_server.kernels.jit import ByteArray
from feedline_server.kernels.memory import MIN_GIL_RELEASE_BYTES, as_bytes, copy_into

#: Downcasting does not pay for a buffer with fewer integers, or for a frame with more columns.
_MIN_DOWNCAST_LENGTH, _MAX_DOWNCAST_COLUMNS = 1024, 512
#: A lazy buffer with smaller views is cheaper to copy on a worker thread than to send view by view.
_MIN_VIEW_BYTES = 16 * KIB
_MIN_RESIDENT_FRACTION = 0.94

type FrameBuffer = ByteArray | LazyBuffer


class EncodingOptions(NamedTuple):
    """The frame encodings that a reader can decode, and the frame size that suits its transport."""

    #: Allows downcast integers and unstacked sparse batches.
    compact: bool = False
    nul_terminated_strings: bool = False
    #: The target size of a frame, as a multiple of --block-bytes.
    frame_scale: int = 1


class Frame(NamedTuple):
    """Whole elements in their wire format."""

    header: pb.Frame
    #: An item is one of the header's buffers, or several of them with their padding.
    buffers: list[FrameBuffer]
    #: The total size of the buffers before downcasting.
    nbytes: int
    #: Whether the reader requested compact frames.
    compact: bool = False

    @property
    def element_count(self) -> int:
        return self.header.elements

    @property
    def buffer_sizes(self) -> list[int]:
        return [buffer.nbytes for buffer in self.buffers]

    @property
    def is_resident(self) -> bool:
        """Whether the buffers mostly reference cached arrays, so that a larger frame would allocate no more."""
        resident_bytes = sum(buffer.nbytes for buffer in self.buffers if has_resident_source(buffer))
        return resident_bytes > _MIN_RESIDENT_FRACTION * self.nbytes

    def write_into(self, out: ByteArray) -> None:
        """Copies each buffer to its aligned offset in `out`, unless it is there already."""
        for buffer, target in zip(self.buffers, split_buffers(out, self.buffer_sizes), strict=True):
            if isinstance(buffer, LazyBuffer):
                buffer.write_into(target)
            elif len(buffer) < MIN_GIL_RELEASE_BYTES or buffer.ctypes.data != target.ctypes.data:
                copy_into(buffer, target, 0)

    def decode_elements(self, schema: Schema) -> Iterator[Element]:
        """Returns the elements as a client would decode them, in newly allocated memory."""
        self.write_into(data := allocate_aligned(sum(map(align_size, self.buffer_sizes))))
        return decode_frame(schema, self.header, data)

    def materialize_fragmented_buffers(self) -> None:
        """Copies the lazy buffers that consist of small views, since sending has a fixed cost for each view."""
        for index, buffer in enumerate(self.buffers):
            if isinstance(buffer, LazyBuffer) and buffer.mean_view_bytes < _MIN_VIEW_BYTES:
                self.buffers[index] = as_bytes(buffer.materialize())

    def detach_buffers(self, memory: ByteArray, keep_placed: bool) -> None:
        """Replaces the buffers that overlap `memory` with copies.

        With `keep_placed`, a buffer that is already where `write_into(memory)` would put it is replaced with a new
        view of `memory` instead.
        """
        targets = split_buffers(memory, self.buffer_sizes) if keep_placed else [None] * len(self.buffers)
        for index, (buffer, target) in enumerate(zip(self.buffers, targets, strict=True)):
            if isinstance(buffer, LazyBuffer):
                if any(np.may_share_memory(source, memory) for source in buffer.sources):
                    self.buffers[index] = as_bytes(buffer.materialize())
            elif target is not None and buffer.ctypes.data == target.ctypes.data:
                self.buffers[index] = target
            elif np.may_share_memory(buffer, memory):
                self.buffers[index] = buffer.copy()


def encode_frame(block: Block, schema: Schema, cursor: bytes, compact: bool) -> Frame:
    """Returns a frame with one element for each row of `block`. `cursor` is the state for its header."""
    columns, schema = block.columns, schema if block.row_count else {}
    unstacked_sparse_columns = [
        name
        for name, column_type in schema.items()
        if column_type.layout == "sparse" and isinstance(columns[name], ListColumn)
    ]
    header = pb.Frame(elements=block.row_count, cursor=cursor, rows_apart=unstacked_sparse_columns)
    may_downcast = compact and len(schema) <= _MAX_DOWNCAST_COLUMNS
    if isinstance(columns, GroupedColumns) and block.row_count and not may_downcast:
        group_buffer = ColumnGroupBuffer(columns, schema)
        header.buffers.extend(group_buffer.sizes.tolist())
        return Frame(header, [group_buffer], int(group_buffer.sizes.sum()), compact)
    arrays = [array for name in schema for array in columns[name].get_lazy_buffers()]
    encoded = [(may_downcast and _downcast_integers(array)) or (0, _to_frame_buffer(array)) for array in arrays]
    header.buffers.extend([buffer.nbytes for _, buffer in encoded])
    header.widths.extend(widths if any(widths := [width for width, _ in encoded]) else ())
    return Frame(header, [buffer for _, buffer in encoded], sum(array.nbytes for array in arrays), compact)


def _to_frame_buffer(array: Array | LazyBuffer) -> FrameBuffer:
    return array if isinstance(array, LazyBuffer) else as_bytes(array)


def _downcast_integers(array: Array | LazyBuffer) -> tuple[int, ByteArray] | None:
    """Returns the smallest byte width that holds every integer, and the integers in it. None if it saves nothing.

    Token ids, labels, lengths and coordinates are mostly zero bytes, and the socket is their most expensive stage.
    A sample selects the width to try, and the pass that downcasts also reports whether that width was sufficient.
    """
    if not isinstance(array, np.ndarray | LazyArray):
        return None
    item_size = array.dtype.itemsize
    if array.dtype.kind not in "iu" or item_size == 1 or array.nbytes < _MIN_DOWNCAST_LENGTH * item_size:
        return None
    lazy_array = array if isinstance(array, LazyArray) else GatherBuffer.from_array(array[None])
    sample = lazy_array.sample_values().view(f"u{item_size}")
    used_bits = int(sample[:: len(sample) // 64 + 1].max())
    while (width := next(width for width in (1, 2, 4, 8) if not used_bits >> 8 * width)) < item_size:
        out = np.empty(array.nbytes // item_size * width, np.uint8)
        used_bits = lazy_array.write_downcast(width, out)
        if not used_bits >> 8 * width:
            return width, out
    return None
