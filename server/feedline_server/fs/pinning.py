"""Pins a listing of files, and checks or compares pins later."""

import hashlib
import itertools

import numpy as np

from feedline.errors import FailedPreconditionError, FeedlineError, InvalidArgumentError, UnavailableError
from feedline.v1.store_pb2 import Pins
from feedline_server.common.digest import copy_without_fields
from feedline_server.fs.checksums import get_covered_sizes, is_pinned_by_etag
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.directory_tree import BucketTree
from feedline_server.fs.file import REPIN_HINT, File
from feedline_server.fs.file_set import UNVERIFIED_CHANGE_MESSAGE, FileSet
from feedline_server.fs.listing import Listing

# Changing one of these three changes fingerprints.
_DIGESTED_FILE_COUNT = 128
_DIGEST_SAMPLE_COUNT = 8
_DIGEST_SAMPLE_BYTES = 8192

#: The number of files that a resume checks up front. The others are checked when they are read.
_RESUME_CHECK_FILES, _RESUME_CHECK_OBJECTS = 1 << 16, 1 << 10


def pin_files(pins: Pins, roots: DataRoots, listing: Listing) -> FileSet:
    """Writes the names, sizes, versions, checksums and digests of the listed files into `pins`."""
    pins.base, prefix_length = get_common_directory(min(listing.paths), max(listing.paths))
    try:
        pins.names.extend([path[prefix_length:] for path in listing.paths])
    except ValueError:
        invalid = next(path for path in listing.paths if path != path.encode(errors="replace").decode())
        raise InvalidArgumentError(f"the file name {invalid!r} is not UTF-8; rename the file") from None
    if not prefix_length:
        raise InvalidArgumentError(
            f"{min(listing.paths)} and {max(listing.paths)} are in different kinds of storage; read each with a "
            "source of its own, and concatenate those"
        )
    pins.sizes.extend([listing.sizes[path] for path in listing.paths])
    pins.base_directories.extend(sorted(listing.base_directories))
    files = FileSet(pins, roots)
    files.pin_versions(listing.etags)
    file_indices = _get_evenly_spaced_indices(len(files) - 1, _DIGESTED_FILE_COUNT)
    pins.digests.update(dict(zip(file_indices, files.map_files(_digest_file, file_indices), strict=True)))
    if len(file_indices) < len(files):
        identities = pins.versions.modified if is_pinned_by_etag(pins) else pins.versions.checksums
        pins.checksum_digest = hashlib.blake2b(identities, digest_size=16).digest()
    return files


def open_pinned_files(pins: Pins, roots: DataRoots) -> FileSet:
    """Checks the pins' digests. Pins without versions, as in format 1, get those of the files as they are now."""
    files, file_indices = FileSet(pins, roots), sorted(pins.digests)
    if not pins.HasField("versions"):
        tree = BucketTree(roots)
        if is_pinned_by_etag(pins) and roots.contains(pins.base):
            tree.list_entries(pins.base, recursive=True)
        files.pin_versions(tree.etags)
    for file_index, digest in zip(file_indices, files.map_files(_digest_file, file_indices), strict=True):
        if digest != pins.digests[file_index]:
            raise FailedPreconditionError(f"{files.get_path(file_index)} has changed since it was pinned. {REPIN_HINT}")
    return files


def repin_files(pins: Pins, roots: DataRoots) -> None:
    """Writes the files' current versions into `pins`. Raises if a size, a digest or a checksum has changed."""
    current = copy_without_fields(pins, "versions")
    open_pinned_files(current, roots)
    if change := find_content_change(pins, current, trust_samples=True):
        raise FailedPreconditionError(f"in {pins.base}, {change} than when it was pinned. {REPIN_HINT}")
    pins.versions.CopyFrom(current.versions)


def are_files_current(files: FileSet) -> bool:
    """Returns False if a sample of the files, or an earlier read, shows a change."""
    try:
        files.check_files(sorted(files.pins.digests))
    except UnavailableError:
        raise  # Planning again would only repeat the timeout.
    except FeedlineError:
        return False
    return not files.has_changed


def check_files_for_resume(files: FileSet) -> None:
    """Raises FailedPreconditionError if a file has changed, even one that the stream would not read again."""
    if len(files) > _DIGESTED_FILE_COUNT:  # `are_files_current` has checked the others.
        count = min(len(files), _RESUME_CHECK_OBJECTS if files.is_remote else _RESUME_CHECK_FILES)
        files.check_files(_get_evenly_spaced_indices(len(files) - 1, count))


def find_content_change(old: Pins, new: Pins, trust_samples: bool) -> str | None:
    """Describes how the contents of files with equal names and sizes differ, or returns None if they do not.

    Unless `trust_samples`, a file whose checksum is of a sample must also have kept its modification time.
    """
    if not old.HasField("versions"):
        return None
    differs = np.frombuffer(old.versions.checksums, "<u4") != np.frombuffer(new.versions.checksums, "<u4")
    if differs.any():
        return f"{new.names[int(differs.argmax())]} has other contents"
    differs = np.frombuffer(old.versions.modified, "<u8") != np.frombuffer(new.versions.modified, "<u8")
    differs &= get_covered_sizes(new) < np.array(new.sizes, np.int64)
    return (
        f"{new.names[int(differs.argmax())]} {UNVERIFIED_CHANGE_MESSAGE}"
        if differs.any() and not trust_samples
        else None
    )


def get_common_directory(first: str, last: str) -> tuple[str, int]:
    """Returns the deepest common directory of two paths or URLs, and the length of that prefix with its slash."""
    pairs = zip(first.split("/")[:-1], last.split("/")[:-1], strict=False)  # os.path.commonpath would corrupt a URL.
    length = sum(len(name) + 1 for name, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    prefix = first[:length]
    return prefix if prefix.endswith("://") else prefix[:-1] or "/", length


def _get_evenly_spaced_indices(last: int, count: int) -> list[int]:
    """Returns up to `count` evenly spaced indices from 0 to `last`, inclusive."""
    return sorted({last * step // (count - 1) for step in range(count)})


def _digest_file(file: File) -> bytes:
    """Returns a digest of evenly spaced samples, including both ends. They cover all of a file of up to 64 KiB."""
    if file.content_id:
        return file.content_id
    size = min(file.size, _DIGEST_SAMPLE_BYTES)
    starts = np.array(_get_evenly_spaced_indices(file.size - size, _DIGEST_SAMPLE_COUNT))
    return hashlib.blake2b(file.read_uncached(starts, np.full(len(starts), size)).data, digest_size=16).digest()
