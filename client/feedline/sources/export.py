"""The source that reads the output of `feedline export`."""

import os

from feedline.dataset import Dataset


def read_export(
    path: str | os.PathLike[str],
    *,
    shuffle_parts: bool = False,
    seed: int = 0,
    reshuffle: bool | None = None,
    interleave: int | None = None,
) -> Dataset:
    """Reads the finished export in the directory `path`, with the original column types. The result is indexed.

    The keyword arguments order its row groups, as for `read_parquet`.
    """
    options = {"shuffle_parts": shuffle_parts, "seed": seed, "reshuffle": reshuffle, "interleave": interleave}
    return Dataset("read_export", path=os.fspath(path), options=options)
