"""A client stream that is read in blocks, without a Python object for each element."""

import itertools

from feedline import Client, Stream
from feedline._stream.receiver import DecodedFrame, StreamEvent, StreamOptions, build_read_request
from feedline._wire.frames import split_buffers
from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.columnar.buffers import block_from_buffers


class BlockStream(Stream):
    def __init__(self, client: Client, name: str, options: StreamOptions) -> None:
        request = build_read_request(name, options)
        request.compact = request.ended_texts = False
        self._block = EMPTY_BLOCK
        super().__init__(client, request)
        self._schema = self.schema

    def read_block(self, max_rows: int) -> Block:
        """Returns the next `max_rows` elements, or fewer at the end of the stream."""
        blocks = []
        while max_rows and (self._block.row_count or self._needs_event()):
            if row_count := min(max_rows, self._block.row_count):
                blocks.append(self._block.slice(0, row_count))
                self._block, max_rows = self._block.slice(row_count, self._block.row_count), max_rows - row_count
                self._row += row_count * self._rows_per_step
                if self._cursors is not None:
                    self._use_cursor([*itertools.islice(self._cursors, row_count)][-1])
            else:
                self._accept_event(self._fetcher.peek_event())
        return concat_blocks(blocks)

    def _accept_event(self, event: StreamEvent | BaseException) -> None:
        super()._accept_event(event)
        if isinstance(event, DecodedFrame):
            self._block = block_from_buffers(
                self._schema, event.frame.elements, split_buffers(event.data, event.frame.buffers)
            )
