"""One scan for all the ranks that read a sequential graph on this server.

No rank waits for a slower one. A producer buffers its latest chunks, up to a size. A rank that falls behind the buffer
starts another producer from its own state, and abandons that one when it has caught up.
"""

import dataclasses
import weakref
from bisect import bisect_right
from collections import deque

from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.operator import Operator
from feedline_server.execution.rank_group import RankGroup
from feedline_server.execution.scan import Scan, ScanChunk, ScanFactory
from feedline_server.runtime.metrics import SHARING_LABEL
from feedline_server.runtime.scheduler import TaskLock
from feedline_server.runtime.task_context import TaskCancelledError, get_context

#: How far apart ranks may be and still share a producer, in units of --block-bytes.
_BUFFERED_BLOCKS = 64
_CHUNK_OVERHEAD_BYTES = 1024


def open_shared_reader(
    group: RankGroup, node: Operator, create_scan: ScanFactory, context: ExecutionContext, epoch: int
) -> SharedScanReader:
    with group.lock:
        _evict_passes(group, context)
        shared_pass = group.passes.setdefault((node, epoch, context.tracks_origins), _SharedPass())
        shared_pass.open_count += 1
        return SharedScanReader(shared_pass, create_scan, context, epoch)


def _evict_passes(group: RankGroup, context: ExecutionContext) -> None:
    """A finished pass without readers is kept for the ranks that have not reached it, within the buffer's capacity."""
    capacity = free_bytes = _get_buffer_capacity(context)
    for key, shared_pass in reversed([*group.passes.items()]):
        if not shared_pass.readers:
            producer = shared_pass.finished_producer
            free_bytes -= max(producer.nbytes if producer else 0, capacity // 256, 1)
            if free_bytes < 0 or shared_pass.open_count >= context.world_size or not producer:
                del group.passes[key]


def _get_buffer_capacity(context: ExecutionContext) -> int:
    return _BUFFERED_BLOCKS * context.environment.settings.block_bytes


class _SharedPass:
    """The readers of one node in one epoch."""

    def __init__(self) -> None:
        # Waiting for it is charged to no node, since the holder's stream is charged for the work.
        self.lock = TaskLock(SHARING_LABEL)
        self.readers: weakref.WeakValueDictionary[int, SharedScanReader] = weakref.WeakValueDictionary()
        self.open_count = 0
        #: Any other producer exists only while a reader references it.
        self.finished_producer: _Producer | None = None


class _Producer:
    def __init__(self, scan: Scan, start: int, index: int) -> None:
        self._scan: Scan | None = scan
        self.position = scan.position
        #: The buffered chunks, each with its size.
        self._chunks: deque[tuple[ScanChunk, int]] = deque()
        self.nbytes = 0
        #: The lowest row that it can still return, and the highest that has been requested.
        self.min_index, self.max_requested_index = start, index

    def find_chunk(self, index: int) -> ScanChunk | None:
        """Returns the buffered chunk that contains row `index`, or the last chunk if the scan ends before it."""
        chunk_index = bisect_right(self._chunks, index, key=lambda entry: entry[0].stop)
        if chunk_index < len(self._chunks):
            return self._chunks[chunk_index][0]
        return self._chunks[-1][0] if self._chunks and self._chunks[-1][0].is_last else None

    def produce_chunk(self, index: int) -> ScanChunk:
        self.max_requested_index = max(self.max_requested_index, index)
        min_index, self.min_index = self.min_index, 2**64  # If the scan raises, no reader can use this producer again.
        assert self._scan is not None
        # After the first chunk it never seeks: the rows that one rank skips belong to another.
        chunk = self._scan.read_chunk(self.position if self._chunks else index)
        self._scan, self.position = None if chunk.is_last else self._scan, chunk.stop
        self.min_index = min_index if self._chunks else chunk.start
        if chunk.block.row_count or chunk.is_last:
            self._chunks.append((chunk, nbytes := chunk.block.nbytes + _CHUNK_OVERHEAD_BYTES))
            self.nbytes += nbytes
        return chunk

    def trim_buffer(self, min_needed_index: int, capacity: int) -> None:
        """Drops the chunks before row `min_needed_index`, and further ones until the rest fit in `capacity`."""
        while len(self._chunks) > 2 and (self._chunks[0][0].stop <= min_needed_index or self.nbytes > capacity):
            chunk, nbytes = self._chunks.popleft()
            self.nbytes, self.min_index = self.nbytes - nbytes, chunk.stop


class SharedScanReader:
    def __init__(
        self, shared_pass: _SharedPass, create_scan: ScanFactory, context: ExecutionContext, epoch: int
    ) -> None:
        # The reference to `context` keeps its rank group alive, so that later ranks find it.
        self._pass, self._create_scan, self._context, self._epoch = shared_pass, create_scan, context, epoch
        self._producer: _Producer | None = None
        self._requested_index = 0
        shared_pass.readers[shared_pass.open_count] = self

    def read_chunk(self, previous_chunk: ScanChunk, index: int) -> ScanChunk:
        """Returns the chunk that contains row `index`, or an earlier one. `previous_chunk` is the last result."""
        with self._pass.lock:
            self._requested_index = index
            readers = [reader for reference in self._pass.readers.valuerefs() if (reader := reference())]
            while True:
                producer = self._producer = self._choose_producer(readers, previous_chunk, index)
                try:
                    chunk = producer.find_chunk(index) or producer.produce_chunk(index)
                    break
                except TaskCancelledError:
                    # A rank that has closed may have submitted the producer's read-ahead. This one needs a new scan.
                    get_context().group.raise_if_interrupted()
            if chunk.is_last:
                self._pass.finished_producer = producer
            # Until every rank uses this producer, a missing one may request any row.
            indices = [reader._requested_index for reader in readers if reader._producer is producer]
            min_needed_index = min(indices) if len(indices) >= self._context.world_size else 0
            producer.trim_buffer(min_needed_index, _get_buffer_capacity(self._context))
            return chunk

    def _choose_producer(self, readers: list[SharedScanReader], previous_chunk: ScanChunk, index: int) -> _Producer:
        """Returns the furthest producer that can return row `index` and is not behind this reader, or a new one."""
        start = previous_chunk.start
        candidates = [
            producer
            for producer in {self._pass.finished_producer, *(reader._producer for reader in readers)}
            if producer and producer.min_index <= index and producer.max_requested_index >= start
        ]
        if candidates:
            return max(candidates, key=lambda producer: (producer.position, id(producer)))
        private_context = dataclasses.replace(self._context, rank_group=None)
        return _Producer(self._create_scan(private_context, self._epoch, start, previous_chunk.state), start, index)
