"""Feedline's client: build a pipeline, create it on a server, stream it, and resume it exactly."""

from feedline._builder.lookups import Cell
from feedline._builder.records import Feature
from feedline._wire.activity import Activity, StreamInfo
from feedline._wire.info import INFINITE, UNKNOWN, DatasetInfo, SnapshotInfo
from feedline._wire.provenance import RowOrigin, SourceProgress
from feedline._wire.values import Ragged, Sparse
from feedline.aio import AsyncClient, AsyncStream
from feedline.client import Client, Stream
from feedline.dataset import Dataset
from feedline.errors import (
    AlreadyExistsError,
    DataLossError,
    FailedPreconditionError,
    FeedlineError,
    FencedError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
)
from feedline.plugins import function
from feedline.schema import ColumnType
from feedline.sources.bigtable import bigtable_key_ranges, bigtable_sample_keys, bigtable_scan
from feedline.sources.combining import mix, zip
from feedline.sources.export import read_export
from feedline.sources.files import (
    read_arrow,
    read_csv,
    read_delta,
    read_files,
    read_jsonl,
    read_megatron,
    read_npy,
    read_parquet,
    read_text,
    read_tfrecord,
    read_webdataset,
)
from feedline.sources.memory import from_arrays, from_sparse, range, read_sparse
from feedline.v1.pipeline_pb2 import Pipeline

__all__ = [
    "INFINITE",
    "UNKNOWN",
    "Activity",
    "AlreadyExistsError",
    "AsyncClient",
    "AsyncStream",
    "Cell",
    "Client",
    "ColumnType",
    "DataLossError",
    "Dataset",
    "DatasetInfo",
    "FailedPreconditionError",
    "Feature",
    "FeedlineError",
    "FencedError",
    "InvalidArgumentError",
    "NotFoundError",
    "PermissionDeniedError",
    "Pipeline",
    "Ragged",
    "ResourceExhaustedError",
    "RowOrigin",
    "SnapshotInfo",
    "SourceProgress",
    "Sparse",
    "Stream",
    "StreamInfo",
    "UnauthenticatedError",
    "UnavailableError",
    "bigtable_key_ranges",
    "bigtable_sample_keys",
    "bigtable_scan",
    "from_arrays",
    "from_sparse",
    "function",
    "mix",
    "range",
    "read_arrow",
    "read_csv",
    "read_delta",
    "read_export",
    "read_files",
    "read_jsonl",
    "read_megatron",
    "read_npy",
    "read_parquet",
    "read_sparse",
    "read_text",
    "read_tfrecord",
    "read_webdataset",
    "zip",
]
