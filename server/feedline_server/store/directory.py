"""The store in a directory, which servers on several hosts may share.

It uses no locks and rewrites no file, because hosts need not share locks or caches. Each key is a directory that holds
an immutable file, REVISION.value, and an empty one, REVISION.head. A writer adds its value file and then renames the
head file that it read. The file system lets only one such rename succeed, and no revision's name is ever used again.
"""

import errno
import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline.errors import DataLossError
from feedline_server.store import posix
from feedline_server.store.base import CACHE_PATTERNS, Store, TaggedValue

log = logging.getLogger(__name__)

_ENTRY_SUFFIX, _HEAD_SUFFIX, _VALUE_SUFFIX = ".entry", ".head", ".value"
#: How long a reader retries an entry whose head or value file it cannot find.
_READ_TIMEOUT_SECONDS = 3.0
#: A staged entry of this age belongs to a process that has died.
_STAGING_TIMEOUT_SECONDS = 3600
#: Writes that are not durable leave this fraction of the file system free, up to the maximum.
_RESERVED_FRACTION, _MAX_RESERVED_BYTES = 0.1, 1 << 30
_MAX_NAME_LENGTH = 200


class DirectoryStore(Store):
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._staging, self._trash = directory / ".staging", directory / ".trash"
        with posix.translate_errors(directory):
            posix.create_directories(self._staging)
            posix.create_directories(self._trash)
            for path in self._trash.iterdir():
                shutil.rmtree(path, ignore_errors=True)
            for path in self._staging.iterdir():
                with suppress(FileNotFoundError):
                    if path.stat().st_mtime < time.time() - _STAGING_TIMEOUT_SECONDS:
                        self._remove_tree(path)

    def get(self, key: str) -> TaggedValue | None:
        with posix.translate_errors(self._directory):
            return self._access_value(key, lambda path: TaggedValue(path.read_bytes(), path.stem))

    def put(self, key: str, value: bytes, tag: Any, durable: bool = True) -> bool:
        entry = self._get_entry_path(key)
        with posix.translate_errors(self._directory):
            if value and not durable:
                self._check_reserved_space(len(value))
            while True:
                try:
                    if tag is None:
                        return self._create_entry(entry, value, durable)
                    return _update_entry(entry, value, tag, durable)
                except OSError as error:
                    if not (durable and error.errno in (errno.ENOSPC, errno.EDQUOT) and self._evict_cache()):
                        raise

    def delete(self, key: str) -> None:
        with posix.translate_errors(self._directory):
            self._remove_tree(self._get_entry_path(key))

    def list_keys(self, prefix: str) -> Iterator[str]:
        with posix.translate_errors(self._directory):
            for path in self._find_entries(self._directory / _encode_key(prefix)):
                yield prefix + _decode_key(path)

    def list_sizes(self, prefix: str) -> dict[str, int]:
        with posix.translate_errors(self._directory):
            sizes = {}
            for key in self.list_keys(prefix):
                with suppress(DataLossError):
                    sizes[key] = self._access_value(key, os.path.getsize)
        return {key: size for key, size in sizes.items() if size is not None}

    def clear(self, prefix: str) -> None:
        with posix.translate_errors(self._directory):
            self._remove_tree(self._directory / _encode_key(prefix))

    def close(self) -> None:
        """No file is open between calls."""

    def _get_entry_path(self, key: str) -> Path:
        return self._directory / (_encode_key(key) + _ENTRY_SUFFIX)

    def _access_value[T](self, key: str, access: Callable[[Path], T]) -> T | None:
        """Applies `access` to the current value file. A replaced one is gone, so a stale listing leads to a retry."""
        entry, start_time = self._get_entry_path(key), time.monotonic()
        while (names := posix.list_directory(entry)) is not None:
            revisions = [name.removesuffix(_HEAD_SUFFIX) for name in names if name.endswith(_HEAD_SUFFIX)]
            try:
                if len(revisions) == 1:
                    return access(entry / (revisions[0] + _VALUE_SUFFIX))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
            if (elapsed := time.monotonic() - start_time) > _READ_TIMEOUT_SECONDS:
                raise DataLossError(f"the store's entry {entry} is corrupt: it has no current value file")
            time.sleep(elapsed / 8)
        return None

    def _find_entries(self, directory: Path) -> Iterator[str]:
        """Yields the paths of the entries at any depth, relative to `directory` and without their suffix."""
        for name in posix.list_directory(directory) or ():
            if name.endswith(_ENTRY_SUFFIX):
                yield name.removesuffix(_ENTRY_SUFFIX)
            elif "." not in name:
                yield from (f"{name}/{path}" for path in self._find_entries(directory / name))

    def _create_entry(self, entry: Path, value: bytes, durable: bool) -> bool:
        revision = _create_revision(1)
        staged, is_created = self._staging / revision, False
        staged.mkdir()
        try:
            posix.create_file(staged / (revision + _HEAD_SUFFIX), b"", durable=False)
            posix.create_file(staged / (revision + _VALUE_SUFFIX), value, durable)
            if durable:
                posix.sync_path(staged)
            is_created = _publish_entry(staged, entry, revision)
        finally:
            if not is_created:
                shutil.rmtree(staged, ignore_errors=True)
        if is_created and durable:
            posix.sync_path(entry.parent)
        return is_created

    def _remove_tree(self, path: Path) -> None:
        """Readers see all of the tree or none of it."""
        removed = self._trash / uuid.uuid4().hex
        with suppress(FileNotFoundError):
            path.rename(removed)
            posix.sync_path(path.parent)
        shutil.rmtree(removed, ignore_errors=True)

    def _check_reserved_space(self, byte_count: int) -> None:
        usage = shutil.disk_usage(self._directory)
        if usage.total and usage.free - byte_count < min(usage.total * _RESERVED_FRACTION, _MAX_RESERVED_BYTES):
            raise OSError(errno.ENOSPC, "the remaining space is reserved for commits")

    def _evict_cache(self) -> bool:
        """Deletes the cache that was written least recently. Returns False if there is none."""
        modification_times = {}
        for path in (path for pattern in CACHE_PATTERNS for path in self._directory.glob(pattern)):
            with suppress(FileNotFoundError):
                modification_times[path] = path.stat().st_mtime
        if modification_times:
            log.warning("the store %s is full; deleting seen keys or cursor states to free space", self._directory)
            self._remove_tree(min(modification_times, key=modification_times.__getitem__))
        return bool(modification_times)


def _publish_entry(staged: Path, entry: Path, revision: str) -> bool:
    """Renames `staged` to `entry`, unless that exists."""
    while True:
        try:
            return posix.rename_directory(staged, entry)
        except FileNotFoundError:
            if not staged.exists():
                if (entry / (revision + _HEAD_SUFFIX)).exists():  # NFS can fail a rename that it has performed.
                    return True
                raise
        with suppress(FileNotFoundError):  # Another thread or host may clear an ancestor.
            posix.create_directories(entry.parent)


def _update_entry(entry: Path, value: bytes, old_revision: str, durable: bool) -> bool:
    revision = _create_revision(_get_revision_number(old_revision) + 1)
    head_path, value_path = entry / (revision + _HEAD_SUFFIX), entry / (revision + _VALUE_SUFFIX)
    try:
        posix.create_file(value_path, value, durable)
        (entry / (old_revision + _HEAD_SUFFIX)).rename(head_path)
    except FileNotFoundError:
        if not head_path.exists():  # NFS can fail a rename that it has performed.
            value_path.unlink(missing_ok=True)
            return False
    with suppress(FileNotFoundError):  # The entry may have been deleted since.
        if durable:
            posix.sync_path(entry)
        for name in os.listdir(entry):  # Also those of writers that died before their rename.
            if _is_obsolete_value(name, revision):
                (entry / name).unlink(missing_ok=True)
    return True


def _create_revision(number: int) -> str:
    return f"{number}-{uuid.uuid4().hex}"


def _get_revision_number(revision: str) -> int:
    return int(revision.partition("-")[0])


def _is_obsolete_value(name: str, revision: str) -> bool:
    is_other_value = name.endswith(_VALUE_SUFFIX) and name[0].isdigit() and not name.startswith(revision)
    return is_other_value and _get_revision_number(name) <= _get_revision_number(revision)


def _encode_key(key: str) -> str:
    """Returns a relative path that is valid where file names ignore case and are limited to 255 bytes.

    "A" becomes "!a", and a long name continues in a subdirectory after "+". `StorePrefix` quotes both characters.
    """
    escaped = re.sub(r"%..|([A-Z])", lambda match: f"!{match[1].lower()}" if match[1] else match[0], key)
    return re.sub(rf"([^/]{{{_MAX_NAME_LENGTH}}})(?=[^/])", r"\1+/", escaped)


def _decode_key(path: str) -> str:
    return re.sub(r"!(.)", lambda match: match[1].upper(), path.replace("+/", ""))
