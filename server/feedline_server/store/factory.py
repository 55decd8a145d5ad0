"""Opens the store that --store names."""

from pathlib import Path

from feedline_server.fs.data_roots import is_url
from feedline_server.store.base import Store
from feedline_server.store.layout import open_directory_store


def open_store(location: str) -> Store:
    if is_url(location):
        from feedline_server.store.bucket import BucketStore

        return BucketStore(location)
    return open_directory_store(Path(location))
