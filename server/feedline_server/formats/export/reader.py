"""Reads the parts of an export, and restores the column types that Parquet cannot store."""

import os
from collections.abc import Callable

import numpy as np

from feedline.errors import DataLossError, FailedPreconditionError
from feedline.schema import ColumnType, PhysicalLayout, Schema, to_numpy_dtype
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import Column, ListColumn, NumericColumn, TensorColumn, get_numeric_values
from feedline_server.columnar.layout import LeafColumn, as_leaf, from_tensor_components, map_leaf
from feedline_server.formats.arrow.columns import BatchConverter, find_leaves
from feedline_server.formats.base import FormatContext
from feedline_server.formats.export.layout import Manifest, get_stored_columns, is_decomposed
from feedline_server.formats.parquet.reader import ParquetFile
from feedline_server.formats.slices import ChunkDecoder
from feedline_server.fs.file_selection import EXPORT_MANIFEST_NAME


def open_parts(path: str, context: FormatContext) -> dict[int, ExportPart]:
    """Returns the parts by file index. File 0 is the manifest. Raises DataLossError if they do not match it."""
    manifest_file, *files = context.files
    if any(os.path.basename(file.path) == EXPORT_MANIFEST_NAME for file in files):
        raise FailedPreconditionError(f"{path!r} matches several exports; read each, and concatenate them")
    context.plan_context.settings.enforce_limit("max_spec_bytes", manifest_file.size, f"{manifest_file.path} has")
    manifest = Manifest.parse(manifest_file.read_at(0, manifest_file.size).tobytes(), manifest_file.path)
    parquet_files = [ParquetFile(file, context) for file in files]
    stored_columns = {name: get_stored_columns(name, column_type) for name, column_type in manifest.schema.items()}
    expected_schema = {
        name: _get_parquet_type(column_type)
        for columns in stored_columns.values()
        for name, column_type in columns.items()
    }
    converter = None
    for index, parquet in enumerate(parquet_files):
        if converter is None or not parquet.arrow_schema.equals(parquet_files[index - 1].arrow_schema):
            converter = BatchConverter([*find_leaves(parquet.arrow_schema, flatten_tensors=True)], {})
        if converter.schema != expected_schema:
            raise DataLossError(
                f"{parquet.file.path} has other columns than {EXPORT_MANIFEST_NAME} lists; export again"
            )
        parquet.set_converter(converter)
    element_count = sum(parquet.row_count for parquet in parquet_files)
    if (len(files), element_count) != (manifest.parts, manifest.elements):
        raise DataLossError(
            f"{path!r} has {element_count:,} elements in {len(files):,} parts, but {manifest.elements:,} in "
            f"{manifest.parts:,} were exported; copy the whole directory, or export again"
        )
    return {
        index: ExportPart(parquet, manifest.schema, stored_columns) for index, parquet in enumerate(parquet_files, 1)
    }


class ExportPart:
    def __init__(self, parquet: ParquetFile, schema: Schema, stored_columns: dict[str, Schema]) -> None:
        """`stored_columns` has the Parquet columns of each column of `schema`."""
        self._parquet, self._stored_columns = parquet, stored_columns
        self.file, self.schema, self.nbytes = parquet.file, schema, parquet.nbytes
        self.cache_key = "export", parquet.cache_key, str(schema)
        self.chunk_row_counts = self.split_row_counts = parquet.chunk_row_counts

    def with_projection(self, columns: tuple[str, ...]) -> ExportPart:
        stored_names = tuple(stored_name for name in columns for stored_name in self._stored_columns[name])
        schema = {name: self.schema[name] for name in columns}
        return ExportPart(self._parquet.with_projection(stored_names), schema, self._stored_columns)

    def estimate_row_bytes(self) -> int:
        return self._parquet.estimate_row_bytes()

    def open_decoder(self, chunk_index: int, max_buffer_bytes: int) -> ChunkDecoder:
        return _PartDecoder(self, self._parquet.open_decoder(chunk_index, max_buffer_bytes))

    def restore_columns(self, block: Block) -> Block:
        """Converts a block of Parquet columns to one of `schema`."""
        columns = {}
        for name, column_type in self.schema.items():
            stored = [block.columns[stored_name] for stored_name in self._stored_columns[name]]
            if is_decomposed(column_type):
                stored[1] = _restore_dtype(stored[1], column_type.dtype)
                columns[name] = self._compose_column(name, column_type, stored)
            else:
                columns[name] = _restore_dtype(stored[0], column_type.dtype)
        return Block(block.row_count, columns)

    def _compose_column(self, name: str, column_type: ColumnType, stored: list[Column]) -> Column:
        tensor = TensorColumn(*(column for column in stored if isinstance(column, ListColumn)))
        if not _has_consistent_shapes(column_type, *tensor.components):
            raise DataLossError(f"{self.file.path} is corrupt: column {name!r} does not fit its shapes; export again")
        if column_type.physical_layout is PhysicalLayout.SPARSE:
            return tensor
        return from_tensor_components(column_type, *tensor.components)


class _PartDecoder:
    def __init__(self, part: ExportPart, decoder: ChunkDecoder) -> None:
        self._part, self._decoder, self.nbytes = part, decoder, decoder.nbytes

    def get_max_rows(self, target_bytes: int) -> int:
        return self._decoder.get_max_rows(target_bytes)

    def advance(self, row_count: int) -> Callable[[], Block]:
        convert = self._decoder.advance(row_count)
        return lambda: self._part.restore_columns(convert())


def _get_parquet_type(column_type: ColumnType) -> ColumnType:
    """Returns the type that a stored column is read as: Parquet's lists have no fixed length."""
    return (
        _get_parquet_type(column_type.item_type).with_leading_dim(None)
        if column_type.physical_layout is PhysicalLayout.LIST
        else column_type
    )


def _restore_dtype(column: Column, dtype: str) -> Column:
    def restore_leaf(leaf: LeafColumn) -> LeafColumn:
        values = np.ascontiguousarray(get_numeric_values(leaf))
        return NumericColumn(
            values.astype(to_numpy_dtype(dtype)) if dtype == "bfloat16" else values.view(dtype)[..., 0]
        )

    return map_leaf(column, restore_leaf) if dtype in ("bfloat16", "complex64", "complex128") else column


def _has_consistent_shapes(
    column_type: ColumnType, shapes: ListColumn, values: ListColumn, coordinates: ListColumn | None = None
) -> bool:
    ranks, dims = shapes.counts, get_numeric_values(shapes.items)
    if (dims < 0).any() or (column_type.shape is not None and (ranks != len(column_type.shape)).any()):
        return False
    for axis, size in enumerate(column_type.shape or ()):
        if size is not None and (dims[shapes.offsets[:-1] + axis] != size).any():
            return False
    if coordinates is None:
        products = np.multiply.reduceat(np.append(dims, 1).astype(np.float64), shapes.offsets[:-1])
        return bool((np.where(ranks, products, 1) == values.counts).all())
    if (coordinates.counts != ranks * values.counts).any():
        return False
    limits = as_leaf(shapes.take(np.repeat(np.arange(len(shapes)), values.counts)).items)
    indices = get_numeric_values(coordinates.items)
    return bool(((indices >= 0) & (indices < get_numeric_values(limits))).all())
