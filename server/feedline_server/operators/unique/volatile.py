"""The scan of unique over rows that can change, where two runs need not see the same keys.

Each run has its own log. An entry's id consists of the count and the digest of all keys up to its end, and an entry
references its predecessor, so two resumes of one state that go on to see different rows never mix their keys. The
keys since the last entry are in the state, so a resume reads no row again unless the log is lost.
"""

import uuid
from collections.abc import Iterator, Sequence

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.schema import Schema
from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.columnar.row_encoding import EncodedRows, encode_rows
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import pack_state, unpack_state
from feedline_server.execution.input_reader import InputReader
from feedline_server.execution.operator import Operator
from feedline_server.execution.scan import Scan
from feedline_server.execution.volatile_cursor import add_keys_to_digest, create_rows_changed_error
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.unique.key_log import KeyLog, create_bounded_key_set

_MAX_STATE_BYTES = 1024
_MAX_UNLOGGED_BYTES = 1 << 20


class _SeenKeys:
    """The keys of one run, in memory and in its log."""

    def __init__(self, columns: Schema, context: ExecutionContext, name: str = "") -> None:
        self._set, self.name = create_bounded_key_set(columns, context), name or uuid.uuid4().hex
        self._log = KeyLog(context.get_store_prefix(), self.name, context.environment.settings.max_key_log_bytes)
        self.digest = self._last_entry_id = self._unlogged_bytes = 0
        self._unlogged: list[BinaryColumn] = []
        self._has_gap = False

    @property
    def key_count(self) -> int:
        return self._set.key_count

    def add_keys(self, keys: EncodedRows) -> Int64Array:
        """Returns the indices of the keys that were new."""
        indices = self._set.add(keys)
        if len(indices):
            new_keys = BinaryColumn(keys.offsets[indices], np.diff(keys.offsets)[indices], keys.data)
            self._unlogged.append(BinaryColumn.from_lengths(new_keys.lengths, new_keys.concat_values().copy()))
            self.digest = add_keys_to_digest(self.digest, _concat_keys(self._unlogged[-1:]))
            self._unlogged_bytes += int(new_keys.lengths.sum()) + 4 * len(indices)
            self._flush_log(_MAX_UNLOGGED_BYTES)
        return indices

    def save_state(self) -> list[bytes]:
        self._flush_log(_MAX_STATE_BYTES)
        tail = BinaryColumn.concat(self._unlogged) if self._unlogged else BinaryColumn.from_values([])
        self._unlogged = [tail] if len(tail) else []
        return [b"%d" % self._last_entry_id, tail.lengths.astype("<u4").tobytes(), tail.data.tobytes()]

    def load_state(self, keys_state: Sequence[bytes]) -> Iterator[None]:
        """Loads the keys of a result of `save_state`, as far as the log still has them. It yields after each entry."""
        self._last_entry_id = entry_id = int(keys_state[0])
        while entry_id and (entry := self._log.read_entry(entry_id)):
            self._set.add(entry.keys)
            self.digest, entry_id = add_keys_to_digest(self.digest, entry.keys), int(entry.input_state)
            yield
        if keys_state[1]:
            self.add_keys(
                EncodedRows(
                    lengths_to_offsets(np.frombuffer(keys_state[1], "<u4")), np.frombuffer(keys_state[2], np.uint8)
                )
            )

    def _flush_log(self, max_unlogged_bytes: int) -> None:
        if self._unlogged_bytes > max_unlogged_bytes:
            entry_id = self.key_count << 64 | self.digest
            if not self._has_gap and not self._log.put_entry(
                entry_id, _concat_keys(self._unlogged), b"%d" % self._last_entry_id
            ):
                self._has_gap = self._log.read_entry(entry_id) is None  # Entries after a gap are useless.
            self._last_entry_id, self._unlogged, self._unlogged_bytes = entry_id, [], 0


class VolatileUniqueScan(Scan):
    honors_row_limit = True

    def __init__(
        self, source: Operator, columns: Schema, context: ExecutionContext, epoch: int, position: int, state: bytes
    ) -> None:
        self._source, self._columns, self._context, self._epoch = source, columns, context, epoch
        self.position = position
        (digest,), (name, input_state, *keys_state) = unpack_state(state, 1, 5)
        self._seen_keys = _SeenKeys(columns, context, name.decode())
        self._reader = InputReader.restore(source, context, epoch, input_state)
        self._initial_state = state
        self._restore_steps = self._restore_keys(digest, keys_state) if position else None

    def save_state(self) -> bytes:
        if self._restore_steps:
            return self._initial_state
        return pack_state(
            [self._seen_keys.digest],
            [self._seen_keys.name.encode(), self._reader.save_state(), *self._seen_keys.save_state()],
        )

    def read_block(self) -> Block | None:
        if self._restore_steps:
            for _ in self._restore_steps:
                return EMPTY_BLOCK
            self._restore_steps = None
        return self._read_new_rows(self._reader, self.max_rows)

    def _read_new_rows(self, reader: InputReader, max_rows: int) -> Block | None:
        block = reader.read_block(max_rows)
        if block is None or not block.row_count:
            return block
        return block.take(self._seen_keys.add_keys(encode_rows([block.columns[name] for name in self._columns])))

    def _restore_keys(self, digest: int, keys_state: Sequence[bytes]) -> Iterator[None]:
        yield from self._seen_keys.load_state(keys_state)
        if (self._seen_keys.key_count, self._seen_keys.digest) == (self.position, digest):
            return
        self._seen_keys, reader = (
            _SeenKeys(self._columns, self._context),
            InputReader.restore(self._source, self._context, self._epoch, b""),
        )
        while (missing_count := self.position - self._seen_keys.key_count) and self._read_new_rows(
            reader, missing_count
        ) is not None:
            yield
        if (self._seen_keys.key_count, self._seen_keys.digest) != (self.position, digest):
            raise create_rows_changed_error(
                f"the rows behind its first {self.position:,} keys, which this server's store lacks,"
            )


def _concat_keys(columns: Sequence[BinaryColumn]) -> EncodedRows:
    column = BinaryColumn.concat(columns)
    return EncodedRows(lengths_to_offsets(column.lengths), column.data)
