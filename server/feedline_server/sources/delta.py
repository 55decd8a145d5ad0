"""The read_delta source."""

from google.protobuf.message import Message

from feedline.errors import NotFoundError
from feedline.v1 import sources_pb2, tabular_pb2
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.extras import require_extra
from feedline_server.common.validation import require_at_least
from feedline_server.formats.base import FormatContext, RandomAccessReader
from feedline_server.formats.partitions import PartitionColumns
from feedline_server.fs.listing import Listing, find_named_files, get_absolute_path
from feedline_server.plan.context import PlanContext
from feedline_server.sources.file_source import FileSource
from feedline_server.sources.tables import open_parquet_reader

VERSION_PIN, _PARTITIONS_PIN = "Delta version", "Delta partitions"


class ReadDelta(FileSource[tabular_pb2.ReadDelta]):
    """Only creation reads the log, so a dataset outlives the log's retention period as long as its files exist."""

    kind = "read_delta"

    def list_files(self, context: PlanContext) -> Listing:
        with require_extra("delta"):
            from feedline_server.formats.delta import read_snapshot

        require_at_least(0, "version", self.spec.version)
        directory = get_absolute_path(context.roots, self.spec.path)
        version, paths, partitions = read_snapshot(
            context.roots, directory, self.spec.version if self.spec.HasField("version") else None
        )
        listing = find_named_files(context.roots, paths, directory)
        for path in (path for path in paths if path not in listing.sizes):
            raise NotFoundError(f"version {version} of the table has the file {path}, which is gone; was it vacuumed?")
        context.get_or_pin(VERSION_PIN, lambda: b"%d" % version)
        context.get_or_pin(_PARTITIONS_PIN, lambda: partitions)
        return listing

    def open_partitions(self, context: PlanContext, is_enabled: bool) -> PartitionColumns:
        with require_extra("delta"):
            from feedline_server.formats.delta import DeltaPartitions

        return DeltaPartitions(context.pins.inferred[_PARTITIONS_PIN], self.spec, is_enabled)

    def open_reader(self, context: FormatContext) -> RandomAccessReader:
        """Files that were written before a column was added lack it."""
        fill_null = {
            name: value for name, value in self.spec.fill_null.items() if name not in context.partition_columns
        }
        return open_parquet_reader(sources_pb2.ReadParquet(fill_null=fill_null, allow_missing=True), context)

    def get_canonical_spec(self) -> Message:
        """The version is in the pins."""
        return copy_without_fields(super().get_canonical_spec(), "version")
