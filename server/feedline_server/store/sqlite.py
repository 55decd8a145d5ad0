"""The store of format 1: a SQLite database in WAL mode, which is safe on one host only. layout.py converts it."""

import random
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from feedline.errors import DataLossError, FailedPreconditionError, ResourceExhaustedError, UnavailableError
from feedline_server.store.base import KEY_LOG_PATTERN, Store, TaggedValue

FORMAT = 1
DATABASE_NAME = "feedline.db"
LOCK_TIMEOUT_SECONDS = 10

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, tag TEXT NOT NULL, value BLOB NOT NULL);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_HAS_PREFIX = "key >= ?1 AND key < ?1 || x'7f'"  # Keys are quoted, so they are printable ASCII.


class SqliteStore(Store):
    def __init__(self, directory: str) -> None:
        self._path = Path(directory, DATABASE_NAME)
        self._lock = threading.Lock()
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise FailedPreconditionError(
                f"cannot create the store's directory {directory}: {error.strerror}"
            ) from None
        with self._lock_database():
            self._connection = sqlite3.connect(self._path, timeout=30, isolation_level=None, check_same_thread=False)
            (stored_format,) = self._connection.execute("PRAGMA user_version").fetchone()
            if stored_format > FORMAT:
                raise FailedPreconditionError(
                    f"the store {self._path} has format {stored_format}, but this server reads formats up to {FORMAT}; "
                    "upgrade it, or use another --store"
                )
            if not stored_format:
                self._connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
                self._connection.execute("PRAGMA journal_mode = WAL")
                self._connection.executescript(_SCHEMA)
            self._connection.execute(f"PRAGMA journal_size_limit = {8 << 20}")

    def get(self, key: str) -> TaggedValue | None:
        with self._lock_database():
            row = self._connection.execute("SELECT value, tag FROM entries WHERE key = ?", (key,)).fetchone()
        return TaggedValue(*row) if row else None

    def put(self, key: str, value: bytes, tag: Any, durable: bool = True) -> bool:
        row = (key, uuid.uuid4().hex, value)
        if tag is None:
            return self._write("INSERT OR IGNORE INTO entries VALUES (?, ?, ?)", row, durable)
        return self._write("UPDATE entries SET tag = ?2, value = ?3 WHERE key = ?1 AND tag = ?4", (*row, tag), durable)

    def delete(self, key: str) -> None:
        self._write("DELETE FROM entries WHERE key = ?", (key,), True)

    def list_sizes(self, prefix: str) -> dict[str, int]:
        with self._lock_database():
            return dict(
                self._connection.execute(f"SELECT key, length(value) FROM entries WHERE {_HAS_PREFIX}", (prefix,))
            )

    def clear(self, prefix: str) -> None:
        self._write(f"DELETE FROM entries WHERE {_HAS_PREFIX}", (prefix,), True)
        with self._lock_database():
            self._connection.executescript("PRAGMA incremental_vacuum")

    def close(self) -> None:
        with self._lock_database():
            self._connection.close()

    def _write(self, statement: str, values: tuple[Any, ...], durable: bool) -> bool:
        with self._lock_database():
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            return self._connection.execute(statement, values).rowcount > 0

    @contextmanager
    def _lock_database(self) -> Iterator[None]:
        with _translate_errors(self._path), self._lock:
            yield


def read_format(database: Path) -> int:
    """Returns the header's `user_version`, without locking. 0 if there is no file, or it is only in the WAL."""
    try:
        with database.open("rb") as file:
            header = file.read(64)
    except FileNotFoundError:
        return 0
    return int.from_bytes(header[60:]) if header.startswith(b"SQLite format 3") else 0


def read_entries(database: Path, key_logs: bool) -> Iterator[tuple[str, bytes]]:
    """Yields the entries of the key logs if `key_logs`, else all others. It writes nothing, so it needs no space."""
    with _translate_errors(database), closing(_connect_exclusively(database)) as connection:
        if connection.execute("PRAGMA user_version").fetchone() != (0,):
            query = "SELECT key, value FROM entries WHERE (key GLOB ?) = ? ORDER BY rowid"
            yield from connection.execute(query, (KEY_LOG_PATTERN, key_logs))


def _connect_exclusively(database: Path) -> sqlite3.Connection:
    """Fails while a server has the database open. Two callers would deadlock in SQLite's own retries."""
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        connection = sqlite3.connect(database, timeout=0)
        try:
            connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("PRAGMA user_version")
            return connection
        except sqlite3.Error as error:
            connection.close()
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(random.uniform(0, 0.1))


@contextmanager
def _translate_errors(database: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        name = getattr(error, "sqlite_errorname", "")
        if name in ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "SQLITE_TOOBIG"):
            raise ResourceExhaustedError(
                f"cannot write to the store {database}: {error}. Nothing in it is lost; free some space there"
            ) from None
        if name.startswith("SQLITE_BUSY"):
            raise FailedPreconditionError(
                f"another process has the store {database} open; stop the servers of earlier releases that use it"
            ) from None
        error_type = DataLossError if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")) else UnavailableError
        raise error_type(f"cannot use the store {database}: {error}") from None
