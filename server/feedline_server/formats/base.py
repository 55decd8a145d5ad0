"""The interfaces between a file format and its source node.

A format divides its files into splits: the units that `shuffle_parts` permutes and `interleave` reads concurrently.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import DataLossError
from feedline.schema import Schema
from feedline_server.columnar.block import Block
from feedline_server.common.validation import require_column
from feedline_server.fs.file_set import FileSet
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext

#: The offset past the end of every split.
END_OFFSET = 2**63 - 1
#: The maximum number of small splits that one `read_coalesced` call reads.
MAX_COALESCED_SPLITS = 512
#: How many rows of a take have their files checked for changes, when one cache entry holds the rows of all files.
VERSION_CHECK_ROWS = 4


class FormatReader:
    """A reader is immutable once constructed, and any thread may use it."""

    schema: Schema
    #: The index of each split's file.
    split_file_indices: Int64Array
    #: An estimate of the bytes read for one row, or 0 if unknown.
    row_bytes = 0

    @property
    def disk_cache_bytes(self) -> int:
        """The approximate size of what `prepare` writes to the disk cache."""
        return 0

    def with_projection(self, columns: Set[str]) -> Self:
        """Returns a reader of the same rows, splits and offsets that may omit the columns outside `columns`.

        `columns` is a subset of `schema`, and may be empty. The result's `schema` says which columns its blocks have.
        It is not called under on_error="skip", and must not add pins.
        """
        return self

    def prepare(self) -> None:
        """Reserves and fills the caches that the current stream needs. It may block for a long time."""


class RandomAccessReader(FormatReader, ABC):
    """Reads rows by their index in the concatenation of all splits."""

    split_row_counts: Int64Array
    #: Whether scattered indices cost much more than ascending ones.
    prefers_order = False
    #: Whether it has no corrupt rows, because they were found and left out at creation, under on_error="skip".
    omits_corrupt_rows = False

    @abstractmethod
    def take(self, indices: Int64Array) -> Block:
        """Returns the rows at `indices`, of which there is at least one."""

    def get_first_rows(self) -> Int64Array:
        """Returns, for each split, the index of its first row within its file."""
        starts = lengths_to_offsets(self.split_row_counts)[:-1]
        is_first_split = np.diff(self.split_file_indices, prepend=-1) != 0
        first_rows: Int64Array = starts - np.maximum.accumulate(starts * is_first_split)
        return first_rows

    def with_random_access(self, label: str) -> Self:
        """Returns a reader of the same rows that is efficient for scattered indices. `label` names it in errors."""
        return self


class SkippedRange(NamedTuple):
    """Corrupt input that on_error="skip" dropped."""

    message: str
    #: The number of rows dropped, or 1 if that is unknown.
    row_count: int = 1
    #: If the number of rows is unknown: the number of stored bytes that produced no rows.
    lost_bytes: int = 0


class ReadResult(NamedTuple):
    """Consecutive rows of a split. Reading from `next_offset` produces the rows after them."""

    block: Block
    next_offset: int
    skipped: Sequence[SkippedRange] = ()


class SplitReader(FormatReader, ABC):
    """Reads each split sequentially."""

    #: The number of rows in all splits, corrupt ones included, if it is known without reading them.
    row_count: int | None = None

    def get_first_row(self, split_index: int) -> int:
        """Returns the index of a split's first row within its file."""
        return 0

    @abstractmethod
    def read_split(self, split_index: int, offset: int, target_bytes: int, /) -> Iterator[ReadResult]:
        """Yields blocks of about `target_bytes`, from `offset`, which is 0 or a result's `next_offset`.

        The rows must not depend on `target_bytes`.
        """

    def count_small_splits(self, split_indices: Int64Array, max_bytes: int, /) -> int:
        """Returns how many of the leading splits are worth coalescing into one read of about `max_bytes`."""
        return 0

    def read_coalesced(self, split_indices: Int64Array, /) -> tuple[Block, Int64Array] | None:
        """Returns all rows of small splits and each split's row count, or None if they must be read separately."""
        return None


@dataclass
class FormatContext:
    """The files and options that a source passes to its format during planning."""

    plan_context: PlanContext
    files: FileSet
    #: The spec's `columns`. Empty selects all.
    columns: Sequence[str]
    #: The columns that come from directory names, which the files need not have.
    partition_columns: Iterable[str]
    skips_errors: bool
    cycle_length: int
    #: The errors of the files that `open_files` skipped, by file index.
    corrupt_files: dict[int, DataLossError] = field(default_factory=dict)

    def select_columns(self, names: Iterable[str]) -> list[str]:
        """Returns those of a file's column `names` that the spec requests."""
        return resolve_columns(self.columns, names, self.partition_columns)

    def open_files[T](
        self, open_file: Callable[[int], T], file_indices: Iterable[int] | None = None
    ) -> Mapping[int, T]:
        """Returns the opened files by index. Raises DataLossError if one is corrupt, or when skipping, if all are."""

        def try_open(file_index: int) -> T | DataLossError:
            try:
                return open_file(file_index)
            except DataLossError as error:
                if not self.skips_errors:
                    raise
                return error

        opened, indices = {}, range(len(self.files)) if file_indices is None else [*file_indices]
        results = self.files.map_with_progress("opening files", try_open, indices)
        for file_index, result in zip(indices, results, strict=True):
            if isinstance(result, DataLossError):
                self.corrupt_files[file_index] = result
            else:
                opened[file_index] = result
        if not opened:
            raise next(iter(self.corrupt_files.values()))
        return opened


def resolve_columns(requested: Sequence[str], names: Iterable[str], optional: Iterable[str] = ()) -> list[str]:
    """Returns the `requested` names, or all `names` if none is. A struct's name expands to its dotted field names.

    Raises InvalidArgumentError for a requested name that is in neither `names` nor `optional`.
    """
    available = dict.fromkeys(names)
    resolved = []
    for name in requested:
        matches = [name] if name in available else [other for other in available if other.startswith(name + ".")]
        if not matches and name not in optional:
            require_column(name, available)
        resolved += matches
    # If only partition columns are requested, one stored column is still needed to count the rows.
    return resolved or list(available)[: 1 if requested else None]
