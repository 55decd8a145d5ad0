"""The zip operator."""

from typing import Any

import numpy as np

from feedline._wire.info import INFINITE, UNKNOWN
from feedline.errors import InvalidArgumentError
from feedline.v1 import transforms_pb2
from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, pack_state, unpack_state
from feedline_server.execution.input_reader import InputReader
from feedline_server.execution.properties import PlanProperties
from feedline_server.execution.scan import Scan
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.checks import require_not_declared_infinite
from feedline_server.plan.context import PlanContext
from feedline_server.plan.lineage import find_shuffles, walk_upstream
from feedline_server.plan.node import Node, SourceNode


class Zip(Node[transforms_pb2.Zip]):
    kind = "zip"
    arity = None
    forwards_columns = True

    def plan(self, context: PlanContext) -> PlanProperties:
        nodes_by_column: dict[str, Node[Any]] = {}
        for node in self.inputs:
            for name in node.schema:
                if name in nodes_by_column:
                    raise InvalidArgumentError(
                        f"column {name!r} is in both {nodes_by_column[name].label} and {node.label}; rename one of them"
                    )
                nodes_by_column[name] = node
        #: The index of the input that provides the rows' origins: the first that reads files, or else 0.
        self.origin_input = next((index for index, node in enumerate(self.inputs) if _reads_files(node)), 0)
        origin_error = self.properties.origin_error
        if len({find_shuffles(node) for node in self.inputs}) > 1:
            origin_error = f"{self.label} pairs rows that were shuffled separately. Split before the zip, or give key="
        counts = [node.cardinality for node in self.inputs]
        finite_counts = [count for count in counts if isinstance(count, int)]
        is_unknown = UNKNOWN in counts and 0 not in finite_counts
        return self.properties.replace(
            schema={name: node.schema[name] for name, node in nodes_by_column.items()},
            cardinality=UNKNOWN if is_unknown else min(finite_counts, default=INFINITE),
            row_bytes=sum(node.row_bytes for node in self.inputs),
            origin_error=origin_error,
        )

    def open_indexed(self, context: ExecutionContext, epoch: int) -> Cursor:
        return _IndexedCursor(self, context, epoch)

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        return _ZipScan(self, context, epoch, position, state)


def _reads_files(node: Node[Any]) -> bool:
    return any(isinstance(source, SourceNode) and source.reads_files for source in walk_upstream(node))


def _zip_blocks(blocks: list[Block], origin_input: int) -> Block:
    other_columns = {name: column for block in blocks[1:] for name, column in block.columns.items()}
    block = blocks[0].with_columns(other_columns).with_origins(blocks[origin_input].origins)
    if block.provenance is None:
        return block
    rows = concat_blocks([Block(block.row_count, {}, None, other.provenance) for other in blocks])
    rows = rows.take(np.arange(rows.row_count).reshape(len(blocks), -1).T.ravel())
    return block.with_provenance(rows.merge_provenance(np.arange(0, rows.row_count + 1, len(blocks))))


class _IndexedCursor(Cursor):
    def __init__(self, node: Zip, context: ExecutionContext, epoch: int) -> None:
        super().__init__(node.label)
        self._length, self._origin_input = node.length, node.origin_input
        self._cursors = [input_node.open(context, epoch, b"") for input_node in node.inputs]

    @property
    def length(self) -> int | None:
        return self._length

    def fetch_rows(self, indices: Int64Array) -> Block:
        return _zip_blocks([cursor.take(indices) for cursor in self._cursors], self._origin_input)


class _ZipScan(Scan):
    """Inputs return different row counts, so each has a buffer. Its state is the one from before the buffered rows."""

    def __init__(self, node: Zip, context: ExecutionContext, epoch: int, position: int, state: bytes) -> None:
        self._node, self.position = node, position
        _, self._states = unpack_state(state, 0, len(node.inputs))
        self._readers = [
            InputReader(input_node, context, epoch, position, input_state)
            for input_node, input_state in zip(node.inputs, self._states, strict=True)
        ]
        self._buffers = [EMPTY_BLOCK] * len(node.inputs)

    def save_state(self) -> bytes:
        return pack_state(parts=self._states)

    def read_block(self) -> Block | None:
        max_rows = min(reader.block_row_count for reader in self._readers)
        for index, reader in enumerate(self._readers):
            if not self._buffers[index].row_count:
                if (block := reader.read_block(max_rows)) is None:
                    require_not_declared_infinite(self._node.inputs[index])
                    return None
                self._buffers[index] = block
        row_count = min(block.row_count for block in self._buffers)
        result = EMPTY_BLOCK
        if row_count:
            result = _zip_blocks([block.slice(0, row_count) for block in self._buffers], self._node.origin_input)
        self._buffers = [block.slice(row_count, block.row_count) for block in self._buffers]
        for index, reader in enumerate(self._readers):
            if not self._buffers[index].row_count:
                self._states[index] = reader.cursor.save_state()
        return result
