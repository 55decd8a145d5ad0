"""Compares the pinned files of two versions."""

import os
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from feedline.v1.store_pb2 import Pins
from feedline_server.fs.checksums import get_covered_sizes
from feedline_server.fs.hub_urls import is_hub_url

_MAX_LISTED_ITEMS = 5


class _PinnedFile(NamedTuple):
    #: The path relative to its source's base directory.
    name: str
    size: int
    #: The number of bytes that `checksum` covers. It depends on the total size of the source.
    covered_size: int = 0
    #: Both are None in a plan of format 1.
    checksum: int | None = None
    modification_time: int | None = None


class FileChanges(NamedTuple):
    """The names of the files, relative to their base directories."""

    added: list[str]
    removed: list[str]
    changed: list[str]
    #: For each old file that was not removed, its index among the new ones.
    new_indices: list[int]

    def describe(self) -> str:
        """Returns the first few names of each kind, or "" if nothing differs."""
        names_by_kind = {"added": self.added, "removed": self.removed, "changed": self.changed}
        return "; ".join(f"{kind}: {format_list(names)}" for kind, names in names_by_kind.items() if names)


def format_list(items: list[str]) -> str:
    """Joins the first few items, and counts the others."""
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def compare_files(old: Iterable[Pins], new: Iterable[Pins]) -> FileChanges:
    old_files, new_files = _list_pinned_files(old), _list_pinned_files(new)
    if is_moved := old_files.keys().isdisjoint(new_files):  # The data may be a copy in another directory.
        old_files, new_files = (
            {(file.name, occurrence): file for (_, occurrence), file in files.items()}
            for files in (old_files, new_files)
        )

    def is_changed(old_file: _PinnedFile, new_file: _PinnedFile) -> bool:
        if old_file.size != new_file.size:
            return True
        if old_file.checksum is None or new_file.checksum is None:
            return False
        if old_file.covered_size == new_file.covered_size and old_file.checksum != new_file.checksum:
            return True
        is_verified = old_file.covered_size == new_file.covered_size == old_file.size
        return not (is_verified or is_moved) and old_file.modification_time != new_file.modification_time

    indices = {key: index for index, key in enumerate(new_files)}
    return FileChanges(
        added=[file.name for key, file in new_files.items() if key not in old_files],
        removed=[file.name for key, file in old_files.items() if key not in new_files],
        changed=[file.name for key, file in old_files.items() if key in new_files and is_changed(file, new_files[key])],
        new_indices=[indices[key] for key in old_files if key in indices],
    )


def _list_pinned_files(all_pins: Iterable[Pins]) -> dict[tuple[str, int], _PinnedFile]:
    """Returns the files by absolute path and occurrence, since a source may list a file several times."""
    files = {}
    for pins in all_pins:
        fields: list[list[Any]] = [[*pins.names], [*pins.sizes]]
        if pins.names and pins.HasField("versions"):
            fields.append(get_covered_sizes(pins).tolist())
            checksums = pins.versions.checksums, "<u4"
            # The version of a file on the Hub is a hash of its contents.
            fields.append(
                np.frombuffer(*(pins.versions.modified, "<u8") if is_hub_url(pins.base) else checksums).tolist()
            )
            fields.append(np.frombuffer(pins.versions.modified, "<u8").tolist())
        occurrences = Counter[str]()
        for values in zip(*fields, strict=True):
            file = _PinnedFile(*values)
            files[os.path.join(pins.base, file.name), occurrences[file.name]] = file
            occurrences[file.name] += 1
    return files
