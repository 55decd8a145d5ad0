"""Accounts for the rows that one pass of a file source skips under on_error="skip"."""

import logging
from collections.abc import Sequence
from typing import Any

from feedline.v1.sources_pb2 import FileOptions
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.skipping import check_error_rate
from feedline_server.formats.base import SkippedRange
from feedline_server.plan.node import Node
from feedline_server.runtime.metrics import record_skipped

log = logging.getLogger(__name__)

_MAX_LOGGED_RANGES = 10


class SkippedRowCounter:
    """Counts, logs and reports skipped rows, and enforces `max_error_rate`. The scan's state has the two counts."""

    def __init__(
        self,
        node: Node[Any],
        options: FileOptions,
        row_count: int | None,
        total_bytes: int,
        context: ExecutionContext,
        epoch: int,
    ) -> None:
        """`row_count` and `total_bytes` are those of the whole source."""
        self._node, self._options, self._context, self._epoch = node, options, context, epoch
        self._row_count, self._total_bytes = row_count, total_bytes
        self.skipped_rows = self.lost_bytes = 0
        self._last_error = ""

    def set_counts(self, skipped_rows: int, lost_bytes: int) -> None:
        self.skipped_rows, self.lost_bytes = skipped_rows, lost_bytes
        if skipped_rows:
            self._context.skip_counter.report(self._node, self._epoch, skipped_rows)

    def record_ranges(self, ranges: Sequence[SkippedRange], delivered_rows: int) -> None:
        """`delivered_rows` is the number of rows that the pass has produced so far."""
        for skipped_range in ranges[:_MAX_LOGGED_RANGES]:
            log.warning("%s skips: %s", self._node.label, skipped_range.message)
        record_skipped(row_count := sum(skipped_range.row_count for skipped_range in ranges))
        self.set_counts(
            self.skipped_rows + row_count, self.lost_bytes + sum(skipped_range.lost_bytes for skipped_range in ranges)
        )
        self._last_error = ranges[-1].message
        self._check_error_rate(delivered_rows, is_final=False)

    def finish_pass(self, delivered_rows: int) -> None:
        if self.skipped_rows:
            log.warning("%s skipped at least %d corrupt rows in this pass", self._node.label, self.skipped_rows)
            self._check_error_rate(delivered_rows, is_final=True)

    def _check_error_rate(self, delivered_rows: int, is_final: bool) -> None:
        """Lost bytes are assumed to have had as many rows per byte as the other bytes."""
        counted_rows = max(delivered_rows + self.skipped_rows, self._row_count or 0)
        lost_rows = counted_rows * self.lost_bytes / max(self._total_bytes - self.lost_bytes, 1)
        is_total_final = is_final or self._row_count is not None
        skipped_rows, total_rows = self.skipped_rows + lost_rows, counted_rows + lost_rows
        check_error_rate(self._options, skipped_rows, total_rows, is_total_final, self._last_error)
