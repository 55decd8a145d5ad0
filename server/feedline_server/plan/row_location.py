"""Adds the source file and row to the error that a stage raises for one row."""

import dataclasses
from contextlib import suppress
from typing import Any

from feedline.errors import FeedlineError
from feedline_server.columnar.block import Block
from feedline_server.execution.complete_read import take_row
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, UnaryCursor
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.node import Node
from feedline_server.plan.tracing import get_provenance_items, list_sources, trace_sources
from feedline_server.runtime.row_error import RowError

_MAX_NAMED_ROWS = 3


class RowLocatingCursor(UnaryCursor):
    """Wraps the cursor of a row-wise node. After a RowError it reads that input row again, from a traced plan."""

    def __init__(self, node: Node[Any], source: Cursor, context: ExecutionContext, epoch: int) -> None:
        super().__init__(node.label, source)
        self._input, self._context, self._epoch = node.input, context, epoch

    def fetch_rows(self, indices: Int64Array) -> Block:
        state = b"" if self._input.is_indexed else self.source.save_state()
        try:
            return self.source.fetch_rows(indices)
        except RowError as error:
            # An error with a node comes from upstream, and a table that changes may have another row by now.
            if not error.node and not self._input.properties.volatility:
                with suppress(FeedlineError):
                    error.args = (f"{error}. Source: {self._describe_source_rows(error.row_index, state)}",)
            raise

    def _describe_source_rows(self, row_index: int, state: bytes) -> str:
        context = dataclasses.replace(self._context, rank_group=None)
        block = take_row(trace_sources(self._input).open(context, self._epoch, state), row_index)
        sources, items = list_sources(self._input), get_provenance_items(block)
        descriptions = [
            f"{sources[source].get_path(file_index) or sources[source].node.label}, row {row}"
            for source, file_index, row in items[:_MAX_NAMED_ROWS].tolist()
        ]
        omitted_count = len(items) - len(descriptions)
        return "; ".join([*descriptions, *[f"and {omitted_count:,} more rows"] * bool(omitted_count)])
