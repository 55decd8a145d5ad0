"""The read_parquet and read_arrow sources."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from feedline.v1 import formats_pb2, sources_pb2
from feedline_server.common.digest import copy_without_fields
from feedline_server.formats.base import FormatContext, RandomAccessReader
from feedline_server.formats.chunked import TableReader
from feedline_server.formats.signatures import open_supported_files
from feedline_server.sources.file_source import FileSource

if TYPE_CHECKING:
    from feedline_server.formats.arrow.ipc import ArrowFile
    from feedline_server.formats.parquet.reader import ParquetFile

#: It is pinned only if the unit is not nanoseconds.
_INT96_UNIT_PIN = "int96 unit"


class _TableSource[S: (sources_pb2.ReadParquet, formats_pb2.ReadArrow)](FileSource[S]):
    def get_canonical_spec(self) -> Message:
        return copy_without_fields(super().get_canonical_spec(), "flatten_tensors")


class ReadParquet(_TableSource[sources_pb2.ReadParquet]):
    kind = "read_parquet"
    suffixes = (".parquet", ".parq", ".pq")

    def open_reader(self, context: FormatContext) -> RandomAccessReader:
        return open_parquet_reader(self.spec, context)


class ReadArrow(_TableSource[formats_pb2.ReadArrow]):
    kind = "read_arrow"
    suffixes = (".arrow", ".arrows", ".feather", ".ipc")

    def open_reader(self, context: FormatContext) -> RandomAccessReader:
        from feedline_server.formats.arrow.ipc import ArrowFile

        files = _open_files(self.spec, context, lambda index: ArrowFile(index, context))
        return TableReader(files, context.plan_context.environment, context.cycle_length)


def open_parquet_reader(spec: sources_pb2.ReadParquet, context: FormatContext) -> RandomAccessReader:
    from feedline_server.formats.parquet.int96 import needs_microseconds
    from feedline_server.formats.parquet.reader import ParquetFile

    def open_with_unit(unit: bytes) -> dict[int, ParquetFile]:
        return _open_files(spec, context, lambda index: ParquetFile(context.files[index], context, unit.decode()))

    plan_context = context.plan_context
    files = open_with_unit(plan_context.pins.inferred.get(_INT96_UNIT_PIN, b"ns"))
    if plan_context.is_new and needs_microseconds([*files.values()], context):
        files = open_with_unit(plan_context.get_or_pin(_INT96_UNIT_PIN, lambda: b"us"))
    return TableReader(files, plan_context.environment, context.cycle_length)


def _open_files[F: (ParquetFile, ArrowFile)](
    spec: sources_pb2.ReadParquet | formats_pb2.ReadArrow, context: FormatContext, open_file: Callable[[int], F]
) -> dict[int, F]:
    """Returns the files by index, with their converters set."""
    from feedline_server.formats.arrow.schemas import build_converters

    opened: Mapping[int, F] = open_supported_files(context, open_file)
    # A file without rows often has placeholder column types, so its schema is ignored.
    files = {index: file for index, file in opened.items() if file.row_count}
    files = files or {min(opened): opened[min(opened)]}
    schemas = [(file.file.path, file.arrow_schema) for file in files.values()]
    converters = build_converters(schemas, spec, context)
    for file, converter in zip(files.values(), converters, strict=True):
        file.set_converter(converter)
    if any(leaf.tensor for converter in set(converters) for leaf in converter.leaves.values()):
        # This distinguishes the fingerprint from that of flattened tensors.
        context.plan_context.get_or_pin("tensors", lambda: b"shaped")
    return files
