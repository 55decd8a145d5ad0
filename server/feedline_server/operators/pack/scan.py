"""The scans of pack's two modes: concatenate and split documents, or pack whole documents by best fit."""

import heapq
from collections.abc import Callable

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import InvalidArgumentError
from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.columnar.columns import NumericColumn
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import pack_state, unpack_state
from feedline_server.execution.input_reader import InputReader
from feedline_server.execution.scan import Scan
from feedline_server.execution.window_scan import WindowScan
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, kernel
from feedline_server.kernels.memory import as_bytes, copy_bytes
from feedline_server.operators.pack.counts import PackCounts, PackInput
from feedline_server.operators.pack.packer import Packer, Segments
from feedline_server.plan.source_groups import get_group_indices
from feedline_server.runtime.metrics import record_skipped


class SplitScan(Scan):
    """State: the document in which the next pack begins, its consumed tokens, the input's state and the counts."""

    def __init__(self, packer: Packer, source: PackInput, context: ExecutionContext, epoch: int, state: bytes) -> None:
        self._packer, self._pack_length, self._source, self._state = packer, packer.spec.length, source, state
        (row, self._consumed_tokens), (input_state,) = unpack_state(state, 2, 1)
        self._reader = InputReader(source.node, context, epoch, row, input_state)
        self._counts = PackCounts.from_scan_state(state)
        #: Whether an earlier pack has the beginning of the first buffered document.
        self._is_continued = self._consumed_tokens > 0
        # The buffer of tokens that do not fill a pack yet.
        self._lengths: list[Int64Array] = []
        self._values: list[list[NumericColumn]] = []
        self._documents: list[Block] = []
        self._groups: list[Int64Array] = []
        self._buffered_tokens = 0

    def save_state(self) -> bytes:
        return self._state

    def read_block(self) -> Block | None:
        row, input_state = self._reader.position, self._reader.cursor.save_state()
        block = self._reader.read_block()
        if block is None:
            return self._flush_remainder(row, input_state)
        if not block.row_count:
            return EMPTY_BLOCK
        lengths, values = self._packer.flatten_documents(block, row)
        documents = self._packer.select_document_columns(block, self._source.is_traced)
        groups = get_group_indices(block) if len(self._source.keys) > 1 else None
        offsets, start, self._consumed_tokens = lengths_to_offsets(lengths), self._consumed_tokens, 0
        self._buffer_tokens(
            np.diff(np.maximum(offsets, start)),
            [column.slice(start, len(column)) for column in values],
            documents,
            groups,
        )
        if self._buffered_tokens < self._pack_length:
            return EMPTY_BLOCK
        # The buffer held less than a pack before, so the last full pack ends within this block.
        stop = int(offsets[-1]) - self._buffered_tokens % self._pack_length
        document = int(np.searchsorted(offsets, stop, side="right")) - 1
        self._values[-1] = [column.slice(start, stop) for column in values]
        packs = self._flush_buffer(row + document, stop - int(offsets[document]), input_state)
        self._buffer_tokens(
            np.diff(np.maximum(offsets[document:], stop)),
            [column.slice(stop, len(column)) for column in values],
            documents and documents.slice(document, documents.row_count),
            None if groups is None else groups[document:],
        )
        return packs

    def _flush_remainder(self, row: int, input_state: bytes) -> Block | None:
        if not self._buffered_tokens or self._packer.spec.drop_remainder:
            return None
        self._values.append([NumericColumn(pad[self._buffered_tokens :]) for pad in self._packer.allocate_packs(1)])
        return self._flush_buffer(row, 0, input_state)

    def _buffer_tokens(
        self, lengths: Int64Array, values: list[NumericColumn], documents: Block | None, groups: Int64Array | None
    ) -> None:
        if token_count := len(values[0]):
            has_tokens = lengths > 0
            self._lengths.append(lengths[has_tokens])
            self._values.append(values)
            self._buffered_tokens += token_count
            if documents is not None:
                self._documents.append(documents.take(np.flatnonzero(has_tokens)))
            if groups is not None:
                self._groups.append(groups[has_tokens])

    def _flush_buffer(self, next_row: int, consumed_tokens: int, input_state: bytes) -> Block:
        """Returns the buffered packs. The arguments are the state after them."""
        pack_length, source = self._pack_length, self._source
        values = [NumericColumn.concat(chunks).reshape(-1, pack_length) for chunks in zip(*self._values, strict=True)]
        token_count = min(self._buffered_tokens, len(values[0]) * pack_length)
        lengths = np.concatenate(self._lengths)
        ends = lengths.cumsum()
        last = int(ends.searchsorted(token_count))
        if len(source.keys) == 1:
            self._counts.add_counts(source.keys[0], last + 1 - self._is_continued, token_count)
        else:
            lengths[last] -= int(ends[last]) - token_count
            groups = np.concatenate(self._groups)[: last + 1] if self._groups else None
            self._counts.add_segments(source.keys, groups, lengths[: last + 1], slice(int(self._is_continued), None))
        documents = concat_blocks(self._documents) if self._documents else None
        self._state = pack_state([next_row, consumed_tokens], [input_state, self._counts.save_state()])
        self._lengths, self._values, self._documents, self._groups, self._buffered_tokens = [], [], [], [], 0
        self._is_continued = consumed_tokens > 0

        inner_ends = ends[:last][ends[:last] % pack_length > 0]
        offsets = np.sort(
            np.concatenate([np.arange(0, token_count, pack_length), inner_ends, [token_count]]), kind="stable"
        )
        segments = Segments(offsets[:-1], np.diff(offsets), None)
        if documents is not None:
            segments = segments._replace(documents=documents.take(ends.searchsorted(segments.starts, "right")))
        return self._packer.build_block(values, segments)


class BestFitScan(WindowScan):
    """Packs are ordered by their first document, and the documents in a pack keep their input order.

    State: a WindowScan's, with the counts as one more nested state.
    """

    def __init__(
        self,
        packer: Packer,
        source: PackInput,
        context: ExecutionContext,
        epoch: int,
        state: bytes,
        report_dropped: Callable[[int], None],
    ) -> None:
        """`report_dropped` receives the number of documents that on_overlong has dropped in this pass."""
        super().__init__(source.node, packer.spec.window, context, epoch, state)
        self._packer, self._pack_length, self._source = packer, packer.spec.length, source
        self._counts, self._report_dropped = PackCounts.from_scan_state(state), report_dropped
        self._counts_suffix = pack_state(parts=[self._counts.save_state()])
        report_dropped(self._counts.dropped_count)

    def save_state(self) -> bytes:
        return super().save_state() + self._counts_suffix  # Concatenating messages concatenates their fields.

    def arrange_windows(self, blocks: list[Block], start: int) -> Block:
        block = concat_blocks(blocks)
        document_lengths, values = self._packer.flatten_documents(block, start)
        rows, source_starts, lengths = self._split_into_segments(document_lengths, start)
        documents = self._packer.select_document_columns(block, self._source.is_traced)
        groups = get_group_indices(block)[rows] if len(self._source.keys) > 1 else None
        self._update_counts(document_lengths, groups, rows, lengths)
        if not len(rows):
            return EMPTY_BLOCK
        windows = rows // self.window_size
        starts = _assign_best_fit(np.lexsort((-lengths, windows)), lengths, windows, self._pack_length)
        order = np.argsort(starts)
        source_starts, starts, lengths = source_starts[order], starts[order], lengths[order]
        packs = self._packer.allocate_packs(int(starts[-1]) // self._pack_length + 1)
        for column, out in zip(values, packs, strict=True):
            _copy_segments(as_bytes(column.values), source_starts, starts, lengths, out.itemsize, as_bytes(out))
        documents = documents and documents.take(rows[order])
        return self._packer.build_block(
            [NumericColumn(out.reshape(-1, self._pack_length)) for out in packs], Segments(starts, lengths, documents)
        )

    def _update_counts(
        self, document_lengths: Int64Array, groups: Int64Array | None, rows: Int64Array, lengths: Int64Array
    ) -> None:
        """`groups`, `rows` and `lengths` have one entry for each segment."""
        counts, first_segments = self._counts, np.flatnonzero(np.diff(rows, prepend=-1))
        if len(rows):
            counts.add_segments(self._source.keys, groups, lengths, first_segments)
        if dropped_count := int(np.count_nonzero(document_lengths)) - len(first_segments):
            counts.dropped_count += dropped_count
            record_skipped(dropped_count)
            self._report_dropped(counts.dropped_count)
        self._counts_suffix = pack_state(parts=[counts.save_state()])

    def _split_into_segments(self, lengths: Int64Array, start: int) -> tuple[Int64Array, Int64Array, Int64Array]:
        """Returns the row, first token and length of each segment, after applying on_overlong."""
        pack_length, on_overlong = self._pack_length, self._packer.spec.on_overlong
        if on_overlong == "error":
            for row in np.flatnonzero(lengths > pack_length)[:1]:
                raise InvalidArgumentError(
                    f"row {start + row:,} has {lengths[row]:,} tokens, and best_fit keeps a document within one pack "
                    f"of {pack_length:,}; give on_overlong='truncate', 'split' or 'drop'"
                )
        segment_counts = -(-lengths // pack_length)
        if on_overlong == "truncate":
            segment_counts = np.minimum(segment_counts, 1)
        elif on_overlong == "drop":
            segment_counts = segment_counts * (segment_counts == 1)
        rows = np.repeat(np.arange(len(lengths)), segment_counts)
        offsets = (np.arange(len(rows)) - lengths_to_offsets(segment_counts)[rows]) * pack_length
        return rows, lengths_to_offsets(lengths)[rows] + offsets, np.minimum(lengths[rows] - offsets, pack_length)


@kernel
def _assign_best_fit(order: Int64Array, lengths: Int64Array, windows: Int64Array, pack_length: int) -> Int64Array:
    """Returns each segment's offset in the flat packs. `order` is longest first in each window.

    Lengths only decrease, so a pack that fits one segment also fits the next. Two heaps have the keys
    `free_tokens * count + pack`: the packs that fit, fullest and then oldest first, and the others, negated.
    """
    count = len(lengths)
    packs = np.empty(count, np.int64)
    fitting, too_full = [0][:0], [0][:0]
    pack_count, window = 0, -1
    for segment in order:
        if windows[segment] != window:
            window = windows[segment]
            fitting.clear()
            too_full.clear()
        while too_full and -too_full[0] // count >= lengths[segment]:
            heapq.heappush(fitting, -heapq.heappop(too_full))
        key = heapq.heappop(fitting) if fitting else pack_length * count + pack_count
        packs[segment] = key % count
        pack_count = max(pack_count, key % count + 1)
        heapq.heappush(too_full, lengths[segment] * count - key)

    starts, pack_ends = np.empty(count, np.int64), np.full(pack_count, -1)
    next_pack = 0
    for segment in range(count):
        if pack_ends[packs[segment]] < 0:
            pack_ends[packs[segment]] = next_pack * pack_length
            next_pack += 1
        starts[segment] = pack_ends[packs[segment]]
        pack_ends[packs[segment]] += lengths[segment]
    return starts


@kernel
def _copy_segments(
    source: ByteArray,
    source_starts: Int64Array,
    starts: Int64Array,
    lengths: Int64Array,
    item_size: int,
    out: OutByteArray,
) -> None:
    for i in range(len(starts)):
        copy_bytes(source, source_starts[i] * item_size, out, starts[i] * item_size, lengths[i] * item_size)
