"""The results of `get_provenance` and `get_progress`."""

from typing import NamedTuple

from feedline.v1 import provenance_pb2


class RowOrigin(NamedTuple):
    """One row of a source."""

    #: The name of the `mix` input that reads the source, or else its label, such as "node 0 (read_parquet)".
    source: str
    #: The file's full path or URL. None if the source reads no files.
    path: str | None
    #: The row's zero-based index in the file, or in a source without files.
    row_index: int


class SourceProgress(NamedTuple):
    """What one source has contributed up to a position."""

    row_count: int
    #: None if the pipeline neither packs the source nor reads a fixed number of `tokens` in each of its rows.
    token_count: int | None
    #: The zero-based pass of `repeat` that the source is in, or the stream's epoch if the source is not repeated.
    epoch: int


def provenance_from_proto(message: provenance_pb2.Provenance) -> list[RowOrigin]:
    files = [(file.source, file.path or None) for file in message.files]
    rows = zip(message.file_indices, message.row_indices, strict=True)
    return [RowOrigin(*files[file_index], row_index) for file_index, row_index in rows]


def progress_from_proto(message: provenance_pb2.Progress) -> dict[str, SourceProgress]:
    return {
        item.source: SourceProgress(
            item.row_count, item.token_count if item.HasField("token_count") else None, item.epoch
        )
        for item in message.sources
    }
