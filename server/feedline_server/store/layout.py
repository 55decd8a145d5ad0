"""The contents of a --store directory, and their conversion from format 1.

In format 1, feedline.db is a SQLite database in WAL mode that holds every entry. In format 2 the entries are in the
subdirectory "entries", and feedline.db holds only the format number, where every release looks for it.
"""

import errno
import os
import shutil
import sqlite3
import tempfile
import uuid
from contextlib import closing, suppress
from pathlib import Path

from feedline.errors import DataLossError, FailedPreconditionError, FeedlineError, ResourceExhaustedError
from feedline_server.store import posix
from feedline_server.store.directory import DirectoryStore
from feedline_server.store.sqlite import DATABASE_NAME, SqliteStore, read_entries, read_format

FORMAT = 2

_ENTRIES_NAME = "entries"
_STAGED_PREFIX = ".staged-"
#: The space that an entry needs in addition to its value: two directories, and the rest of its last block.
_ENTRY_OVERHEAD_BYTES = 3 * 4096


def open_directory_store(directory: Path) -> DirectoryStore:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise FailedPreconditionError(f"cannot create the store's directory {directory}: {error.strerror}") from None
    database, entries = directory / DATABASE_NAME, directory / _ENTRIES_NAME
    with posix.translate_errors(directory):
        if (stored_format := read_format(database)) > FORMAT:
            raise FailedPreconditionError(
                f"the store {directory} has format {stored_format}, but this server reads formats up to {FORMAT}; "
                "upgrade it, or use another --store"
            )
        _check_file_system(directory)
        if not entries.exists():
            try:
                _convert(directory, stored_format)
            except FeedlineError, OSError:
                if not entries.exists():  # Otherwise another server has converted it meanwhile.
                    raise
        _finish_conversion(directory)
        if database.exists() and read_format(database) != FORMAT:
            raise FailedPreconditionError(
                f"{directory} holds two stores: {DATABASE_NAME} in format 1, and {_ENTRIES_NAME} in format {FORMAT}; "
                "move one of them to another directory"
            )
    return DirectoryStore(entries)


def _check_file_system(directory: Path) -> None:
    """Atomic renames cannot be tested for, but the file systems that emulate them on a bucket have no hard links."""
    first, second = (directory / f".probe-{uuid.uuid4().hex}" for _ in range(2))
    try:
        first.touch()
        os.link(first, second)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.ENOSYS, errno.ENOTSUP) and first.exists():
            raise FailedPreconditionError(
                f"the file system of {directory} has no hard links, so it may lack the atomic renames that commits "
                "need; set --store to a directory on a POSIX file system or, for a mounted bucket, to its URL"
            ) from None
    finally:
        for path in (first, second):
            with suppress(OSError):
                path.unlink()


def _convert(directory: Path, stored_format: int) -> None:
    """Creates the subdirectory of entries in one step. Until then, the database is complete."""
    database = directory / DATABASE_NAME
    if database.is_symlink() and not database.exists():
        raise DataLossError(f"{database} links to {database.readlink()}, which does not exist; restore that file")
    has_entries = database.exists() and stored_format < FORMAT
    try:
        _create_entries(directory, has_entries)
    except ResourceExhaustedError:
        if not (has_entries and _relocate_database(database)):
            raise
        _create_entries(directory, has_entries)


def _create_entries(directory: Path, has_entries: bool) -> None:
    staged = directory / (_STAGED_PREFIX + uuid.uuid4().hex)
    try:
        with posix.translate_errors(directory):
            store = DirectoryStore(staged)
            posix.create_file(staged / DATABASE_NAME, _serialize_format(), durable=True)
            if has_entries:
                _copy_entries(directory / DATABASE_NAME, store)
            posix.sync_path(staged)
            posix.rename_directory(staged, directory / _ENTRIES_NAME)
            posix.sync_path(directory)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _copy_entries(database: Path, store: DirectoryStore) -> None:
    for key, value in read_entries(database, key_logs=False):
        store.put(key, value, None)
    with suppress(ResourceExhaustedError, DataLossError):
        for key, value in read_entries(database, key_logs=True):
            store.put(key, value, None, durable=False)


def _relocate_database(database: Path) -> bool:
    """Frees a full file system by replacing the database with a link to a temporary copy without the key logs.

    SQLite cannot delete rows without free space. Returns False, and changes nothing, if too little would be freed.
    """
    entries = dict(read_entries(database, key_logs=False))
    required_bytes = sum(len(value) + _ENTRY_OVERHEAD_BYTES for value in entries.values()) + 2 * _ENTRY_OVERHEAD_BYTES
    if sum(path.lstat().st_size for path in database.parent.glob(f"{DATABASE_NAME}*")) < required_bytes:
        return False
    temporary_directory = Path(tempfile.mkdtemp(prefix="feedline-"))
    with closing(SqliteStore(str(temporary_directory))) as copy:
        for key, value in entries.items():
            copy.put(key, value, None)
    posix.sync_path(temporary_directory.parent)
    link = database.with_name(f".link-{uuid.uuid4().hex}")
    link.symlink_to(temporary_directory / DATABASE_NAME)
    link.replace(database)
    posix.sync_path(database.parent)
    _delete_journal(database)
    return True


def _finish_conversion(directory: Path) -> None:
    """Replaces the format 1 database with the file that was staged beside the entries, if that is still there."""
    database, replacement = directory / DATABASE_NAME, directory / _ENTRIES_NAME / DATABASE_NAME
    if not replacement.exists():
        return
    linked = database.resolve() if database.is_symlink() else None
    _delete_journal(database)
    with suppress(FileNotFoundError):  # Another server is finishing it too.
        replacement.replace(database)
    posix.sync_path(directory)
    if linked and linked.is_relative_to(Path(tempfile.gettempdir()).resolve()):
        with suppress(OSError):
            _delete_journal(linked)
            linked.unlink()
            linked.parent.rmdir()
    for path in directory.glob(f"{_STAGED_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)


def _delete_journal(database: Path) -> None:
    for suffix in ("-wal", "-shm"):
        database.with_name(database.name + suffix).unlink(missing_ok=True)


def _serialize_format() -> bytes:
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"PRAGMA user_version = {FORMAT}")
        return connection.serialize()
