"""The key-value store interface. It is small enough for an object store with conditional writes to implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from google.protobuf.message import DecodeError, Message

from feedline.errors import DataLossError

#: The prefixes of the key logs, as a glob. They are caches, which a full store deletes.
KEY_LOG_PATTERN = "data/*/keys/*"
#: The prefixes of all such caches: the key logs, and the recorded cursor states.
CACHE_PATTERNS = KEY_LOG_PATTERN, "data/*/cursors/*"


class TaggedValue(NamedTuple):
    value: bytes
    #: An opaque version, which changes with every write.
    tag: Any


class Store(ABC):
    """Byte strings under keys such as "a/b/c". It is thread-safe, and raises only FeedlineErrors."""

    @abstractmethod
    def get(self, key: str) -> TaggedValue | None: ...

    @abstractmethod
    def put(self, key: str, value: bytes, tag: Any, durable: bool = True) -> bool:
        """Writes only if the key's tag is still `tag` (None: if the key is absent), and returns whether it did.

        A value that is not `durable` is a cache: a power failure may lose it, and a nearly full store rejects it.
        """

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def list_sizes(self, prefix: str) -> dict[str, int]:
        """Returns the size of each value whose key begins with `prefix`, which ends with a slash."""

    def list_keys(self, prefix: str) -> Iterable[str]:
        """Returns the keys of `list_sizes`. It may be faster."""
        return self.list_sizes(prefix)

    @abstractmethod
    def clear(self, prefix: str) -> None:
        """Deletes all keys that begin with `prefix`."""

    @abstractmethod
    def close(self) -> None: ...

    def for_frequent_writes(self) -> Store:
        """Returns a view for keys that are rewritten many times a second, and are never reused once deleted."""
        return self


class StorePrefix:
    """The keys of a store under one prefix. Names are quoted, so they may contain any character."""

    def __init__(self, store: Store, prefix: str = "") -> None:
        self._store, self._prefix = store, prefix

    def __truediv__(self, name: str) -> StorePrefix:
        return StorePrefix(self._store, self._get_key(name) + "/")

    def for_frequent_writes(self) -> StorePrefix:
        return StorePrefix(self._store.for_frequent_writes(), self._prefix)

    def get(self, name: str) -> TaggedValue | None:
        return self._store.get(self._get_key(name))

    def put(self, name: str, value: bytes, tag: Any, durable: bool = True) -> bool:
        return self._store.put(self._get_key(name), value, tag, durable)

    def delete(self, name: str) -> None:
        self._store.delete(self._get_key(name))

    def list_names(self) -> list[str]:
        """Returns the sorted names, including those under nested prefixes."""
        return sorted(unquote(key.removeprefix(self._prefix)) for key in self._store.list_keys(self._prefix))

    def list_sizes(self) -> dict[str, int]:
        """Returns the sizes by name, sorted, including those under nested prefixes."""
        sizes = self._store.list_sizes(self._prefix)
        return dict(sorted((unquote(key.removeprefix(self._prefix)), size) for key, size in sizes.items()))

    def clear(self) -> None:
        self._store.clear(self._prefix)

    def read_message[M: Message](self, name: str, message_type: type[M]) -> M | None:
        entry = self.get(name)
        return None if entry is None else self._parse_message(name, message_type, entry.value)

    def update_message[M: Message, T](self, name: str, message_type: type[M], mutate: Callable[[M], T]) -> T:
        """Atomically applies `mutate` to a message in place, and returns its result.

        `mutate` is called again after a conflict with another writer. A missing message starts empty.
        """
        while True:
            entry = self.get(name)
            original = self._parse_message(name, message_type, entry.value if entry else b"")
            message = message_type()
            message.CopyFrom(original)
            result = mutate(message)
            if message == original or self.put(name, message.SerializeToString(), entry.tag if entry else None):
                return result

    def _get_key(self, name: str) -> str:
        return self._prefix + quote(name, safe="").replace(".", "%2E")

    def _parse_message[M: Message](self, name: str, message_type: type[M], value: bytes) -> M:
        try:
            return message_type.FromString(value)
        except DecodeError:
            raise DataLossError(f"the store's entry {self._get_key(name)} is corrupt") from None
