"""Spreads a key's writes over a ring of objects, because Google Cloud Storage allows one write a second to each.

Revision n is in slot n % SLOT_COUNT, and slot 0 is the key itself. A revision is current while the next slot holds an
older one, or nothing. Every writer of the next revision makes a conditional write to that same slot, so one wins.
"""

import struct
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from feedline_server.store.base import Store, TaggedValue

SLOT_COUNT = 64

_HEADER = struct.Struct("<8sQ")
#: No protobuf message begins with a zero byte, so a server from before slots fails instead of reading an old value.
_MAGIC = b"\0rotated"
#: `StorePrefix` quotes this character in names.
_SLOT_SEPARATOR = "."
_MAX_CACHED_KEYS = 256


class _Revision(NamedTuple):
    number: int
    value: bytes | None


class _Tag(NamedTuple):
    next_number: int
    #: The underlying store's tag for the slot of that revision.
    slot_tag: Any


class RotatingStore(Store):
    def __init__(self, store: Store) -> None:
        self._store = store
        #: The newest revision seen of each key. With it, a read takes one request.
        self._cache: OrderedDict[str, _Revision] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> TaggedValue | None:
        """Finds the current revision by exponential search."""
        newest, step = self._cache.get(key, _Revision(-1, None)), 1
        while True:
            slot = self._store.get(_get_slot_key(key, newest.number + step))
            if slot and not slot.value.startswith(_MAGIC):  # A value of format 1, which revision 0 will replace.
                return TaggedValue(slot.value, _Tag(0, slot.tag))
            if slot and (number := _HEADER.unpack_from(slot.value)[1]) > newest.number:
                newest, step = _Revision(number, slot.value[_HEADER.size :]), min(2 * step, SLOT_COUNT // 2)
            elif step > 1:
                step //= 2
            elif newest.value is None:
                return None
            else:
                self._cache_revision(key, newest)
                return TaggedValue(newest.value, _Tag(newest.number + 1, slot and slot.tag))

    def put(self, key: str, value: bytes, tag: Any, durable: bool = True) -> bool:
        number, slot_tag = tag or _Tag(0, None)
        if not self._store.put(_get_slot_key(key, number), _HEADER.pack(_MAGIC, number) + value, slot_tag, durable):
            return False
        self._cache_revision(key, _Revision(number, value))
        return True

    def delete(self, key: str) -> None:
        for number in range(SLOT_COUNT):
            self._store.delete(_get_slot_key(key, number))
        with self._lock:
            self._cache.pop(key, None)

    def list_sizes(self, prefix: str) -> dict[str, int]:
        """The sizes are those of slot 0."""
        return {key: size for key, size in self._store.list_sizes(prefix).items() if _SLOT_SEPARATOR not in key}

    def clear(self, prefix: str) -> None:
        self._store.clear(prefix)
        with self._lock:
            self._cache.clear()

    def close(self) -> None:
        """The underlying store's owner closes it."""

    def _cache_revision(self, key: str, revision: _Revision) -> None:
        with self._lock:
            self._cache[key] = revision
            self._cache.move_to_end(key)
            if len(self._cache) > _MAX_CACHED_KEYS:
                self._cache.popitem(last=False)


def _get_slot_key(key: str, revision_number: int) -> str:
    slot = revision_number % SLOT_COUNT
    return f"{key}{_SLOT_SEPARATOR}{slot}" if slot else key
