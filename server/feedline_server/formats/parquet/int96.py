"""INT96 timestamps, as Spark, Hive and Impala write them. Arrow reads nanoseconds, which wrap outside 1677 to 2262."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import Array
from feedline_server.columnar.columns import get_numeric_values
from feedline_server.columnar.layout import flatten_rows
from feedline_server.formats.arrow.columns import BatchConverter, find_leaves
from feedline_server.formats.base import FormatContext
from feedline_server.formats.parquet.reader import ParquetFile
from feedline_server.runtime.progress import track_progress

_MAX_MICROSECONDS = np.iinfo(np.int64).max // 1000
_SLICE_BYTES = 16 << 20


def needs_microseconds(files: Sequence[ParquetFile], context: FormatContext) -> bool:
    """Returns whether an INT96 value overflows nanoseconds. Raises if microseconds would lose digits."""
    files = [file for file in files if file.has_int96()]
    for overflowing in track_progress("checking INT96 timestamps", "files", files):
        if any(
            (np.abs(microseconds) >= _MAX_MICROSECONDS).any()
            for _, microseconds in _iterate_int96_values(overflowing, context, "us")
        ):
            break
    else:
        return False
    for file in track_progress("checking INT96 timestamps", "files", files):
        for (name, microseconds), (_, nanoseconds) in zip(
            _iterate_int96_values(file, context, "us"), _iterate_int96_values(file, context, "ns"), strict=True
        ):
            if (nanoseconds != microseconds * 1000).any():  # Both sides overflow identically.
                raise InvalidArgumentError(
                    f"{overflowing.file.path} has INT96 timestamps outside the years 1677 to 2262, and column {name!r} "
                    f"of {file.file.path} has nanoseconds. No int64 holds both, so this is unsupported; write the "
                    "files again with timestamp[us], or leave the column out of columns="
                )
    return True


def _iterate_int96_values(file: ParquetFile, context: FormatContext, unit: str) -> Iterator[tuple[str, Array]]:
    """Yields the name and some values of each INT96 column that `file` reads. The stream reports any corruption."""
    in_microseconds = ParquetFile(file.file, context, "us")
    # A column is INT96 if its type depends on the unit.
    leaves = {*find_leaves(in_microseconds.arrow_schema, True)} - {*find_leaves(file.arrow_schema, True)}
    leaves_read = sorted((leaf for leaf in leaves if leaf.name in file.schema), key=lambda leaf: leaf.name)
    parquet = in_microseconds if unit == "us" else ParquetFile(file.file, context, unit)
    parquet.set_converter(BatchConverter(leaves_read, {"*": 0}))
    for chunk_index, chunk_rows in enumerate(parquet.chunk_row_counts):
        decoder = parquet.open_decoder(chunk_index, 0)
        step = max(decoder.get_max_rows(_SLICE_BYTES), 1)
        with suppress(DataLossError):
            for start in range(0, chunk_rows, step):
                for name, column in decoder.advance(min(step, chunk_rows - start))().columns.items():
                    yield name, get_numeric_values(flatten_rows(column).items)
