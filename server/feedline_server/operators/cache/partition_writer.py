"""Computes and stores the chunks of one partition."""

import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import Column
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import time_slice
from feedline_server.execution.input_reader import InputReader
from feedline_server.operators.cache.chunks import Chunk, ChunkBuilder, ChunkId
from feedline_server.operators.cache.entry import CacheEntry
from feedline_server.operators.cache.records import encode_records
from feedline_server.operators.cache.storage import LEASE_TIMEOUT_SECONDS, Lease
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import Node
from feedline_server.runtime.scheduler import Task, io_pool

_RENEWAL_INTERVAL_SECONDS = LEASE_TIMEOUT_SECONDS / 4


class CacheInput(Protocol):
    """What a fill needs from a cache node. Nodes with the same key are interchangeable."""

    @property
    def label(self) -> str: ...

    def create_fill_context(self) -> ExecutionContext: ...

    def plan_partition(self, partition_index: int) -> Node[Any]:
        """Returns a node whose epoch 0 is the partition. It may block."""

    def get_stored_columns(self, block: Block) -> list[Column]: ...


class PartitionWriter:
    """Its caller's thread only waits. Each block is one task of the compute pool, so streams keep their share."""

    def __init__(self, entry: CacheEntry, source: CacheInput, lease: Lease) -> None:
        self._entry, self._source, self._lease = entry, source, lease
        self._context, self._renewal_time = source.create_fill_context(), time.monotonic()
        self._memory = self._context.environment.reserve_memory("the chunks that it is writing")
        #: Stores one chunk while the next is computed. Its result is that of `CacheEntry.store_chunk`.
        self._write_task: Task[bool] | None = None

    def write_chunks(self, first_chunk: ChunkId, should_continue: Callable[[], bool]) -> None:
        """Writes from `first_chunk` on, until the partition ends or reaches a chunk that need not be computed."""
        try:
            for chunks in self._compute_chunks(first_chunk):
                for chunk in chunks:
                    if self._write_task and not self._wait_for_task(self._write_task):
                        return
                    self._write_task = io_pool.submit(self._entry.store_chunk, chunk)
                task = self._write_task
                if not should_continue() or (task and task.done() and not task.result()):
                    return
        finally:
            if self._write_task:
                self._wait_for_task(self._write_task)

    def _compute_chunks(self, first_chunk: ChunkId) -> Iterator[list[Chunk]]:
        """Yields the chunks that each block of the input completes."""
        header = self._entry.find_previous_header(first_chunk)
        first_row, state = (header.first_row + header.row_count, header.next_state) if header else (0, b"")
        first_chunk = first_chunk._replace(chunk_index=header.chunk_index + 1 if header else 0)
        builder = ChunkBuilder(self._entry.key, first_chunk, first_row)
        skip_subscription, skipped_rows = self._context.skip_counter.subscribe(), dict(self._entry.index.skipped_rows)
        reader = self._run_compute_task(lambda: self._open_reader(first_chunk.partition_index, first_row, state))

        def read_block() -> list[Chunk]:
            block_state = reader.cursor.save_state()
            with time_slice():
                block = reader.read_block()
            skipped_rows.update(skip_subscription.take_updates())
            if block is None:
                return [builder.finish_chunk(None, skipped_rows)]
            if not block.row_count:
                return []
            self._memory.resize(3 * (builder.nbytes + block.nbytes))
            records = encode_records(self._source.get_stored_columns(block), block.row_count)
            return builder.add_records(records, block_state, skipped_rows)

        chunks: list[Chunk] = []
        while not (chunks and chunks[-1].header.is_last):
            yield (chunks := self._run_compute_task(read_block))

    def _open_reader(self, partition_index: int, first_row: int, state: bytes) -> InputReader:
        node = self._source.plan_partition(partition_index)
        for upstream in walk_upstream(node, stops_at_caches=True):
            upstream.prepare()
        return InputReader(node, self._context, 0, first_row, state, prefetch=True)

    def _run_compute_task[T](self, function: Callable[[], T]) -> T:
        return self._wait_for_task(self._context.environment.scheduler.compute.submit(function))

    def _wait_for_task[T](self, task: Task[T]) -> T:
        while True:
            is_done = task.wait(_RENEWAL_INTERVAL_SECONDS)
            if time.monotonic() > self._renewal_time + _RENEWAL_INTERVAL_SECONDS:
                self._lease.renew()
                self._renewal_time = time.monotonic()
            if is_done:
                return task.result()
