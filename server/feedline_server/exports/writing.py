"""Writes an export. The process can be killed at any time, and a rerun continues after the last complete part."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from feedline import INFINITE, Client, DatasetInfo
from feedline._stream.receiver import StreamOptions
from feedline.errors import AlreadyExistsError, DataLossError, FailedPreconditionError, InvalidArgumentError
from feedline.schema import Schema
from feedline_server.columnar.buffers import create_empty_block
from feedline_server.common.settings import MIB
from feedline_server.exports.blocks import BlockStream
from feedline_server.exports.tables import to_record_batch
from feedline_server.formats.export.layout import (
    PARTS_DIRECTORY,
    UNFINISHED_DIRECTORY,
    Manifest,
    get_part_name,
    require_storable,
)
from feedline_server.fs.file_selection import EXPORT_MANIFEST_NAME
from feedline_server.store.posix import replace_file, sync_path

PART_BYTES = 64 * MIB
_ROW_GROUP_BYTES = 8 * MIB
_MAX_BATCH_ROWS = 65_536
_TEMPORARY_MANIFEST_NAME = EXPORT_MANIFEST_NAME + ".draft"


def export(
    client: Client,
    name: str,
    output_directory: str | os.PathLike[str],
    *,
    epoch: int = 0,
    version: int | None = None,
    part_bytes: int = PART_BYTES,
    progress: Callable[[int], None] = lambda elements: None,
) -> int:
    """Writes one epoch of a dataset into a local directory, for `fl.read_export`. Returns the number of elements.

    A repeated call continues the export, or does nothing if it is finished. `progress` is called with the number of
    elements written after each part.
    """
    if part_bytes < 1:
        raise InvalidArgumentError(f"part_bytes is {part_bytes}; it must be at least 1")
    if "://" in os.fspath(output_directory):
        raise InvalidArgumentError(
            f"{os.fspath(output_directory)!r} is a URL; export to a local directory, then copy that"
        )
    info = client.describe(name, version=version)
    if info.cardinality is INFINITE:
        raise InvalidArgumentError(f"dataset {name!r} has no end; export it without its repeat, or add a take")
    require_storable(info.schema)
    directory = Path(output_directory)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with _lock_directory(directory):
            manifest = _open_manifest(directory, Manifest(_get_origin(client, info, epoch), info.schema))
            if not (directory / PARTS_DIRECTORY).exists():
                options = StreamOptions(version=info.version, epoch=epoch, state=manifest.state)
                with BlockStream(client, name, options) as stream:
                    _write_parts(stream, directory, manifest, part_bytes, progress)
                _rename_durably(directory / UNFINISHED_DIRECTORY, directory / PARTS_DIRECTORY)
    except OSError as error:
        raise FailedPreconditionError(
            f"cannot write the export in {str(directory)!r}: {error}. Fix that, then run it again to continue"
        ) from None
    return manifest.elements


def _get_origin(client: Client, info: DatasetInfo, epoch: int) -> dict[str, Any]:
    spec = info.spec or client.describe(info.name, version=info.version, pinned=True).spec
    assert spec is not None
    return {"fingerprint": [*info.fingerprint], "batch_size": spec.nodes[-1].batch.size, "epoch": epoch}


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FailedPreconditionError(f"another export is writing to {str(directory)!r}; wait for it") from None
        yield
    finally:
        os.close(descriptor)


def _open_manifest(directory: Path, new_manifest: Manifest) -> Manifest:
    if not (directory / EXPORT_MANIFEST_NAME).exists():
        if any(path.name != _TEMPORARY_MANIFEST_NAME for path in directory.iterdir()):
            raise AlreadyExistsError(
                f"{str(directory)!r} holds files that are not an export; give an empty or new directory"
            )
        _save_manifest(directory, new_manifest)
        return new_manifest
    stored_manifest = Manifest.parse(
        (directory / EXPORT_MANIFEST_NAME).read_bytes(), str(directory / EXPORT_MANIFEST_NAME)
    )
    if differing_keys := [
        key for key, value in new_manifest.origin.items() if stored_manifest.origin.get(key) != value
    ]:
        raise AlreadyExistsError(
            f"{str(directory)!r} holds an export with another {differing_keys[0].replace('_', ' ')}; "
            "give another directory, or delete this one"
        )
    parts = directory / (PARTS_DIRECTORY if (directory / PARTS_DIRECTORY).exists() else UNFINISHED_DIRECTORY)
    for part_index in range(stored_manifest.parts):
        if not (parts / get_part_name(part_index)).exists():
            raise DataLossError(
                f"{str(parts / get_part_name(part_index))!r} is gone; delete the directory and export again"
            )
    return stored_manifest


def _write_parts(
    stream: BlockStream, directory: Path, manifest: Manifest, part_bytes: int, progress: Callable[[int], None]
) -> None:
    (directory / UNFINISHED_DIRECTORY).mkdir(exist_ok=True)
    while True:
        path = directory / UNFINISHED_DIRECTORY / get_part_name(manifest.parts)
        row_count = _write_part(path, _iterate_batches(stream, manifest.schema, part_bytes), manifest.schema)
        if not row_count and manifest.parts:  # Only an empty dataset has an empty part.
            path.unlink()
            return
        sync_path(path)
        sync_path(path.parent)
        manifest.parts, manifest.elements = manifest.parts + 1, manifest.elements + row_count
        manifest.state = stream.state_dict()
        _save_manifest(directory, manifest)
        progress(manifest.elements)


def _iterate_batches(stream: BlockStream, schema: Schema, remaining_bytes: int) -> Iterator[pa.RecordBatch]:
    """Yields one part's elements. Its end depends only on them, so a resumed export writes identical files."""
    row_count = 1
    while remaining_bytes > 0 and (block := stream.read_block(row_count)).row_count:
        batch = to_record_batch(block, schema)
        yield batch
        batch_bytes = batch.nbytes
        remaining_bytes -= batch_bytes
        row_count = max(
            1,
            min(
                16 * row_count,
                _MAX_BATCH_ROWS,
                min(remaining_bytes, _ROW_GROUP_BYTES // 2) * block.row_count // max(batch_bytes, 1),
            ),
        )


def _write_part(path: Path, batches: Iterator[pa.RecordBatch], schema: Schema) -> int:
    row_count = group_bytes = 0
    group_batches: list[pa.RecordBatch] = []
    with pq.ParquetWriter(
        path, to_record_batch(create_empty_block(schema), schema).schema, write_page_checksum=True
    ) as writer:
        for batch in batches:
            group_batches.append(batch)
            row_count, group_bytes = row_count + batch.num_rows, group_bytes + batch.nbytes
            if group_bytes >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group_batches))
                group_batches, group_bytes = [], 0
        if group_batches:
            writer.write_table(pa.Table.from_batches(group_batches))
    return row_count


def _save_manifest(directory: Path, manifest: Manifest) -> None:
    path, temporary_path = directory / EXPORT_MANIFEST_NAME, directory / _TEMPORARY_MANIFEST_NAME
    replace_file(path, temporary_path, manifest.serialize(), durable=True)


def _rename_durably(source: Path, target: Path) -> None:
    sync_path(source)
    source.replace(target)
    sync_path(target.parent)
