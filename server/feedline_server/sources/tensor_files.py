"""The read_npy and read_megatron sources."""

from collections.abc import Sequence

from feedline.errors import InvalidArgumentError, NotFoundError
from feedline.v1 import formats_pb2, sources_pb2
from feedline_server.common.validation import require_at_least
from feedline_server.formats.base import FormatContext, RandomAccessReader
from feedline_server.formats.megatron import SUFFIXES, open_megatron_reader
from feedline_server.formats.npy import NpyReader
from feedline_server.fs.file_selection import FileSelection
from feedline_server.fs.listing import find_files
from feedline_server.plan.context import PlanContext
from feedline_server.sources.file_source import FileSource


class ReadNpy(FileSource[sources_pb2.ReadNpy]):
    kind = "read_npy"
    suffixes = (".npy",)

    def open_reader(self, context: FormatContext) -> RandomAccessReader:
        return NpyReader(context)


class ReadMegatron(FileSource[formats_pb2.ReadMegatron]):
    kind = "read_megatron"
    suffixes = SUFFIXES

    def get_patterns(self, context: PlanContext) -> Sequence[str]:
        """A path may name either file of a pair, or their common stem."""
        patterns = []
        for path in self.spec.paths:
            stem = path[:-4] if path.endswith(SUFFIXES) else path
            try:
                find_files(context.roots, pair := [stem + suffix for suffix in SUFFIXES], FileSelection())
                patterns += pair
            except NotFoundError:
                patterns.append(path)
        return [*dict.fromkeys(patterns)]

    def open_reader(self, context: FormatContext) -> RandomAccessReader:
        spec = self.spec
        if spec.HasField("length"):
            require_at_least(1, "length", spec.length)
        if spec.HasField("stride"):
            require_at_least(1, "stride", spec.stride)
            if not spec.length:
                raise InvalidArgumentError("stride is the distance between windows; give their length= too")
        return open_megatron_reader(spec, context)
