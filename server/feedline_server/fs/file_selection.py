"""Selects a source's data files from a directory, by their names."""

import os
import re
from dataclasses import dataclass

from feedline.errors import InvalidArgumentError
from feedline_server.fs.directory_tree import DirectoryTree

EXPORT_MANIFEST_NAME = "_export.json"
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".lz4", ".xz")

#: Documentation, checksums and the metadata that dataset libraries write.
_METADATA_NAME = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|authors)([._-].*)?|makefile|dockerfile|\w+sums(\.txt)?"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|state|features|croissant|datapackage)\.json"
    r"|(.*[._-])?(meta|metadata|stats|statistics|manifest|index|schema|config|info)\.json"
    r"|(\w+\.)?labels\.txt|thumbs\.db|desktop\.ini|.*\.(crc|md5|sha\d+|lock|index)"
)
#: Suffixes that name a format. A reader of another format cannot read such a file.
_FORMAT_SUFFIXES = re.compile(
    r".*\.(parquet|parq|pq|arrows?|feather|ipc|npy|npz|tar|tgz|tfrecords?|bin|idx|csv|tsv|tab|jsonl|ndjson|jsonlines"
    r"|json|txt|md|rst|html|pdf|log|py|pyc|ipynb|sh|ya?ml|toml|ini|cfg|xml|pkl|pt|safetensors|model|h5|hdf5|xlsx?"
    r"|sqlite|db|avro|orc|jpe?g|png|webp|gif|bmp|tiff?|svg|wav|flac|mp3|opus|mp4)"
)


@dataclass(frozen=True)
class FileSelection:
    """The selection rules of one source. Suffixes are lowercase, and may be followed by a compression suffix."""

    #: The suffixes of the source's format. Empty: every file is data.
    suffixes: tuple[str, ...] = ()
    #: Suffixes of files that may or may not be in the format, such as .txt for CSV.
    ambiguous_suffixes: tuple[str, ...] = ()
    #: Whether the files' contents are opaque, as in read_files, so that names and metadata files imply no layout.
    is_opaque: bool = False
    #: Whether metadata files are left out although `suffixes` is empty.
    skips_metadata: bool = False
    #: Whether directories named key=value become columns.
    has_partitions: bool = False

    def is_hidden(self, path: str, is_directory: bool) -> bool:
        """True for hidden entries and markers such as _SUCCESS. Raises if a name with an underscore may be data."""
        directory, _, name = path.rpartition("/")
        if name[0] != "_" or "=" in name:
            return name[0] == "."
        if self.is_opaque and not is_directory:  # Cameras write names such as _DSC0001.JPG.
            return "." not in name or name == EXPORT_MANIFEST_NAME
        if is_directory:
            may_hold_data = self.is_opaque and not is_tool_directory(name)
        else:
            may_hold_data = name.lower().endswith(self._get_suffixes())
        if may_hold_data:
            glob = os.path.join(directory, "[!_]*" + ("" if is_directory else _get_suffix(name)))
            raise InvalidArgumentError(
                f"{path} may hold data, but its underscore marks it as hidden; give paths={glob!r} to leave it out, "
                f"or paths=[{glob!r}, {path!r}] to read it"
            )
        return True

    def select_data_files(self, directory: str, paths: list[str], tree: DirectoryTree) -> list[str]:
        """Returns those of a directory's `paths` that the source reads. Raises if another one may hold data too."""
        if not self.suffixes and not self.skips_metadata:
            return paths
        suffixes = self._get_suffixes()
        selected, unmatched_names = [], {}
        for path in paths:
            name = path.rpartition("/")[2].lower()
            if name.endswith(suffixes):
                selected.append(path)
            elif not _METADATA_NAME.fullmatch(name):
                unmatched_names[path] = name
        if not selected:
            return [*unmatched_names]
        candidates = []
        for path, name in unmatched_names.items():
            stem, suffix = os.path.splitext(name)
            stem = stem if suffix in COMPRESSION_SUFFIXES else name
            if stem != name and stem.endswith(self.ambiguous_suffixes):
                selected.append(path)  # Notes and metadata are not compressed, so b.json.gz beside a.jsonl is data.
            elif stem.endswith(self.ambiguous_suffixes) or not _FORMAT_SUFFIXES.fullmatch(stem):
                candidates.append(path)
        for path, size in tree.get_sizes(sorted(candidates)).items():
            if size:
                selected_glob = os.path.join(directory, "**", "*" + _get_suffix(selected[0]))
                raise InvalidArgumentError(
                    f"{path} may hold data, but is not named like the other files in {directory}; "
                    f"give paths={selected_glob!r} to leave it out, or paths=[{selected_glob!r}, {path!r}] to read it"
                )
        return selected

    def _get_suffixes(self) -> tuple[str, ...]:
        return tuple(
            suffix + compression_suffix
            for suffix in self.suffixes
            for compression_suffix in ("", *COMPRESSION_SUFFIXES)
        )


def is_tool_directory(name: str) -> bool:
    """Whether it is a directory in which an archiver or a table writer keeps copies, logs or unfinished files."""
    return name in ("_temporary", "_tmp", "_logs", "_delta_log", "_spark_metadata", "__MACOSX", "__pycache__")


def _get_suffix(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return os.path.splitext(stem)[1] + suffix if suffix in COMPRESSION_SUFFIXES else suffix
