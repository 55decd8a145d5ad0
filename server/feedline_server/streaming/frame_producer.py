"""Turns a plan into the tasks that produce one rank's frames."""

import dataclasses
import enum
import functools
import time
from collections.abc import Callable

from feedline.v1.service_pb2 import End
from feedline.v1.state_pb2 import Position
from feedline_server.execution.block_sizer import MAX_BLOCK_ROWS, BlockSizer
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import annotate_errors, time_slice
from feedline_server.planner.builder import Plan
from feedline_server.runtime.metrics import StreamMetrics
from feedline_server.streaming.cursor_cache import CursorRecorder
from feedline_server.streaming.element_reader import ElementReader
from feedline_server.streaming.frame_sources import FrameContents, create_frame_source
from feedline_server.streaming.sharding import ShardOptions
from feedline_server.wire.frame_encoder import EncodingOptions, Frame, encode_frame
from feedline_server.wire.nul_terminated import with_nul_terminated_strings

#: Returns the next frame, which may be empty. It may run on any thread.
type FrameTask = Callable[[], Frame]


class NoTask(enum.Enum):
    #: The next task cannot start until the previous one has read its rows.
    WAIT = enum.auto()
    #: The tasks returned so far produce the whole stream.
    END = enum.auto()


class FrameProducer:
    """The tasks of an indexed plan run concurrently. Those of a sequential plan overlap only while they encode."""

    def __init__(
        self,
        plan: Plan,
        context: ExecutionContext,
        position: Position,
        shard: ShardOptions,
        encoding: EncodingOptions,
        recorder: CursorRecorder | None = None,
    ) -> None:
        """Opens the plan at `position`. It blocks while nodes fill their caches."""
        if context.rank_group:
            context = dataclasses.replace(context, skip_counter=context.rank_group.skip_counter)
        self.environment, self.properties = context.environment, plan.output.properties
        #: The caller runs each task under `metrics.measure_task()`.
        self.metrics = StreamMetrics()
        self._label, self._encoding = plan.output.label, encoding
        self._skip_counts = context.skip_counter.subscribe()
        self._reader = ElementReader(plan, context, position, shard, unstacks_sparse=encoding.compact)
        self.schema, self.rows_per_step = self._reader.schema, self._reader.rows_per_step
        self._source = create_frame_source(self._reader, self.properties, position.cursor, recorder)
        self._sizer = BlockSizer(context, plan.output, initial_rows=1, scale=encoding.frame_scale)
        self._max_steps = max(MAX_BLOCK_ROWS // (plan.batch_size or 1), 1)
        self._is_reading = False

    def get_next_task(self, on_ready: Callable[[], None] = lambda: None, size_factor: float = 1) -> FrameTask | NoTask:
        """Returns the task for the next frame, or the reason why there is none. It never blocks.

        A task that causes WAIT calls `on_ready`, on its own thread, as soon as another call can succeed.
        `size_factor` multiplies the target size of the frames after this one.
        """
        if self._is_reading:
            return NoTask.WAIT
        if self._source.is_exhausted:
            return NoTask.END
        read_contents = self._source.schedule_read(min(self._sizer.row_count, self._max_steps))
        if not self.properties.is_indexed:
            self._is_reading = True
            read_contents = functools.partial(self._read_exclusively, read_contents, on_ready)
        return functools.partial(self._produce_frame, read_contents, size_factor)

    def get_end(self) -> End:
        """Returns the stream's last message. Call it after END, once every task has finished."""
        return End(row=self._reader.get_end_row(), skipped_rows=self._skip_counts.take_updates())

    def _read_exclusively(
        self, read_contents: Callable[[], FrameContents], on_ready: Callable[[], None]
    ) -> FrameContents:
        with time_slice():
            contents = read_contents()
        self._is_reading = False
        on_ready()
        return contents

    def _produce_frame(self, read_contents: Callable[[], FrameContents], size_factor: float) -> Frame:
        start_time = time.monotonic()
        elements, state, element_states = read_contents()
        if self._encoding.nul_terminated_strings:
            elements = with_nul_terminated_strings(elements, self.schema)
        frame = encode_frame(elements, self.schema, state, self._encoding.compact)
        if element_states:
            frame.header.cursors.extend(element_states)
        if self._skip_counts.pending and elements.row_count:  # An empty frame is not sent.
            frame.header.skipped_rows.update(self._skip_counts.take_updates())
        with annotate_errors(self._label):
            element_bytes = frame.nbytes // max(elements.row_count, 1)
            self.environment.settings.enforce_limit("max_element_bytes", element_bytes, "an element takes")
        self._sizer.record_block(elements.row_count, frame.nbytes, start_time, size_factor)
        return frame
