"""Opens a path or a URL as a File."""

from feedline_server.fs.data_roots import DataRoots, is_url
from feedline_server.fs.file import File, FileVersionTable
from feedline_server.fs.hub_urls import is_hub_url
from feedline_server.fs.local_file import LocalFile


def open_file(
    path: str,
    size: int,
    version_table: FileVersionTable,
    file_index: int,
    roots: DataRoots,
    fits_range_cache: bool = True,
) -> File:
    """`file_index` indexes `version_table`. `fits_range_cache` is whether the file's whole source fits that cache."""
    if not is_url(path):
        return LocalFile(path, size, version_table, file_index, roots)
    if is_hub_url(path):
        from feedline_server.fs.hub_file import HubFile

        return HubFile(path, size, version_table, file_index, roots)
    from feedline_server.fs.object_file import ObjectFile

    return ObjectFile(path, size, version_table, file_index, roots, fits_range_cache)
