"""The read_export source."""

import os
from collections.abc import Sequence

from feedline.errors import InvalidArgumentError, NotFoundError
from feedline.v1 import transforms_pb2
from feedline_server.common.digest import copy_without_fields
from feedline_server.execution.properties import PlanProperties
from feedline_server.formats.base import FormatContext, RandomAccessReader
from feedline_server.formats.chunked import TableReader
from feedline_server.formats.export.layout import PARTS_DIRECTORY
from feedline_server.fs.file_selection import EXPORT_MANIFEST_NAME
from feedline_server.plan.context import PlanContext
from feedline_server.sources.file_source import FileSource


class ReadExport(FileSource[transforms_pb2.ReadExport]):
    kind = "read_export"
    suffixes = (".parquet",)

    def plan(self, context: PlanContext) -> PlanProperties:
        if not self.spec.path:
            raise InvalidArgumentError("path is empty; give the export's directory")
        if self.spec.options.on_error == "skip" or self.spec.options.partitions:
            raise InvalidArgumentError(
                "an export is read whole and as it was written; leave out on_error and partitions"
            )
        self.spec = copy_without_fields(self.spec)
        self.spec.options.partitions = False
        try:
            return super().plan(context)
        except NotFoundError as error:
            raise NotFoundError(
                f"{self.spec.path!r} holds no finished export ({error}); run `feedline export` to its end"
            ) from None

    def get_patterns(self, context: PlanContext) -> Sequence[str]:
        return [os.path.join(self.spec.path, name) for name in (EXPORT_MANIFEST_NAME, PARTS_DIRECTORY)]

    def open_reader(self, context: FormatContext) -> RandomAccessReader:
        from feedline_server.formats.export.reader import open_parts

        return TableReader(open_parts(self.spec.path, context), context.plan_context.environment, context.cycle_length)
