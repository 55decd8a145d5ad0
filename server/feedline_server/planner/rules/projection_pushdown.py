"""Projection pushdown: every node reads only the columns that it or a downstream node requires."""

from collections.abc import Callable, Sequence, Set
from typing import Any

from feedline.schema import Array
from feedline_server.columnar.block import Block
from feedline_server.execution.properties import Access
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.node import Node, RowWiseNode, SourceNode
from feedline_server.planner.rules.base import DerivedNode

#: Dropping columns dissolves a block's column group, so each remaining column then has a cost in every block.
_MAX_UNGROUPED_COLUMNS = 16


def push_down_projections(output: Node[Any]) -> Node[Any]:
    return project(output, output.schema.keys(), can_omit=lambda node: False)


def project(output: Node[Any], columns: Set[str], can_omit: Callable[[RowWiseNode[Any]], bool]) -> Node[Any]:
    """Returns a node with the rows, origins and cursor states of `output`, and at least `columns`, which may be empty.

    A row-wise node that writes no required column is removed if `can_omit(node)`, and with it the errors that it would
    raise. A node with several consumers is copied for each distinct set of required columns.
    """
    results: dict[tuple[Node[Any], frozenset[str]], Node[Any]] = {}

    def prune(node: Node[Any], columns: Set[str]) -> Node[Any]:
        key = node, frozenset(node.schema if _requires_all_columns(node) else columns)
        if key not in results:
            results[key] = rewrite(*key)
        return results[key]

    def rewrite(node: Node[Any], columns: Set[str]) -> Node[Any]:
        if isinstance(node, SourceNode):
            return _project_source(node, columns)
        if isinstance(node, RowWiseNode) and node.is_indexed and can_omit(node) and not columns & node.written_columns:
            return _drop_extra_columns(prune(node.input, columns), columns)
        required = node.get_required_columns(columns)
        inputs = [prune(*arguments) for arguments in zip(node.inputs, required, strict=True)]
        if _benefits_from_projection(node, inputs, required):
            inputs = [_drop_extra_columns(inputs[0], required[0])]
        return node.with_inputs(inputs).with_projection(columns)

    return prune(output, columns)


def _requires_all_columns(node: Node[Any]) -> bool:
    """The states of a volatile scan hold digests of whole rows. With on_error="skip", any column may drop a row."""
    return not node.is_indexed and (bool(node.properties.volatility) or node.skips_rows)


def _benefits_from_projection(node: Node[Any], inputs: Sequence[Node[Any]], required: Sequence[Set[str]]) -> bool:
    """Whether `node` may copy or buffer extra input columns, at a higher cost than that of dropping them."""
    if len(node.inputs) != 1 or isinstance(node, RowWiseNode):
        return False
    return len(required[0]) <= max(_MAX_UNGROUPED_COLUMNS, len(inputs[0].schema) // 2)


def _project_source(source: SourceNode[Any], columns: Set[str]) -> Node[Any]:
    if len(columns) == len(source.schema):
        return source
    if not columns and source.is_indexed:
        return _OriginSource(source)
    # A sequential source must still decode one column to count its rows.
    return source.with_projection(columns or {next(iter(source.schema))})


def _drop_extra_columns(node: Node[Any], columns: Set[str]) -> Node[Any]:
    if len(node.schema) == len(columns):
        return node
    schema = {name: column_type for name, column_type in node.schema.items() if name in columns}
    return _Projection(node, [node], node.properties.replace(schema=schema))


class _Projection(DerivedNode, RowWiseNode[Any]):
    written_columns = read_columns = frozenset[str]()

    def describe(self) -> str:
        return "projection"

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        return block.select(self.schema)


class _OriginSource(DerivedNode, SourceNode[Any]):
    """The rows of an indexed source without any columns. It reads no file."""

    def __init__(self, source: SourceNode[Any]) -> None:
        self._source = source
        super().__init__(source, [], source.properties.replace(schema={}, row_bytes=1, access=Access.RANDOM))

    def check_resume(self) -> None:
        self._source.check_resume()

    def take(self, indices: Int64Array, epoch: int) -> Block:
        return Block(len(indices), {})

    def get_origins(self, indices: Int64Array, epoch: int) -> Array:
        return self._source.get_origins(indices, epoch)

    def get_file_path(self, file_index: int) -> str | None:
        return self._source.get_file_path(file_index)
