"""The read_tfrecord, read_webdataset, read_csv, read_jsonl and read_text sources."""

from typing import TYPE_CHECKING

from google.protobuf.message import Message

from feedline.v1 import formats_pb2
from feedline_server.common.digest import copy_without_fields
from feedline_server.formats.base import FormatContext, RandomAccessReader, SplitReader
from feedline_server.sources.file_source import FileSource
from feedline_server.sources.text_source import TextSource

if TYPE_CHECKING:
    from feedline_server.formats.records.format import RecordFormat


class ReadTfrecord(FileSource[formats_pb2.ReadTfrecord]):
    kind = "read_tfrecord"
    # Shard names often end in a number, as in train.tfrecord-00003-of-00016, so files are not selected by suffix.
    skips_metadata = True

    def open_reader(self, context: FormatContext) -> RandomAccessReader | SplitReader:
        from feedline_server.formats.records.index import create_record_reader
        from feedline_server.formats.tfrecord.format import TfRecordFormat

        return create_record_reader(TfRecordFormat(context), self.spec.index if self.spec.HasField("index") else None)


class ReadWebdataset(FileSource[formats_pb2.ReadWebdataset]):
    kind = "read_webdataset"
    suffixes = (".tar", ".tgz")

    def open_reader(self, context: FormatContext) -> RandomAccessReader | SplitReader:
        from feedline_server.formats.records.index import create_record_reader
        from feedline_server.formats.webdataset.format import WebDatasetFormat

        use_index = self.spec.index if self.spec.HasField("index") else None
        return create_record_reader(WebDatasetFormat(self.spec, context), use_index)

    def get_canonical_spec(self) -> Message:
        """Without `raw_sparse_members` a sparse member is an error, so the option never gives other rows."""
        return copy_without_fields(super().get_canonical_spec(), "raw_sparse_members")


class ReadCsv(TextSource[formats_pb2.ReadCsv]):
    kind = "read_csv"
    suffixes = (".csv", ".tsv", ".tab")
    ambiguous_suffixes = (".txt",)

    def create_format(self, context: FormatContext) -> RecordFormat:
        from feedline_server.formats.csv.format import CsvFormat

        return CsvFormat(self.spec, context)


class ReadJsonl(TextSource[formats_pb2.ReadJsonl]):
    kind = "read_jsonl"
    suffixes = (".jsonl", ".ndjson", ".jsonlines")
    ambiguous_suffixes = (".json", ".txt")

    def create_format(self, context: FormatContext) -> RecordFormat:
        from feedline_server.formats.json.format import JsonFormat

        return JsonFormat(self.spec, context)


class ReadText(TextSource[formats_pb2.ReadText]):
    kind = "read_text"

    def create_format(self, context: FormatContext) -> RecordFormat:
        from feedline_server.formats.text.format import TextFormat

        return TextFormat(self.spec, context)
