"""The stage that calls a user's function on a block."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.errors import FailedPreconditionError, FeedlineError, InvalidArgumentError
from feedline.schema import Schema
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import Column
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.random import derive_key, generate_random_words
from feedline_server.plugins import values
from feedline_server.plugins.loading import FunctionIdentity, PluginFunction, describe_exception, find_function
from feedline_server.plugins.module_sources import ModuleSources
from feedline_server.runtime.row_error import RowError
from feedline_server.runtime.stage_executor import format_row_range
from feedline_server.runtime.task_context import TaskCancelledError, get_context

log = logging.getLogger(__name__)


class _PluginError(Exception):
    """A function raised an exception or returned an invalid result. The row is not known yet."""


@dataclass(frozen=True)
class PluginStage:
    """Refers to its function by name, so that each process that runs it loads its own copy."""

    identity: FunctionIdentity
    #: For a worker whose files have another version of the function.
    sources: ModuleSources
    arguments: dict[str, Any]
    #: The node's seed, or None if the function takes none.
    seed: int | None
    inputs: Schema
    #: The columns that the function must return. It may also return inputs, with their types unchanged.
    outputs: Schema

    @property
    def name(self) -> str:
        return self.identity.name

    @property
    def description(self) -> str:
        return f"function {self.name!r}"

    def __call__(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        function = self._load_function()
        self._verify_files(function)
        try:
            return self._call_function(function, block, indices, epoch)
        finally:
            self._verify_files(function, after_call=True)

    def _call_function(self, function: PluginFunction, block: Block, indices: Int64Array, epoch: int) -> Block:
        seeds = None
        if self.seed is not None:
            key = np.uint64(derive_key("apply " + self.name, self.seed, epoch))
            seeds = (generate_random_words(np.ascontiguousarray(indices), key) >> np.uint64(1)).view(np.int64)
        call = functools.partial(function.call, **copy.deepcopy(self.arguments))
        if function.spec.per == "row":
            return self._call_per_row(call, block, indices, seeds)
        try:
            return self._call_per_block(call, block, seeds)
        except _PluginError as error:
            raise self._bisect_error(error, call, block, indices, seeds) from None

    def _load_function(self) -> PluginFunction:
        found, (origin, name, version, source_digest, _) = find_function(self.identity, self.sources), self.identity
        if found is None or (found.spec.version, found.source_digest) != (version, source_digest):
            raise FailedPreconditionError(
                f"a worker cannot load version {version} of function {name!r} from {origin} as the server has it; "
                "give both the same code, and restart them after changing it"
            )
        return found

    def _verify_files(self, function: PluginFunction, after_call: bool = False) -> None:
        for file in function.files:
            if file.verify(after_call) != dict(self.identity.file_digests)[file.name]:
                raise FailedPreconditionError(
                    f"a worker found other content in {file.path}, which function {self.name!r} declares, than the "
                    "server has; give both the same file, and restart them after changing it"
                )

    def _call_per_row(
        self, call: Callable[..., Any], block: Block, indices: Int64Array, seeds: Int64Array | None
    ) -> Block:
        rows = values.block_to_rows(block, self.inputs)
        columns: dict[str, list[Any]] = {name: [None] * block.row_count for name in self.outputs}
        index, group = 0, get_context().group
        try:
            for index, row in enumerate(rows):
                group.raise_if_interrupted()
                result = (
                    self._invoke_function(call, row)
                    if seeds is None
                    else self._invoke_function(call, row, seed=int(seeds[index]))
                )
                for name, value in result.items():
                    if name not in columns:
                        columns[name] = values.column_to_cells(block.columns[name], self.inputs[name])
                    columns[name][index] = values.copy_value(value)
            try:
                return self._build_block(block, columns, values.cells_to_column)
            except _PluginError:
                for index in range(block.row_count):
                    self._build_block(
                        block, {name: [cells[index]] for name, cells in columns.items()}, values.cells_to_column
                    )
                raise
        except _PluginError as error:
            raise self._create_error(error, indices[index : index + 1]) from None

    def _call_per_block(self, call: Callable[..., Any], block: Block, seeds: Int64Array | None) -> Block:
        columns = {
            name: values.column_to_batch(block.columns[name], column_type) for name, column_type in self.inputs.items()
        }
        result = (
            self._invoke_function(call, columns)
            if seeds is None
            else self._invoke_function(call, columns, seeds=seeds.copy())
        )
        return self._build_block(block, result, functools.partial(values.batch_to_column, row_count=block.row_count))

    def _bisect_error(
        self, error: _PluginError, call: Callable[..., Any], block: Block, indices: Int64Array, seeds: Int64Array | None
    ) -> FeedlineError:
        """Finds the failing row by calling the function on halves of the block."""
        middle = block.row_count // 2
        for start, stop in ((0, middle), (middle, block.row_count)) if middle else ():
            half, half_seeds = block.slice(start, stop), None if seeds is None else seeds[start:stop]
            try:
                self._call_per_block(call, half, half_seeds)
            except _PluginError as half_error:
                return self._bisect_error(half_error, call, half, indices[start:stop], half_seeds)
        return self._create_error(error, indices)

    def _invoke_function(self, call: Callable[..., Any], columns: dict[str, Any], **seed: Any) -> Mapping[str, Any]:
        try:
            result = call(columns, **seed)
        except TaskCancelledError:
            raise
        except BaseException as error:  # Even sys.exit() fails only its stream.
            raise _PluginError(f"raised {describe_exception(error)}") from error
        if not isinstance(result, (dict, Mapping)):  # The test for dict is ten times as fast.
            raise _PluginError(f"returned {result!r:.60}; it must return a dict of the columns that it adds or changes")
        if result.keys() != self.outputs.keys():
            for name in self.outputs.keys() - result.keys():
                raise _PluginError(f"returned no column {name!r}, which its outputs= declares")
            for name in result.keys() - self.outputs.keys() - self.inputs.keys():
                raise _PluginError(f"returned a new column {name!r}; declare its type in outputs=")
        return result

    def _build_block(self, block: Block, returned: Mapping[str, Any], convert: Callable[..., Column]) -> Block:
        columns = dict(block.columns)
        for name, value in returned.items():
            column_type = self.outputs.get(name) or self.inputs[name]
            try:
                columns[name] = convert(value, column_type)
            except Exception as error:  # Converting a value runs the code of its class.
                reason = error if isinstance(error, InvalidArgumentError) else describe_exception(error)
                raise _PluginError(
                    f"returned a column {name!r} that is not {column_type}: {reason}. Convert it, or declare its type "
                    "in outputs="
                ) from None
        return Block(block.row_count, columns)

    def _create_error(self, error: _PluginError, indices: Int64Array) -> FeedlineError:
        problem = f"function {self.name!r} {error}"
        message = f"{format_row_range(indices)}: {problem}"
        if error.__cause__:
            log.warning("%r", message, exc_info=error.__cause__)
        return RowError(int(indices[0]), problem) if len(indices) == 1 else InvalidArgumentError(message)
