"""The files that a function declares with `files=`, and their digests."""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from feedline.errors import FailedPreconditionError, InvalidArgumentError

#: A file that changed this recently can change again without getting other timestamps.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9


class DeclaredFile:
    """A file or a directory. The function may hold it in memory, so its content counts as of the plugin's import."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self._lock = threading.Lock()
        self._verified_status: list[tuple[Path, int, int, int]] | None = None
        self.digest: bytes | None = None
        self._changed_during_call = False
        with contextlib.suppress(FailedPreconditionError):  # It is reported to the datasets that use the function.
            self.verify()

    def verify(self, after_call: bool = False) -> bytes:
        """Returns the digest, or raises FailedPreconditionError if the content has changed.

        The content is read again only if a size or a timestamp has changed.
        """
        with self._lock:
            try:
                status = self._read_status()
                if self.digest is None or status != self._verified_status:
                    now = time.time_ns()
                    digest = self._compute_digest([path for path, *_ in status])
                    self.digest = self.digest or digest
                    if digest != self.digest:
                        self._changed_during_call |= after_call
                        raise self._create_change_error()
                    is_timestamp_reliable = all(
                        abs(now - change_time) > _TIMESTAMP_RESOLUTION_NS for *_, change_time in status
                    )
                    self._verified_status = status if is_timestamp_reliable else None
            except OSError as error:
                raise FailedPreconditionError(
                    f"cannot read {self.path}, which a plugin declares in files=: {error}"
                ) from None
            if self._changed_during_call:
                raise self._create_change_error()
            return self.digest

    def _read_status(self) -> list[tuple[Path, int, int, int]]:
        paths = [self.path]
        if self.path.is_dir():
            paths = sorted(
                path
                for path in self.path.rglob("*", recurse_symlinks=True)
                if path.is_file() and not any(map(_is_ignored, path.relative_to(self.path).parts))
            )
        statuses = zip(paths, map(os.stat, paths), strict=True)
        return [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses]

    def _compute_digest(self, paths: list[Path]) -> bytes:
        hasher = hashlib.sha256()
        for path in paths:
            with path.open("rb") as file:
                hasher.update(bytes(path.relative_to(self.path)) + b"\0" + hashlib.file_digest(file, "sha256").digest())
        return hasher.digest()

    def _create_change_error(self) -> FailedPreconditionError:
        return FailedPreconditionError(
            f"{self.path}, which a plugin declares in files=, has changed since the plugin was loaded; restart the "
            "server or run `feedline reload`, and then restore the file or create the dataset again with replace=True"
        )


def open_declared_files(paths: Sequence[str], module_directory: Path) -> tuple[DeclaredFile, ...]:
    """Names each file by its base name, which is the same on every machine, plus its index if that is taken."""
    files: dict[str, DeclaredFile] = {}
    for index, path in enumerate(map(Path, paths)):
        name = f"{path.name} ({index})" if path.name in files else path.name
        files[name] = DeclaredFile(name, _resolve_path(path, module_directory))
    return tuple(files.values())


def _resolve_path(path: Path, module_directory: Path) -> Path:
    """The function may open a relative path in the working directory, or beside its module."""
    in_working_directory, beside_module = path.absolute(), module_directory / path
    if not beside_module.exists():
        return in_working_directory
    if in_working_directory.exists() and not in_working_directory.samefile(beside_module):
        raise InvalidArgumentError(
            f"{str(path)!r} in files= could be {in_working_directory} or {beside_module}; give an absolute path"
        )
    return beside_module


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"
