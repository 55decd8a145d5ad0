"""The keys that a unique node has seen, as immutable entries in the store.

Every stream of one node sees the same keys in the same order, so they all share one log (for a volatile input, see
volatile.py). It is a cache: any failure here only means that a resume reads more of the input again, and a
store that is full deletes it. After a migration, a log's first keys are those of its *ancestors*, the earlier logs.
"""

import json
import logging
import zlib
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import FeedlineError
from feedline.schema import Schema
from feedline.v1.store_pb2 import StoredKeys
from feedline_server.columnar.hash_set import RowHashSet, create_hash_set
from feedline_server.columnar.row_encoding import EncodedRows
from feedline_server.execution.context import ExecutionContext
from feedline_server.store.base import StorePrefix
from feedline_server.store.catalog import is_deleted

log = logging.getLogger(__name__)

#: The next entry's id after a failed write. No key has this index, so nothing more is written.
_LOG_STOPPED = 2**63
#: The logs are listed again after this many bytes, or an eighth of their size, since listing visits every entry.
_RECOUNT_BYTES = 32 << 20
#: The entry that lists a log's ancestors, as JSON.
_ANCESTORS_ENTRY = "ancestors"


class KeyLogEntry(NamedTuple):
    keys: EncodedRows
    input_state: bytes

    @property
    def key_count(self) -> int:
        return len(self.keys.offsets) - 1


def create_bounded_key_set(columns: Schema, context: ExecutionContext) -> RowHashSet:
    """Returns an empty key set that enforces --max-unique-bytes and --max-memory."""
    memory = context.environment.reserve_memory("its seen keys")

    def reserve_bytes(nbytes: int) -> None:
        context.environment.settings.enforce_limit("max_unique_bytes", nbytes, "its seen keys would take")
        memory.resize(nbytes)

    return create_hash_set(columns.values(), reserve_bytes)


class KeyLog:
    def __init__(self, dataset_prefix: StorePrefix, name: str, capacity: int) -> None:
        self._logs_prefix, self._name, self._capacity = dataset_prefix / "keys", name, capacity
        self._dataset_prefix, self._free_bytes = dataset_prefix, 0
        #: By the name of each ancestor, oldest first: the number of leading keys that it shares with this log.
        self._ancestors: dict[str, int] = {}

    def load_ancestors(self) -> None:
        """Makes `read_entry` use the ancestors. Their input states are valid only for a migrated input."""
        with suppress(FeedlineError, ValueError):
            if record := (self._logs_prefix / self._name).get(_ANCESTORS_ENTRY):
                self._ancestors = json.loads(record.value)

    def add_ancestor(self, parent: KeyLog, key_count: int) -> None:
        """Stores that the first `key_count` keys are those of `parent`. Both must have loaded their ancestors."""
        for name, count in {**parent._ancestors, parent._name: key_count}.items():
            if name != self._name:
                self._ancestors[name] = max(min(count, key_count), self._ancestors.get(name, 0))
        prefix = self._logs_prefix / self._name
        with suppress(FeedlineError):
            record = prefix.get(_ANCESTORS_ENTRY)
            prefix.put(_ANCESTORS_ENTRY, json.dumps(self._ancestors).encode(), record and record.tag, False)

    def read_entry(self, entry_id: int) -> KeyLogEntry | None:
        """Returns the entry with this id, or None if it is missing or corrupt."""
        if entry := self._read_stored_entry(self._name, entry_id):
            return entry
        for name, key_count in self._ancestors.items():
            entry = self._read_stored_entry(name, entry_id) if entry_id < key_count else None
            if entry and entry_id + entry.key_count <= key_count:
                return entry
        return None

    def _read_stored_entry(self, log_name: str, entry_id: int) -> KeyLogEntry | None:
        try:
            record = (self._logs_prefix / log_name).get(str(entry_id))
            stored = StoredKeys.FromString(record.value if record else b"")
        except (FeedlineError, DecodeError) as error:
            log.warning("cannot read seen keys, so the input is read again: %s", error)
            return None
        if not stored.count or stored.checksum != _compute_checksum(stored):
            return None
        data, lengths = np.frombuffer(stored.data, np.uint8), np.frombuffer(stored.lengths, "<u4")
        offsets = (
            lengths_to_offsets(lengths) if len(lengths) else np.arange(stored.count + 1) * (len(data) // stored.count)
        )
        return KeyLogEntry(EncodedRows(offsets, data), stored.input)

    def append_entry(self, first_key_index: int, keys: EncodedRows, input_state: bytes) -> int:
        """Stores an entry whose id is its first key's index, unless one exists. Returns the next entry's id."""
        if existing_entry := self.read_entry(first_key_index):
            return first_key_index + existing_entry.key_count
        if self.put_entry(first_key_index, keys, input_state):
            return first_key_index + len(keys.offsets) - 1
        existing_entry = self.read_entry(first_key_index)  # Another stream may just have written it.
        return first_key_index + existing_entry.key_count if existing_entry else _LOG_STOPPED

    def put_entry(self, entry_id: int, keys: EncodedRows, input_state: bytes) -> bool:
        """Returns whether it stored the entry. It does not if `entry_id` exists or the log is full."""
        lengths = np.diff(keys.offsets).astype("<u4")
        stored = StoredKeys(count=len(lengths), data=keys.data.tobytes(), input=input_state)
        if (lengths != lengths[0]).any():
            stored.lengths = lengths.tobytes()
        stored.checksum = _compute_checksum(stored)
        value = stored.SerializeToString()
        try:
            is_written = self._reserve_space(len(value)) and (self._logs_prefix / self._name).put(
                str(entry_id), value, None, False
            )
            if is_written and is_deleted(self._dataset_prefix):  # A deleted dataset's streams can continue.
                self._logs_prefix.clear()
                return False
            return is_written
        except FeedlineError as error:
            log.warning("cannot store seen keys, so a resume will read the input again: %s", error)
            return False

    def _reserve_space(self, nbytes: int) -> bool:
        """Returns whether `nbytes` fit, after deleting the dataset's other logs if necessary."""
        if nbytes > self._free_bytes:
            sizes: Counter[str] = Counter()
            for key, stored_bytes in self._logs_prefix.list_sizes().items():
                sizes[key.partition("/")[0]] += stored_bytes
            for other_name in [name for name, _ in sizes.most_common() if name != self._name]:
                if sizes.total() + nbytes > self._capacity:
                    (self._logs_prefix / other_name).clear()
                    del sizes[other_name]
            self._free_bytes = min(self._capacity - sizes.total(), max(nbytes, _RECOUNT_BYTES, sizes.total() // 8))
        self._free_bytes -= nbytes
        return self._free_bytes >= 0


class DiscardingKeyLog(KeyLog):
    """The log of a pass that is never resumed."""

    def __init__(self) -> None:
        pass

    def read_entry(self, entry_id: int) -> None:
        return None

    def append_entry(self, first_key_index: int, keys: EncodedRows, input_state: bytes) -> int:
        return _LOG_STOPPED


def _compute_checksum(stored: StoredKeys) -> int:
    return zlib.crc32(stored.input, zlib.crc32(stored.lengths, zlib.crc32(stored.data, stored.count % 2**32)))
