"""The store in an object storage bucket, which replicas can share.

A successful write can appear to fail. After a 5xx response the client library repeats it, and it conflicts with itself
or with a later write. After a lost response the library raises. Each value therefore begins with the ids of the key's
latest writes, and a writer whose write failed looks for its id among them. The ids also give equal values different
ETags.
"""

import os
import struct
import time
from contextlib import suppress
from typing import Any, NamedTuple

from obstore.exceptions import AlreadyExistsError, PreconditionError

from feedline.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, UnavailableError
from feedline_server.fs.bucket import Bucket
from feedline_server.fs.data_roots import split_url
from feedline_server.runtime.concurrent_io import map_concurrently
from feedline_server.runtime.scheduler import blocking
from feedline_server.store.base import Store, TaggedValue
from feedline_server.store.rotating import RotatingStore

FORMAT = 1

#: The number of write ids in each value's header.
WRITE_HISTORY_LENGTH = 64
_HEADER = struct.Struct(f"<8sQ{WRITE_HISTORY_LENGTH}Q")
_MAGIC = b"feedline"
_MAX_KEY_BYTES = 1024
_BACKOFF_SECONDS = (0.05, 0.2, 0.8, 3.2)
#: No further attempt at a write begins after this time. The client library retries within each attempt too.
_RETRY_TIMEOUT_SECONDS = 60


class _Tag(NamedTuple):
    #: What the bucket compares: the ETag, or the generation in Google Cloud Storage.
    version: Any
    write_count: int
    #: Newest first.
    write_ids: tuple[int, ...]


_ABSENT = _Tag("create", 0, (0,) * WRITE_HISTORY_LENGTH)


class BucketStore(Store):
    def __init__(self, url: str) -> None:
        bucket, prefix = split_url(url)
        self._url, self._bucket, self._prefix = url, Bucket(bucket), prefix and prefix + "/"
        self._check_format_and_conditions()
        self._rotating_store = RotatingStore(self)

    def for_frequent_writes(self) -> Store:
        return self._rotating_store

    @blocking()
    def get(self, key: str) -> TaggedValue | None:
        path = self._get_path(key)
        with self._bucket.translate_errors("read", path):
            result = self._bucket.read_if_exists(path, lambda: self._bucket.client.get(path))
            if result is None:
                return None
            version = {name: value for name, value in result.meta.items() if name in ("e_tag", "version") and value}
            data = memoryview(result.bytes())
        if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
            raise DataLossError(f"{self._bucket.url}/{path} is corrupt, or is not an entry of a Feedline store")
        _, write_count, *write_ids = _HEADER.unpack_from(data)
        return TaggedValue(bytes(data[_HEADER.size :]), _Tag(version, write_count, tuple(write_ids)))

    @blocking()
    def put(self, key: str, value: bytes, tag: Any, durable: bool = True) -> bool:
        expected: _Tag = tag or _ABSENT
        write_id = int.from_bytes(os.urandom(8))
        data = _HEADER.pack(_MAGIC, expected.write_count + 1, write_id, *expected.write_ids[:-1]) + value
        deadline, cause = time.monotonic() + _RETRY_TIMEOUT_SECONDS, ""
        for delay in _BACKOFF_SECONDS:
            try:
                if self._write_object(key, data, expected.version):
                    return True
            except UnavailableError as error:
                cause = f" ({error})"
            entry = self.get(key)
            current: _Tag = entry.tag if entry else _ABSENT
            if write_id in current.write_ids:
                return True
            if current.write_count > expected.write_count + WRITE_HISTORY_LENGTH:
                break
            if current.write_ids != expected.write_ids:
                return False
            if time.monotonic() > deadline:
                break
            time.sleep(delay)  # S3 also rejects a write that merely overlaps another, which may yet fail.
        raise UnavailableError(f"cannot tell whether {key} was written to the store {self._url}{cause}; try again")

    def delete(self, key: str) -> None:
        path = self._get_path(key)
        with self._bucket.translate_errors("delete", path), suppress(FileNotFoundError):
            self._bucket.client.delete(path)

    def list_sizes(self, prefix: str) -> dict[str, int]:
        objects = self._bucket.list_objects((self._prefix + prefix).rstrip("/"), recursive=True)
        return {path.removeprefix(self._prefix): size - _HEADER.size for path, size, _ in objects if size}

    def clear(self, prefix: str) -> None:
        map_concurrently(self.delete, [*self.list_sizes(prefix)])

    def close(self) -> None:
        """The client holds nothing that needs closing."""

    def _write_object(self, key: str, data: bytes, condition: Any) -> bool:
        path = self._get_path(key)
        with self._bucket.translate_errors("write", path):
            try:
                self._bucket.client.put(path, data, mode=condition, use_multipart=False)
            except AlreadyExistsError, PreconditionError:
                return False
            except FileNotFoundError:
                if condition == _ABSENT.version:  # Then it is the bucket that is missing.
                    raise
                return False
        return True

    def _get_path(self, key: str) -> str:
        path = self._prefix + key
        if len(path.encode()) > _MAX_KEY_BYTES:
            raise InvalidArgumentError(
                f"the name is too long for a store in a bucket, whose keys take {_MAX_KEY_BYTES:,} bytes at most, "
                f"but {key[:60]}... takes {len(path.encode()):,}; use a shorter one"
            )
        return path

    def _check_format_and_conditions(self) -> None:
        """Some S3-compatible services ignore conditions, so two conflicting writes would both succeed."""
        if self.get("format") is None:
            self.put("format", b"%d" % FORMAT, None)
        entry = self.get("format")
        if entry is None or entry.value != b"%d" % FORMAT:
            raise FailedPreconditionError(
                f"the store {self._url} has format {entry and entry.value.decode(errors='replace')}, "
                f"but this server reads format {FORMAT}; upgrade it, or use another --store"
            )
        data = _HEADER.pack(_MAGIC, entry.tag.write_count, *entry.tag.write_ids) + entry.value
        for false_condition in (_ABSENT.version, {"e_tag": '"0"', "version": "1"}):
            if self._write_object("format", data, false_condition):
                raise FailedPreconditionError(
                    f"{self._bucket.url} ignores the conditions on writes, so replicas would overwrite each "
                    "other's commits; set --store to a bucket with conditional writes, or to a directory"
                )
