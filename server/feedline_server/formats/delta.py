"""Delta Lake tables: the files and the partition values of one version, from the table's log."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import deltalake
import pyarrow as pa

from feedline.errors import InvalidArgumentError, NotFoundError
from feedline.v1 import tabular_pb2
from feedline_server.columnar.columns import Column
from feedline_server.formats.arrow.columns import BatchConverter, find_leaves
from feedline_server.formats.partitions import PartitionColumns
from feedline_server.fs.data_roots import DataRoots, is_url, join_path
from feedline_server.fs.directory_tree import LocalTree
from feedline_server.fs.hub_urls import is_hub_url
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext
from feedline_server.runtime.scheduler import blocking

#: The reader features that leave each row in a Parquet file as it is. The first two count only if they are in use.
_SUPPORTED_FEATURES = {
    "deletionVectors",
    "columnMapping",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}
#: A partition column of another type is read as strings.
_PARTITION_TYPES = {
    "boolean": pa.bool_(),
    "byte": pa.int8(),
    "short": pa.int16(),
    "integer": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
    "timestamp_ntz": pa.timestamp("us"),
}


class DeltaSnapshot(NamedTuple):
    version: int
    #: In the order in which they were written, so that a later version's new files come last.
    paths: list[str]
    #: JSON: for each partition column, its name, its Delta type and each file's value as text.
    partitions: bytes


def read_snapshot(roots: DataRoots, directory: str, version: int | None) -> DeltaSnapshot:
    _check_location(roots, directory)
    try:
        with blocking():
            options = {"allow_http": "true"} if is_url(directory) else None  # For an endpoint that the server has set.
            table = deltalake.DeltaTable(directory, version, options)
            actions = pa.table(table.get_add_actions(flatten=True))
    except deltalake.exceptions.TableNotFoundError:
        raise NotFoundError(f"{directory} is not a Delta Lake table: it has no commit in _delta_log") from None
    except (deltalake.exceptions.DeltaError, OSError, ValueError) as error:
        description = directory if version is None else f"version {version} of {directory}"
        raise InvalidArgumentError(f"cannot read {description}: {' '.join(str(error).split())}") from None
    if feature := _find_unsupported_feature(table, actions):
        raise InvalidArgumentError(
            f"{directory} uses {feature}, which is unsupported; write its rows to a table without that feature"
        )
    if not actions.num_rows:
        raise NotFoundError(f"version {table.version()} of {directory} has no data files")
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    types = {field["name"]: field["type"] for field in json.loads(table.schema().to_json())["fields"]}
    partitions = [
        (name, types[name], actions[f"partition.{name}"].cast(pa.string()).to_pylist())
        for name in table.metadata().partition_columns
    ]
    paths = [join_path(directory, unquote(path).removeprefix("file://")) for path in actions["path"].to_pylist()]
    return DeltaSnapshot(table.version(), paths, json.dumps(partitions).encode())


def _check_location(roots: DataRoots, directory: str) -> None:
    """The library reads the log by itself, so no link in it may lead out of the data roots."""
    if is_hub_url(directory):
        raise InvalidArgumentError("a Delta Lake table must be in a directory or a bucket")
    roots.resolve_path(log_directory := f"{directory}/_delta_log")
    for parent in () if is_url(directory) else (log_directory, f"{log_directory}/_sidecars"):
        tree = LocalTree(roots)
        tree.are_files([f"{parent}/{name}" for name, _ in tree.list_entries(parent, recursive=False)])


def _find_unsupported_feature(table: Any, actions: pa.Table) -> str | None:
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        return "column mapping"
    vector_columns = (actions[name] for name in actions.column_names if name.startswith("deletion_vector"))
    if any(column.null_count < len(column) for column in vector_columns):
        return "deletion vectors"
    return min({*(table.protocol().reader_features or ())} - _SUPPORTED_FEATURES, default=None)


class DeltaPartitions(PartitionColumns):
    """The values come from the log. The directories of the files need not have them."""

    def __init__(self, pinned: bytes, spec: tabular_pb2.ReadDelta, is_enabled: bool) -> None:
        partitions: Sequence[tuple[str, str, list[str | None]]] = json.loads(pinned) if is_enabled else []
        batch = pa.record_batch(
            {
                name: pa.array(values, pa.string()).cast(_PARTITION_TYPES.get(type_name, pa.string()))
                for name, type_name, values in partitions
                if name in spec.columns or not spec.columns
            }
        )
        fill_null = {name: value for name, value in spec.fill_null.items() if name in ("*", *batch.schema.names)}
        converter = BatchConverter([*find_leaves(batch.schema, flatten_tensors=False)], fill_null)
        self.schema, self._columns = converter.schema, converter.convert(batch).columns

    def pin_base_partitions(self, names: Iterable[str], context: PlanContext) -> None:
        pass

    def take_columns(self, names: Iterable[str], file_indices: Int64Array) -> dict[str, Column]:
        return {name: self._columns[name].take(file_indices) for name in names}
