"""Buffers a unique node's new keys into log entries, which a background task writes while the scan continues."""

import time
from typing import NamedTuple

from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.columnar.row_encoding import encode_rows
from feedline_server.operators.unique.key_log import KeyLog
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.scheduler import Task

#: New keys go to the store at least this often, which bounds what a resume has to read again.
_FLUSH_INTERVAL_SECONDS = 5.0
_MAX_BUFFERED_BLOCKS = 16
#: In units of --block-bytes: an entry's minimum size, and the backlog at which the scan waits for the writes.
_MIN_ENTRY_SIZE, _MAX_BACKLOG_SIZE = 0.25, 4


class _Entry(NamedTuple):
    blocks: list[Block]
    key_count: int
    input_state: bytes


class KeyWriter:
    """Entries stay small whatever the backlog: the store copies each several times, and a commit may wait for one."""

    def __init__(self, log: KeyLog, environment: RuntimeEnvironment) -> None:
        self._log, self._environment = log, environment
        #: The index of the next entry's first key. Another stream may have logged further.
        self.logged_key_count = 0
        self._blocks: list[Block] = []
        self._entries: list[_Entry] = []
        self._last_entry_time = time.monotonic()
        self._write_task: Task[None] | None = None

    def add_keys(self, new_keys: Block, key_count: int, input_state: bytes) -> None:
        """`new_keys` has the key columns in order. `key_count` and `input_state` are the values after it."""
        if new_keys.row_count:
            self._blocks.append(new_keys)
        is_due = time.monotonic() >= self._last_entry_time + _FLUSH_INTERVAL_SECONDS
        if self._blocks and (is_due or self._exceeds_size(self._blocks, _MIN_ENTRY_SIZE)):
            self._entries.append(_Entry(self._blocks, key_count, input_state))
            self._blocks, self._last_entry_time = [], time.monotonic()
        is_idle = self._write_task is None or self._write_task.done()
        backlog = [block for entry in self._entries for block in entry.blocks]
        if backlog and (is_idle or is_due or self._exceeds_size(backlog, _MAX_BACKLOG_SIZE)):
            self.wait_for_writes()
            self._write_task = self._environment.scheduler.compute.submit(self._write_entries, self._entries)
            self._entries = []

    def wait_for_writes(self) -> None:
        task, self._write_task = self._write_task, None
        if task:
            task.result()

    def _exceeds_size(self, blocks: list[Block], relative_size: float) -> bool:
        max_bytes = relative_size * self._environment.settings.block_bytes
        return len(blocks) >= _MAX_BUFFERED_BLOCKS or sum(block.nbytes for block in blocks) >= max_bytes

    def _write_entries(self, entries: list[_Entry]) -> None:
        for blocks, key_count, input_state in entries:
            keys = concat_blocks(blocks) if self.logged_key_count < key_count else EMPTY_BLOCK
            while self.logged_key_count < key_count:
                unlogged_keys = keys.slice(keys.row_count - (key_count - self.logged_key_count), keys.row_count)
                self.logged_key_count = self._log.append_entry(
                    self.logged_key_count, encode_rows([*unlogged_keys.columns.values()]), input_state
                )
