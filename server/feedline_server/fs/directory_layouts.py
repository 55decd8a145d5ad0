"""Directory layouts that determine a dataset's rows: table formats, Hugging Face datasets, splits and shard sets."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable

from feedline.errors import DataLossError, InvalidArgumentError, PermissionDeniedError
from feedline_server.fs.directory_tree import DirectoryTree
from feedline_server.fs.file import FileVersionTable
from feedline_server.fs.file_selection import FileSelection
from feedline_server.fs.hive import split_partitions
from feedline_server.fs.open_file import open_file

#: Table formats, by the directories that mark one of their tables.
_TABLE_FORMATS = {
    (".hoodie",): "a Hudi table",
    ("_versions", "data"): "a Lance table",
    ("snapshot", "manifest"): "a Paimon table",
    ("_spark_metadata",): "the output of a Spark stream",
}
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|valid|val|dev|eval)(?:ing|ation|uation)?(?![a-z])", re.IGNORECASE)
_SHARD_NAME = re.compile(r"(.*[-_.])\d+-of-(\d+)(\.[^/]*)?")
_MAP_CACHE_NAME = re.compile(r".*/cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


def apply_directory_layout(
    tree: DirectoryTree, base: str, directories: Iterable[str], paths: list[str], selection: FileSelection
) -> list[str]:
    """Returns those of `paths` that hold the dataset's rows. They were found in `directories`, under `base`.

    Raises InvalidArgumentError where reading them all would give rows that the dataset does not have.
    """
    if not selection.is_opaque:
        for directory in sorted({*directories, *_get_table_ancestors(tree, base)}):
            _reject_table_format(tree, directory)
        paths = _select_hugging_face_files(tree, paths)
        _reject_mixed_shard_sets(paths)
    _reject_mixed_splits(base, paths, selection)
    return paths


def _get_table_ancestors(tree: DirectoryTree, directory: str) -> list[str]:
    """Returns the directories under a data root that could be a table with `directory` as a partition or its data."""
    table = split_partitions(directory)[0]
    candidates = [table, table.removesuffix("/data")]
    return [candidate for candidate in candidates if candidate and tree.roots.contains(candidate)]


def _reject_table_format(tree: DirectoryTree, directory: str) -> None:
    try:
        names = {name for name, is_directory in tree.list_entries(directory, recursive=False) if is_directory}
    except PermissionDeniedError:  # An ancestor that the server may not list.
        return
    formats = [description for markers, description in _TABLE_FORMATS.items() if names.issuperset(markers)]
    if "metadata" in names:
        metadata = tree.list_entries(os.path.join(directory, "metadata"), recursive=False)
        formats += ["an Iceberg table" for name, _ in metadata if ".metadata.json" in name]
    if "_delta_log" in names:
        raise InvalidArgumentError(
            f"{directory} is a Delta Lake table, whose files include deleted and replaced rows; use read_delta"
        )
    if formats:
        raise InvalidArgumentError(
            f"{directory} is {formats[0]}, which is unsupported: its files include deleted and replaced rows. "
            "Write the table's current rows to plain Parquet files with its own library, and read those"
        )


def _select_hugging_face_files(tree: DirectoryTree, paths: list[str]) -> list[str]:
    """Leaves out the Arrow files that `Dataset.map` caches, and those that a `save_to_disk` directory does not list."""
    by_directory = defaultdict(set)
    for path in paths:
        if path.endswith(".arrow"):
            by_directory[os.path.dirname(path)].add(path)
    excluded = set[str]()
    for directory, arrow_paths in by_directory.items():
        names = {name for name, _ in tree.list_entries(directory, recursive=False)}
        listed = _read_data_files(tree, directory, names) if "state.json" in names else None
        if listed is None:
            listed = {path for path in arrow_paths if not _MAP_CACHE_NAME.fullmatch(path)}
        if listed & arrow_paths:
            excluded |= arrow_paths - listed
    parents = sorted({os.path.dirname(directory) for directory in by_directory}) if len(by_directory) > 1 else []
    for parent in filter(tree.roots.contains, parents):
        splits = sorted(directory for directory in by_directory if os.path.dirname(directory) == parent)
        if len(splits) > 1 and ("dataset_dict.json", False) in tree.list_entries(parent, recursive=False):
            raise InvalidArgumentError(
                f"{parent} holds a Hugging Face DatasetDict, whose splits would be mixed; "
                f"name the directory of one: {', '.join(map(repr, splits))}"
            )
    return [path for path in paths if path not in excluded] if excluded else paths


def _read_data_files(tree: DirectoryTree, directory: str, names: set[str]) -> set[str] | None:
    """Returns the paths that a `save_to_disk` directory's state.json lists, or None if it is another state.json."""
    path = os.path.join(directory, "state.json")
    size = tree.get_sizes([path])[path]
    tree.roots.settings.enforce_limit("max_spec_bytes", size, f"{path} takes")
    text = open_file(path, size, FileVersionTable(1), 0, tree.roots).read_at(0, size).tobytes()
    if b'"_data_files"' not in text:
        return None
    try:
        state = json.loads(text)
        listed = {str(entry["filename"]) for entry in state["_data_files"]}
    except (ValueError, KeyError, TypeError) as error:
        raise DataLossError(f"{path} is corrupt ({error!r}); save the dataset again") from None
    if state.get("_indices_data_files"):
        raise InvalidArgumentError(
            f"{path} selects rows by an index file, which is unsupported; save the dataset again"
        )
    if missing := sorted(listed - names):
        raise DataLossError(f"{directory} lacks {missing[0]}, which its state.json lists; copy the whole directory")
    return {os.path.join(directory, name) for name in listed}


def _reject_mixed_shard_sets(paths: list[str]) -> None:
    """Writing a dataset again with another number of shards leaves the old shards beside the new ones."""
    shard_counts: dict[tuple[str, str], str] = {}
    for match in filter(None, (_SHARD_NAME.fullmatch(path) for path in paths if "-of-" in path)):
        prefix, shard_count, suffix = match.groups("")
        if (other_count := shard_counts.setdefault((prefix, suffix), shard_count)) != shard_count:
            globs = " and ".join(repr(f"{prefix}*-of-{count}{suffix}") for count in sorted([other_count, shard_count]))
            raise InvalidArgumentError(
                f"{globs} are two sets of shards, which may hold the same rows; give the glob of one as paths, "
                "or a list of both"
            )


def _reject_mixed_splits(base: str, paths: list[str], selection: FileSelection) -> None:
    """Rejects training files beside held-out ones, if most paths name a split. Opaque files' base names are ignored."""
    prefix = os.path.join(base, "")
    names = [path[len(prefix) :] for path in paths]
    if "train" not in "\n".join(names).lower():
        return
    globs: dict[str, str] = {}
    split_file_count = 0
    for name in sorted(names):
        parts = name.split("/")
        for depth, part in enumerate(parts[:-1] if selection.is_opaque else parts):
            match = _SPLIT_NAME.fullmatch(part) if selection.is_opaque else _SPLIT_NAME.search(part)
            if match and not (selection.has_partitions and "=" in part):
                split_file_count += 1
                globs.setdefault(match[1].lower(), prefix + "*/" * depth + _get_split_glob(match))
                break
    if "train" in globs and len(globs) > 1 and 2 * split_file_count >= len(paths):
        listed = ", ".join(f"{glob!r} for {split}" for split, glob in globs.items())
        raise InvalidArgumentError(
            f"{base} holds the splits {', '.join(globs)}, which would be merged; give one as paths: {listed}. "
            "To merge splits, give a list of these"
        )


def _get_split_glob(match: re.Match[str]) -> str:
    """Returns a glob of the split's name and its adjacent characters, with wildcards for the rest."""
    start, stop = max(match.start() - 1, 0), match.end() + 1
    return "*" * (start > 0) + re.sub(r"\d", "[0-9]", match.string[start:stop]) + "*" * (stop <= len(match.string))
