"""The read_files source."""

from google.protobuf.message import Message

from feedline.errors import InvalidArgumentError
from feedline.v1 import formats_pb2
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.validation import reject_fields
from feedline_server.execution.properties import PlanProperties
from feedline_server.formats.base import FormatContext, RandomAccessReader
from feedline_server.formats.labels import assign_labels
from feedline_server.formats.whole_files import WholeFileReader
from feedline_server.plan.context import PlanContext
from feedline_server.sources.file_source import FileSource


class ReadFiles(FileSource[formats_pb2.ReadFiles]):
    kind = "read_files"
    is_opaque = True

    def plan(self, context: PlanContext) -> PlanProperties:
        self._classes: list[str] = []
        return super().plan(context).replace(classes=self._classes)

    def open_reader(self, context: FormatContext) -> RandomAccessReader:
        if self.spec.label not in ("", "folder"):
            raise InvalidArgumentError(f"label is {self.spec.label!r}; it must be 'folder', or be left out")
        if not self.spec.label:
            reject_fields(self.spec, ["label_depth", "classes"], "label='folder'")
            return WholeFileReader(context, None)
        labels, self._classes = assign_labels(self.spec, context.plan_context)
        return WholeFileReader(context, labels)

    def get_canonical_spec(self) -> Message:
        """The labels that label_depth and classes produce are in the pins."""
        return copy_without_fields(super().get_canonical_spec(), "label_depth", "classes")
