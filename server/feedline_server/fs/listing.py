"""Expands a spec's paths into files. The rules are the same for local paths and bucket URLs."""

import fnmatch
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import bracex

from feedline.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from feedline_server.fs.data_roots import DataRoots, is_url, join_path, normalize_path
from feedline_server.fs.directory_layouts import apply_directory_layout
from feedline_server.fs.directory_tree import BucketTree, DirectoryTree, LocalTree
from feedline_server.fs.file_selection import FileSelection, is_tool_directory
from feedline_server.fs.hive import sort_paths
from feedline_server.fs.hub_urls import HubUrl

_WILDCARD = re.compile(r"[*?[]")


@dataclass
class Listing:
    """The files that a list of patterns matches. All paths are absolute, or URLs."""

    #: In reading order. A file that is named twice is in it twice.
    paths: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    #: The ETags from the bucket's listing, by URL.
    etags: dict[str, str] = field(default_factory=dict)
    #: The directories that the patterns name, and those in which their globs begin.
    base_directories: set[str] = field(default_factory=set)
    #: Every directory that was searched, those without a matching file included.
    directories: set[str] = field(default_factory=set)


def find_files(roots: DataRoots, patterns: Sequence[str], selection: FileSelection) -> Listing:
    """Lists the files that `patterns` name, match or contain.

    Patterns keep their order, and the files of each are sorted. If directories or globs overlap with other patterns,
    the patterns describe a set, which is sorted as a whole.
    """
    if not patterns:
        raise InvalidArgumentError("paths is empty; give a file, a directory or a glob")
    commits: dict[HubUrl, str] = {}
    paths = [get_absolute_path(roots, pattern, commits) for pattern in patterns]
    tree = _create_tree(roots, paths)
    matcher = _PatternMatcher(tree, selection)
    listing = matcher.listing
    for pattern, path, is_file in zip(patterns, paths, tree.are_files(paths), strict=True):
        if not (matches := [path] if is_file else matcher.match_pattern(path)):
            location = "" if os.path.isabs(pattern) or is_url(pattern) else f" in {roots.directories[0]}"
            raise NotFoundError(f"no file matches {pattern!r}{location}")
        listing.paths += matches
        roots.settings.enforce_limit("max_files", len(listing.paths), "the number of files is")
    distinct_paths = [*dict.fromkeys(listing.paths)]
    if listing.base_directories and len(distinct_paths) < len(listing.paths):
        listing.paths = sort_paths(distinct_paths, selection.has_partitions)
    listing.sizes, listing.etags = tree.get_sizes(distinct_paths), tree.etags
    return listing


def find_named_files(roots: DataRoots, paths: Sequence[str], directory: str) -> Listing:
    """Lists those of the distinct, absolute `paths` that are files. `directory` is the listing's base directory."""
    tree = _create_tree(roots, paths)
    files = [*itertools.compress(paths, tree.are_files(paths))]
    return Listing(files, tree.get_sizes(files), tree.etags, {directory})


def _create_tree(roots: DataRoots, paths: Sequence[str]) -> DirectoryTree:
    remote_count = sum(map(is_url, paths))
    if 0 < remote_count < len(paths):
        raise InvalidArgumentError(
            "paths has both local files and bucket URLs; use one source for each, and concatenate those"
        )
    return BucketTree(roots) if remote_count else LocalTree(roots)


def get_absolute_path(roots: DataRoots, pattern: str, commits: dict[HubUrl, str] | None = None) -> str:
    """A relative `pattern` resolves in the first data root. Calls that share `commits` pin a Hub branch once."""
    path = join_path(roots.directories[0] if roots.directories else "", pattern)
    if not roots.directories:
        roots.resolve_path(pattern)
    return roots.pin_revision(path, {} if commits is None else commits)


class _PatternMatcher:
    def __init__(self, tree: DirectoryTree, selection: FileSelection) -> None:
        self._tree, self._selection = tree, selection
        self.listing = Listing()

    def match_pattern(self, path: str) -> list[str]:
        """Returns the files of a directory or a glob. Braces are expanded only if `path` matches nothing literally."""
        if (files := self._match_path(path)) or "{" not in path:
            return sort_paths(files, self._selection.has_partitions)
        start = self._get_root_length(path)
        try:
            expansions = bracex.expand(path[start:], keep_escapes=True, limit=self._tree.roots.settings.max_files)
        except bracex.ExpansionLimitException:
            raise ResourceExhaustedError(f"the braces in {path!r} give more paths than --max-files allows") from None
        expansions = [normalize_path(path[:start] + expansion) for expansion in expansions]
        # In `*.{jpg,png}` the braces are alternatives. In `{00..99}.tar` they are a list, and each entry must exist.
        are_alternatives = _WILDCARD.search(path, start, path.rfind("{")) is not None
        for expansion, is_file in zip(expansions, self._tree.are_files(expansions), strict=True):
            matches = [expansion] if is_file else self._match_path(expansion)
            if not matches and not are_alternatives and expansion != path:
                raise NotFoundError(f"no file matches {expansion!r}, which is part of {path!r}")
            files += sort_paths(matches, self._selection.has_partitions)
        return sort_paths([*set(files)], self._selection.has_partitions) if are_alternatives else files

    def _get_root_length(self, path: str) -> int:
        """Wildcards and braces in the name of a data root, or above it, are plain text."""
        return max(
            (len(root) for root in self._tree.roots.directories if (path + "/").startswith(root + "/")), default=0
        )

    def _match_path(self, path: str) -> list[str]:
        """Returns the files in the directory `path`, or else those that it matches as a glob."""
        base, directories = path, set[str]()
        files = self._list_directory(path, frozenset(), directories)
        if not files and (wildcard := _WILDCARD.search(path, self._get_root_length(path))):
            separator = path.rfind("/", 0, wildcard.start())
            base, parts, directories = path[:separator] or "/", path[separator + 1 :].split("/"), set()
            while (
                len(parts) > 1
                and parts[0] != "**"
                and (parts[0], True) in self._tree.list_entries(base, recursive=True)
            ):
                base = os.path.join(base, parts.pop(0))  # A directory such as `[raw]` is itself, not a glob.
            visited: set[tuple[str, int]] = set()
            for match, ancestors in dict(self._match_glob(base, parts, frozenset(), visited)).items():
                is_directory = ancestors is not None
                if parts[-1].startswith("_") or not self._selection.is_hidden(match, is_directory):
                    files += [match] if ancestors is None else self._list_directory(match, ancestors, directories)
            directories.update(directory for directory, _ in visited)
        if not files:
            return []
        self.listing.base_directories.add(base)
        self.listing.directories |= directories
        return apply_directory_layout(self._tree, base, directories, files, self._selection)

    def _match_glob(
        self, directory: str, parts: list[str], ancestors: frozenset[str], visited: set[tuple[str, int]]
    ) -> Iterator[tuple[str, frozenset[str] | None]]:
        """Yields each matching file with None, and each matching directory with the real paths that `**` traversed.

        Unlike the standard library's glob, it lists no directory outside the roots and follows no cycle of links.
        """
        (part, *rest), real_path = parts, self._tree.roots.resolve_path(directory)
        if (directory, len(parts)) in visited or (part == "**" and real_path in ancestors):
            return
        visited.add((directory, len(parts)))
        prefix, entries = (
            os.path.join(directory, ""),
            self._tree.list_entries(directory, recursive=part == "**" or bool(rest)),
        )
        if part == "**" and rest:
            yield from self._match_glob(
                directory, rest, ancestors | {real_path} if rest[0] != "**" else ancestors, visited
            )
        is_literal = "[" in part and any(name == part for name, _ in entries)
        matches = re.compile(re.escape(part) + r"\Z" if is_literal else fnmatch.translate(part)).match
        for name, is_directory in entries:
            if (part[0] != name[0] and (name[0] == "." or is_tool_directory(name))) or not matches(name):
                continue
            if part == "**" and is_directory:
                yield from self._match_glob(prefix + name, parts, ancestors | {real_path}, visited)
            elif not rest:
                yield prefix + name, ancestors if is_directory else None
            elif is_directory:
                yield from self._match_glob(prefix + name, rest, ancestors, visited)

    def _list_directory(self, directory: str, ancestors: frozenset[str], visited: set[str]) -> list[str]:
        """Returns the data files at any depth. Adds the directories that it lists to `visited`."""
        return self._selection.select_data_files(
            directory, [*self._walk_directory(directory, ancestors, visited)], self._tree
        )

    def _walk_directory(self, directory: str, ancestors: frozenset[str], visited: set[str]) -> Iterator[str]:
        real_path = self._tree.roots.resolve_path(directory)
        if real_path in ancestors:  # A link to an ancestor.
            return
        visited.add(directory)
        prefix = os.path.join(directory, "")
        for name, is_directory in self._tree.list_entries(directory, recursive=True):
            if self._selection.is_hidden(prefix + name, is_directory):
                continue
            if is_directory:
                yield from self._walk_directory(prefix + name, ancestors | {real_path}, visited)
            else:
                yield prefix + name
