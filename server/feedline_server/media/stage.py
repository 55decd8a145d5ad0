"""The base class of the stages that read one media file in each row."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError
from feedline.schema import Array, Schema
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn, Column, NumericColumn, get_numeric_values
from feedline_server.common.settings import Settings
from feedline_server.execution.skipping import ERROR_COLUMN
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.kernels.random import derive_key, generate_random_sequences, generate_random_words
from feedline_server.media.decode_memory import reserve_decode_memory
from feedline_server.media.errors import CorruptMediaError, UnsupportedMediaError
from feedline_server.runtime.memory_pool import MemoryPool
from feedline_server.runtime.task_context import get_context

#: In a block whose rows are the items of lists: each item's index in its list.
ITEM_COLUMN = "\0item"
#: Smaller decodes are not charged to the memory pool: the number of threads bounds their total.
_MIN_RESERVED_BYTES = 16 << 20


class StageContext(NamedTuple):
    #: The node's kind.
    kind: str
    settings: Settings
    memory_pool: MemoryPool


def list_identifying_columns(column: str) -> list[str]:
    """Returns the columns that may identify a file of `column` in an error message."""
    return [*filter(None, [_get_path_column(column)]), "path", "__key__", "key"]


def _get_path_column(column: str) -> str:
    """Returns the other field of a Hugging Face struct, or ""."""
    return column.removesuffix("bytes") + "path" if column.endswith(".bytes") else ""


class MediaStage(ABC):
    """Returns only the columns that it computes."""

    tasks_per_thread = 4

    def __init__(self, spec: Any, context: StageContext, schema: Schema) -> None:
        """`spec` has been validated, and has its defaults set. `schema` describes the result of `compute_columns`."""
        self.spec, self.kind, self.schema = spec, context.kind, schema
        self._memory_pool: MemoryPool | None = context.memory_pool
        # The stage is pickled for workers, so it keeps only the settings that it needs.
        limit_names = "max_image_pixels", "max_media_seconds", "max_element_bytes"
        self.limits = Settings(**{name: getattr(context.settings, name) for name in limit_names})

    def __getstate__(self) -> dict[str, Any]:
        """A worker does not use the server's memory."""
        return vars(self) | {"_memory_pool": None}

    @abstractmethod
    def compute_columns(self, rows: MediaRows) -> Mapping[str, Column]:
        """Returns the columns of `schema`, with zeros or empty values for the rows that have failed."""

    def __call__(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        rows = MediaRows(self, block, indices, epoch)
        columns = dict(self.compute_columns(rows))
        if self.spec.on_error == "skip":
            columns[ERROR_COLUMN] = BinaryColumn.from_values(rows.errors)
        elif self.spec.on_error == "flag":
            columns[f"{self.spec.output}_valid"] = NumericColumn(rows.get_valid_mask())
        return Block(block.row_count, columns)

    def reserve_memory(self, nbytes: int) -> contextlib.AbstractContextManager[None]:
        if nbytes < _MIN_RESERVED_BYTES or self._memory_pool is None:
            return contextlib.nullcontext()
        return reserve_decode_memory(self._memory_pool, nbytes)


class MediaRows:
    """The rows of one call of a stage, and the error of each row that has failed."""

    def __init__(self, stage: MediaStage, block: Block, indices: Int64Array, epoch: int) -> None:
        self._stage, self.block, self._indices, self._epoch = stage, block, indices, epoch
        self.count = block.row_count
        self.errors: list[bytes | None] = [None] * block.row_count

    def get_valid_mask(self) -> Array:
        return np.array([error is None for error in self.errors])

    def generate_random_values(self, count: int) -> list[list[float]]:
        """Returns, for each row, `count` uniform numbers in [0, 1). A larger `count` only appends numbers."""
        key = np.uint64(derive_key(self._stage.kind, self._stage.spec.seed, self._epoch))
        keys = generate_random_words(self._indices, key)
        if ITEM_COLUMN in self.block.columns:
            keys += get_numeric_values(self.block.columns[ITEM_COLUMN]).astype(np.uint64)
        words = generate_random_sequences(keys, count).reshape(self.count, count)
        values: list[list[float]] = ((words >> np.uint64(11)) / 2**53).tolist()
        return values

    def map_files[T](self, function: Callable[[int, ByteArray], T], column: str = "") -> list[T | None]:
        """As `map_rows`, with the bytes of the row's file in `column`, by default the stage's."""
        column = column or self._stage.spec.column
        files = self.block.columns[column]
        assert isinstance(files, BinaryColumn)
        data, starts, lengths = files.data, files.starts.tolist(), files.lengths.tolist()

        def read_file(row: int) -> T:
            if lengths[row] < 0:
                raise self._make_missing_error(row, column)
            return function(row, data[starts[row] : starts[row] + lengths[row]])

        return self.map_rows(read_file, column)

    def map_rows[T](self, function: Callable[[int], T], column: str = "") -> list[T | None]:
        """Returns `function(row)` for each row, or None for one that has failed. Errors name the row and `column`."""
        results: list[T | None] = [None] * self.count
        raise_if_interrupted = get_context().group.raise_if_interrupted
        for row, earlier_error in enumerate(self.errors):
            raise_if_interrupted()
            try:
                if earlier_error is None:
                    results[row] = function(row)
            except CorruptMediaError as error:
                message = f"{self._describe_row(row, column)} {error}"
                if self._stage.spec.on_error == "error":
                    remedy = "flag' marks" if ITEM_COLUMN in self.block.columns else "skip' skips"
                    raise DataLossError(f"{message}; on_error='{remedy} such rows") from None
                self.errors[row] = message.encode()
            except UnsupportedMediaError as error:
                raise InvalidArgumentError(
                    f"{self._describe_row(row, column)} {error}, or remove the row with filter before "
                    f"{self._stage.kind}"
                ) from None
            except ResourceExhaustedError as error:
                raise ResourceExhaustedError(f"{self._describe_row(row, column)} {error}") from None
        return results

    def _make_missing_error(self, row: int, column: str) -> Exception:
        """A Hugging Face struct without bytes is not corrupt if it has the path of an external file."""
        paths = self.block.columns.get(path_column := _get_path_column(column))
        is_version_1 = getattr(self._stage.spec, "decoder_version", 0) == 1
        if isinstance(paths, BinaryColumn) and paths.lengths[row] > 0 and not is_version_1:
            return UnsupportedMediaError(
                "it has a path but no bytes", f"read the files with load_files({path_column!r}) and decode those"
            )
        return CorruptMediaError("is missing")

    def _describe_row(self, row: int, column: str) -> str:
        column, columns = column or self._stage.spec.column, self.block.columns
        description = f"row {self._indices[row]:,} of column {column!r}"
        if ITEM_COLUMN in columns:
            description = f"item {get_numeric_values(columns[ITEM_COLUMN])[row]} of {description}"
        for name in list_identifying_columns(column):
            values = columns.get(name)
            if isinstance(values, BinaryColumn) and name != column and values.lengths[row] >= 0:
                value = values.slice(row, row + 1).concat_values().tobytes().decode(errors="replace")
                return f"{description} ({name} {value!r:.200})"
        return description
