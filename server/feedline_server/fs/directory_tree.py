"""Directory listings, local or in a bucket. A tree caches them for one search, and lists only under the data roots."""

import os
import stat
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from feedline.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.hub_urls import is_hub_url
from feedline_server.fs.object_keys import UnsupportedKeyError, is_supported_key
from feedline_server.runtime.concurrent_io import map_concurrently
from feedline_server.runtime.progress import track_progress

if TYPE_CHECKING:
    from feedline_server.fs.bucket import Bucket
    from feedline_server.fs.hub import HubRepository

#: Each entry's name, and whether it is a directory.
DirectoryEntries = list[tuple[str, bool]]


class DirectoryTree(ABC):
    def __init__(self, roots: DataRoots) -> None:
        self.roots = roots
        #: The ETags of the objects that have been seen, by URL.
        self.etags: dict[str, str] = {}

    @abstractmethod
    def are_files(self, paths: Sequence[str]) -> list[bool]:
        """Returns whether each path is a file."""

    @abstractmethod
    def list_entries(self, directory: str, recursive: bool) -> DirectoryEntries:
        """Returns no entries if `directory` is not one. `recursive` hints that subdirectories will be listed too."""

    @abstractmethod
    def get_sizes(self, files: Sequence[str]) -> dict[str, int]:
        """Returns the sizes of files that `are_files` or `list_entries` has found."""


class LocalTree(DirectoryTree):
    def __init__(self, roots: DataRoots) -> None:
        super().__init__(roots)
        self._is_under_root: dict[str, bool] = {}
        self._entries: dict[str, DirectoryEntries] = {}

    def are_files(self, paths: Sequence[str]) -> list[bool]:
        return [self._is_file(path) for path in paths]

    def _is_file(self, path: str) -> bool:
        # Resolving the symbolic links of every path would dominate the time for a long list.
        directory = path.rpartition("/")[0] or "/"
        if directory not in self._is_under_root:
            self._is_under_root[directory] = self.roots.contains(os.path.realpath(directory))
        if not self._is_under_root[directory]:
            self.roots.resolve_path(path)
        try:
            mode = os.lstat(path).st_mode
        except OSError:
            return False
        return not (os.path.isdir(self.roots.resolve_path(path)) if stat.S_ISLNK(mode) else stat.S_ISDIR(mode))

    def list_entries(self, directory: str, recursive: bool) -> DirectoryEntries:
        if directory not in self._entries:
            self._entries[directory] = self._list_directory(directory)
        return self._entries[directory]

    def _list_directory(self, directory: str) -> DirectoryEntries:
        try:
            with os.scandir(self.roots.resolve_path(directory)) as entries:
                return [(entry.name, entry.is_dir()) for entry in entries]
        except PermissionError as error:
            raise PermissionDeniedError(f"cannot list {directory!r}: {error.strerror}") from None
        except FileNotFoundError, NotADirectoryError:
            return []
        except OSError as error:
            raise NotFoundError(f"cannot list {directory!r}: {error.strerror}") from None

    def get_sizes(self, files: Sequence[str]) -> dict[str, int]:
        sizes = {}
        for path in track_progress("pinning", "files", files):
            try:
                status = os.lstat(path)
                sizes[path] = (
                    os.stat(self.roots.resolve_path(path)) if stat.S_ISLNK(status.st_mode) else status
                ).st_size
            except OSError as error:
                raise NotFoundError(f"cannot read {path!r}: {error.strerror}") from None
        return sizes


class BucketTree(DirectoryTree):
    """Slashes in keys delimit directories. One listing can cover a whole subtree."""

    def __init__(self, roots: DataRoots) -> None:
        super().__init__(roots)
        self._sizes: dict[str, int] = {}
        #: The entries seen so far in each directory, as an ordered set. It is complete for the listed directories.
        self._entries: dict[str, dict[tuple[str, bool], None]] = defaultdict(dict)
        self._listed_directories: set[str] = set()
        #: An object with an unsupported key appears at its normalized path, so that patterns match it like any other.
        self._unsupported_urls: dict[str, str] = {}

    def are_files(self, paths: Sequence[str]) -> list[bool]:
        return map_concurrently(self._is_file, paths)

    def _locate_object(self, url: str) -> tuple[Bucket | HubRepository, str]:
        return self.roots.locate_repository(url) if is_hub_url(url) else self.roots.locate_object(url)

    def _is_file(self, path: str) -> bool:
        bucket, key = self._locate_object(path)
        meta = bucket.head_object(key) if key else None
        if meta is not None:
            self._sizes[path], self.etags[path] = meta["size"], meta["e_tag"] or ""
        # Some tools create an empty object as a directory marker.
        return meta is not None and (meta["size"] > 0 or not self.list_entries(path, False))

    def list_entries(self, directory: str, recursive: bool) -> DirectoryEntries:
        if directory not in self._listed_directories:
            try:
                self._list_directory(directory, recursive)
            except UnsupportedKeyError:
                if not recursive:
                    raise
                self._list_directory(directory, recursive=False)  # The key may be in a subdirectory that is not needed.
        return [*self._entries[directory]]

    def get_sizes(self, files: Sequence[str]) -> dict[str, int]:
        if urls := [self._unsupported_urls[path] for path in files if path in self._unsupported_urls]:
            others = f" and {len(urls) - 1:,} more" if len(urls) > 1 else ""
            raise InvalidArgumentError(
                f"cannot read {urls[0]!r}{others}: a key with a control character, or with a segment that is empty, "
                "'.' or '..', is unsupported; rename the object, or give paths that do not match it"
            )
        return {path: self._sizes[path] for path in files}

    def _list_directory(self, parent: str, recursive: bool) -> None:
        bucket, prefix = self._locate_object(parent)
        sizes: dict[str, int] = {}
        directories: set[str] = set()
        for key, size, etag in bucket.list_objects(prefix, recursive=recursive):
            path = url = f"{bucket.url}/{key}"
            if not url.startswith(parent + "/"):
                continue
            if not is_supported_key(key):
                if not size:
                    continue
                name = "/".join(part for part in url[len(parent) :].split("/") if part not in ("", ".", ".."))
                path = f"{parent}/{name or 'unnamed'}"
                self._unsupported_urls[path] = url
            if size is not None:
                if size and etag:
                    self.etags[path] = etag
                sizes[path] = size or sizes.get(path, 0)  # The marker "a/b/" must not hide the size of a file "a/b".
                self.roots.settings.enforce_limit("max_files", len(sizes), "the number of objects listed is at least")
                path = path.rpartition("/")[0]
            while path != parent and path not in directories:
                directories.add(path)
                path = path.rpartition("/")[0]
        # The marker "a/b/" of an empty directory is listed as an empty object "a/b", which does not exist.
        empty_paths = [path for path, size in sizes.items() if not size and path not in directories]
        metadata = map_concurrently(lambda path: bucket.head_object(path[len(bucket.url) + 1 :]), empty_paths)
        directories.update(path for path, meta in zip(empty_paths, metadata, strict=True) if meta is None)
        files = [path for path, size in sizes.items() if size or path not in directories]
        for paths, is_directory in ((files, False), (directories, True)):
            for path in paths:
                directory, _, name = path.rpartition("/")
                self._entries[directory][name, is_directory] = None
        self._sizes.update(sizes)
        self._listed_directories.update([parent, *directories] if recursive else [parent])
