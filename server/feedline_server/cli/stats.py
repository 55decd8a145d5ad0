"""feedline stats"""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

from feedline import INFINITE, Client
from feedline._stream.receiver import StreamOptions
from feedline._wire.info import DatasetInfo
from feedline.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from feedline_server.cli.options import (
    DatasetNameArgument,
    EpochOption,
    JsonOption,
    VersionOption,
    create_option,
    with_client,
)
from feedline_server.cli.output import print_json, print_table
from feedline_server.cli.progress import ProgressDisplay, ProgressItem
from feedline_server.common.validation import select_columns

if TYPE_CHECKING:
    from feedline_server.cli.column_statistics import ColumnStatistics

_BLOCK_BYTES = 4 << 20
_COMMON_VALUE_COUNT = 10
_TABLE_FIELDS = ("type", "count", "missing", "distinct", "min", "max", "mean", "std")
_PROGRESS_INTERVAL_SECONDS = 0.2


@with_client
def stats(
    client: Client,
    name: DatasetNameArgument,
    column: Annotated[list[str] | None, create_option("column", "Count only this column. Repeatable.")] = None,
    limit: Annotated[int | None, create_option("limit", "Read only this many elements. Default: all.", min=1)] = None,
    vocabulary_directory: Annotated[
        Path | None,
        create_option("vocabulary-dir", "Write COLUMN.txt there for each --column, the most frequent value first."),
    ] = None,
    min_count: Annotated[int, create_option("min-count", "Leave rarer values out of the vocabularies.", min=1)] = 1,
    max_distinct: Annotated[
        int, create_option("max-distinct", "Stop counting the values of a column that has more.", min=1)
    ] = 10_000_000,
    epoch: EpochOption = 0,
    version: VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Read a dataset, and show each column's counts, range, mean and standard deviation. It can write vocabularies."""
    from feedline_server.cli.column_statistics import ColumnStatistics

    info = client.describe(name, version=version)
    if info.cardinality is INFINITE and limit is None:
        raise InvalidArgumentError(f"dataset {name!r} has no end; give --limit")
    if vocabulary_directory and not column:
        raise InvalidArgumentError("--vocabulary-dir needs the columns; give --column for each")
    schema = select_columns(info.schema, column or info.schema)
    statistics = {name: ColumnStatistics(type, bool(info.batch_size), max_distinct) for name, type in schema.items()}
    for column_name, column_statistics in statistics.items() if vocabulary_directory else ():
        if not column_statistics.counts or schema[column_name].dtype == "bool":
            raise InvalidArgumentError(
                f"column {column_name!r} is {schema[column_name]}; a vocabulary has strings or integers"
            )
    element_count = _read_elements(client, info, epoch, limit or 2**63, statistics)
    summaries = {name: column.summarize(_COMMON_VALUE_COUNT) for name, column in statistics.items()}
    for column_name, column_statistics in statistics.items():
        if vocabulary_directory:
            _write_vocabulary(
                vocabulary_directory / f"{quote(column_name, safe=' ')}.txt", column_statistics, min_count
            )
    if as_json:
        print_json({"name": name, "version": info.version, "elements": element_count, "columns": summaries})
        return
    print(f"{element_count:,} elements\n")
    rows = (
        [name, *(_format_cell(summary.get(field)) for field in _TABLE_FIELDS)] for name, summary in summaries.items()
    )
    header = [field.upper() for field in ("column", *_TABLE_FIELDS)]
    print_table(header, rows, right_aligned=header[2:])


def _read_elements(
    client: Client, info: DatasetInfo, epoch: int, limit: int, statistics: dict[str, ColumnStatistics]
) -> int:
    """Returns the number of elements that it has added to `statistics`."""
    from feedline_server.exports.blocks import BlockStream

    count, block_rows, display_time = 0, 1, time.monotonic()
    total = min(limit, info.cardinality) if isinstance(info.cardinality, int) else None
    with (
        ProgressDisplay() as display,
        BlockStream(client, info.name, StreamOptions(version=info.version, epoch=epoch)) as stream,
    ):
        while (block := stream.read_block(min(block_rows, limit - count))).row_count:
            for name, column in statistics.items():
                column.add_column(block.columns[name])
            count += block.row_count
            block_rows = min(_BLOCK_BYTES * block.row_count // max(block.nbytes, 1) + 1, 16 * block_rows)
            if time.monotonic() > display_time + _PROGRESS_INTERVAL_SECONDS:
                display.show([ProgressItem(f"reading {info.name}", total and count / total, f"{count:,} elements")])
                display_time = time.monotonic()
    return count


def _write_vocabulary(path: Path, statistics: ColumnStatistics, min_count: int) -> None:
    if not statistics.counts or (counts := statistics.counts.get_sorted_counts()) is None:
        raise ResourceExhaustedError(f"cannot write {path}: the column has no rows, or more values than --max-distinct")
    entries = [*map(str, counts["values"].filter(counts["counts"].to_numpy() >= min_count).to_pylist())]
    for entry in (entry for entry in entries if "\n" in entry or "\r" in entry):
        raise InvalidArgumentError(
            f"cannot write {path}: the value {entry!r:.80} has a line break; replace it with map"
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(entry + "\n" for entry in entries), encoding="utf-8")
    except OSError as error:
        raise FailedPreconditionError(f"cannot write {path}: {error.strerror}") from None


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_format_cell, value[:4])) + " ..." * (len(value) > 4)
    return (
        ""
        if value is None
        else value
        if isinstance(value, str)
        else format(value, ".6g" if isinstance(value, float) else ",")
    )
