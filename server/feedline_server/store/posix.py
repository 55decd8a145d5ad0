"""File system calls for the directory store: durable writes, and errors as FeedlineErrors."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from feedline.errors import ResourceExhaustedError, UnavailableError

NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def translate_errors(store_directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in NO_SPACE_ERRNOS:
            raise ResourceExhaustedError(
                f"cannot write to the store {store_directory}: {error.strerror}. "
                "Nothing in it is lost; free some space there"
            ) from None
        raise UnavailableError(f"cannot use the store {store_directory}: {error}") from None


def create_file(path: Path, data: bytes, durable: bool) -> None:
    """Writes a file that does not exist yet. A failed write leaves no file."""
    try:
        with open(path, "xb", buffering=0) as file:
            remaining = memoryview(data)
            while remaining:
                remaining = remaining[file.write(remaining) :]
            if durable:
                os.fsync(file.fileno())
    except OSError:
        with suppress(OSError):
            path.unlink()
        raise


def replace_file(path: Path, temporary_path: Path, data: bytes, durable: bool) -> None:
    """Creates or replaces a file in one step, by renaming `temporary_path`."""
    temporary_path.unlink(missing_ok=True)
    create_file(temporary_path, data, durable)
    temporary_path.replace(path)
    if durable:
        sync_path(path.parent)


def sync_path(path: Path) -> None:
    """Flushes a file or a directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create_directories(path: Path) -> None:
    """Creates `path` and its missing ancestors, durably."""
    if not path.is_dir():
        create_directories(path.parent)
        path.mkdir(exist_ok=True)
        sync_path(path.parent)


def rename_directory(source: Path, target: Path) -> bool:
    """Returns False if `target` is a directory that is not empty."""
    try:
        source.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def list_directory(path: Path) -> list[str] | None:
    """Returns the names in `path`, or None if it does not exist."""
    with suppress(FileNotFoundError):
        return os.listdir(path)
    with suppress(FileNotFoundError):
        _revalidate_directory(path.parent)
        return os.listdir(path)
    return None


def _revalidate_directory(path: Path) -> None:
    """NFS caches failed lookups in a directory until that is opened."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        _revalidate_directory(path.parent)
        descriptor = os.open(path, os.O_RDONLY)
    os.close(descriptor)
