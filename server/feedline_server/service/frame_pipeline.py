"""Runs a frame producer's tasks on the compute pool, and returns their frames to the event loop in order."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator

from feedline_server.common.settings import MIB
from feedline_server.runtime.prefetch import OrderedPrefetcher
from feedline_server.service.transport.base import FrameTransport
from feedline_server.streaming.frame_producer import FrameProducer, FrameTask, NoTask
from feedline_server.wire.frame_encoder import Frame

#: The prefetched frames of a stream, in multiples of --block-bytes: normally, and if production limits the stream.
_PREFETCH_BLOCKS, _DEEP_PREFETCH_BLOCKS = 8, 24
_MIN_BLOCK_BYTES = 4 * MIB
#: If production limits a stream, this many tasks are queued beyond --threads, so that no thread waits for one.
_SPARE_TASKS = 3
#: One block of a scan can yield several frames, so sequential tasks have very unequal durations.
_SEQUENTIAL_TASKS = 4


async def produce_frames(producer: FrameProducer, *, transport: FrameTransport | None = None) -> AsyncGenerator[Frame]:
    """Yields the frames, staged for `transport`, including empty ones. The tasks run in the caller's task group."""
    pipeline = _FramePipeline(producer, transport)
    try:
        while frame := await pipeline.get_next_frame():
            yield frame
    finally:
        pipeline.close()


class _FramePipeline:
    def __init__(self, producer: FrameProducer, transport: FrameTransport | None) -> None:
        self._producer, self._transport = producer, transport
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        # There is one task until the size of a frame is known.
        self._tasks: OrderedPrefetcher[Frame] = producer.environment.create_prefetcher(max_tasks=1)
        self._has_ended = False

        settings, properties = producer.environment.settings, producer.properties
        is_production_bound = properties.compute_intensive or (transport is not None and transport.has_cheap_sends)
        indexed_task_count = settings.threads + (_SPARE_TASKS if is_production_bound else 0)
        self._max_tasks = indexed_task_count if properties.is_indexed else _SEQUENTIAL_TASKS
        block_count = _DEEP_PREFETCH_BLOCKS if is_production_bound else _PREFETCH_BLOCKS
        max_bytes = block_count * max(settings.block_bytes, _MIN_BLOCK_BYTES)
        self._max_bytes = min(max_bytes, self._tasks.max_bytes or max_bytes)

    @property
    def _size_factor(self) -> float:
        return self._transport.frame_size_factor if self._transport else 1

    async def get_next_frame(self) -> Frame | None:
        """Returns None at the end of the stream, and raises the exception of a task that failed."""
        if not self._tasks:
            self._submit_tasks()
        if not self._tasks:
            assert self._has_ended, "the producer returned WAIT although none of its tasks is running"
            return None
        if not self._tasks.peek_task().done():
            await asyncio.wrap_future(self._tasks.peek_task())
        frame = self._tasks.pop_result()
        self._tasks.max_tasks, self._tasks.max_bytes = self._max_tasks, int(self._size_factor * self._max_bytes)
        self._tasks.task_bytes = frame.nbytes
        self._submit_tasks()
        return frame

    def close(self) -> None:
        self._has_ended = True
        self._tasks.cancel_tasks()

    def _submit_tasks(self) -> None:
        while self._tasks.has_capacity and not self._has_ended:
            task = self._producer.get_next_task(self._schedule_submission, self._size_factor)
            if isinstance(task, NoTask):
                self._has_ended = task is NoTask.END
                return
            self._tasks.submit(self._run_task, task)

    def _schedule_submission(self) -> None:
        """Called on a worker thread, whose task context the next task must not inherit."""
        if not self._has_ended:
            self._loop.call_soon_threadsafe(self._submit_tasks, context=self._context)

    def _run_task(self, task: FrameTask) -> Frame:
        with self._producer.metrics.measure_task():
            frame = self._transport.stage_frame(task) if self._transport else task()
            frame.materialize_fragmented_buffers()
            return frame
