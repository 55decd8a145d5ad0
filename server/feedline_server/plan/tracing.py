"""Provenance: the source rows of which a row is made.

A *traced* plan is a copy of a plan in which each source labels its rows. The labels travel in `Block.provenance`, as a
list for each row, and the nodes that merge rows merge their lists. The plans that streams read are not traced.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import FailedPreconditionError
from feedline.schema import Array
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import ListColumn, NumericColumn, get_numeric_values
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, UnaryCursor
from feedline_server.execution.origins import FILE, ROW, SOURCE, UNKNOWN_ROW
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.node import Node, SourceNode

#: The names of the mix inputs that enclose a node, outermost first.
type InputNames = tuple[str, ...]
type SourceIdentity = InputNames | tuple[int, str]


class SourceUse(NamedTuple):
    """A source, as one named input reads it."""

    input_names: InputNames
    node: Node[Any]

    @property
    def identity(self) -> SourceIdentity:
        """Equal for the sources that are reported as one: those of a named input, or the copies of one node."""
        return self.input_names or (self.node.index, self.node.digest)

    def get_path(self, file_index: int) -> str | None:
        return self.node.get_file_path(file_index) if isinstance(self.node, SourceNode) else None


def list_named_inputs(node: Node[Any], names: InputNames) -> list[tuple[Node[Any], InputNames]]:
    """Returns each of the `row_inputs` of `node` with its enclosing names. `names` are those of `node`."""
    named_inputs = zip(node.row_inputs, node.input_names or [""] * len(node.row_inputs), strict=True)
    return [(input_node, (*names, name) if name else names) for input_node, name in named_inputs]


def with_row_inputs[N: Node[Any]](node: N, inputs: Sequence[Node[Any]]) -> N:
    return node.with_inputs([*node.inputs[: len(node.inputs) - len(inputs)], *inputs])


def list_sources(node: Node[Any], names: InputNames = ()) -> list[SourceUse]:
    """Returns the sources of `node` depth first, once for each path to them. The optimizer preserves this list."""
    if not node.inputs:
        return [SourceUse(names, node)]
    return [use for arguments in list_named_inputs(node, names) for use in list_sources(*arguments)]


def name_sources(sources: Iterable[SourceUse]) -> dict[SourceIdentity, str]:
    """Unnamed sources of different versions can have one label, so the later ones are numbered."""
    names: dict[SourceIdentity, str] = {}
    for source in sources:
        name = base_name = "/".join(source.input_names) or source.node.label
        number = 1
        while source.identity not in names and name in names.values():
            name = f"{base_name} #{(number := number + 1)}"
        names.setdefault(source.identity, name)
    return names


def trace_sources(output: Node[Any]) -> Node[Any]:
    """Returns a node with the rows and cursor states of `output`, whose blocks have provenance.

    Each item has the first three columns of an origin array. Its SOURCE is an index in `list_sources(output)`.
    """
    source_count = 0

    def trace_node(node: Node[Any]) -> Node[Any]:
        nonlocal source_count
        if node.inputs and not node.stores_provenance:
            return with_row_inputs(node, [*map(trace_node, node.row_inputs)])
        first_ordinal, source_count = source_count, source_count + len(list_sources(node))
        return (_TracedCache if node.stores_provenance else _TracedSource)(node, _ordinal=first_ordinal)

    return trace_node(output)


def get_provenance_items(block: Block) -> Array:
    """Returns the concatenated provenance of the rows of a traced node's `block`."""
    if not block.row_count:
        return np.empty((0, 3), np.int64)
    assert isinstance(block.provenance, ListColumn)
    return get_numeric_values(block.provenance.items)


def make_provenance(row_count: int, first: int, second: Array | int, third: Array | int) -> ListColumn:
    """Returns provenance with one item for each row. The other arguments are the item's three numbers."""
    items = np.empty((row_count, 3), np.int64)
    items[:, 0], items[:, 1], items[:, 2] = first, second, third
    return ListColumn(np.arange(row_count + 1), NumericColumn(items))


class LabelingNode(Node[Any]):
    """Has the rows and the cursor states of its input, and sets their provenance. It is invisible in metrics."""

    #: If a pack after it must keep the provenance: the keys of the source groups that the provenance indexes, if any.
    group_keys: Sequence[int] | None = None

    def __init__(self, node: Node[Any], **attributes: Any) -> None:
        super().__init__(node.spec, [node], node.label, node.index)
        vars(self).update(attributes, digest=node.digest, cache_key=node.cache_key, properties=node.properties)
        self.freeze()

    @abstractmethod
    def label_rows(self, block: Block, indices: Int64Array, context: ExecutionContext) -> Block:
        """Returns `block`, which holds the rows at `indices`, with provenance. `context` is the consumer's."""

    def open_input(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        return self.input.open(context, epoch, state)

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        return _LabelingCursor(self, self.open_input(context, epoch, state), context)

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        return self.input.depends_on_epoch(columns)

    def get_period(self, columns: Set[str]) -> int | None:
        return self.input.get_period(columns)

    @property
    def reads_bigtable(self) -> bool:
        return self.input.reads_bigtable

    @property
    def forwards_bigtable_cells(self) -> bool:
        return self.input.forwards_bigtable_cells


class _LabelingCursor(UnaryCursor):
    def __init__(self, node: LabelingNode, source: Cursor, context: ExecutionContext) -> None:
        super().__init__(node.label, source)
        self._node, self._context = node, context

    def take(self, indices: Int64Array) -> Block:
        """Leaves metrics and error annotation to the source's `take`."""
        return self.fetch_rows(indices)

    def fetch_rows(self, indices: Int64Array) -> Block:
        block = self.source.take(indices)
        return self._node.label_rows(block, indices[: block.row_count], self._context) if block.row_count else block


class _TracedSource(LabelingNode):
    group_keys = ()
    _ordinal: int

    def open_input(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        return self.input.open(dataclasses.replace(context, tracks_origins=True), epoch, state)

    def label_rows(self, block: Block, indices: Int64Array, context: ExecutionContext) -> Block:
        # A table has no origins, so its rows are numbered in the order of the scan.
        files, rows = (0, indices) if block.origins is None else (block.origins[:, FILE], block.origins[:, ROW])
        if not self.is_indexed and rows.max() >= UNKNOWN_ROW:
            raise FailedPreconditionError(
                "the state descends from one of an earlier release, which lacks the row indices in the files that were "
                "open; leave out the state, and give the element's index from the start of the epoch"
            )
        block = block.with_provenance(make_provenance(block.row_count, self._ordinal, files, rows))
        return block if context.tracks_origins else block.with_origins(None)


class _TracedCache(_TracedSource):
    """Converts the ordinals that a node has stored, which are relative to its input, to those of the whole plan."""

    def open_input(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        return self.input.open_with_provenance(context, epoch, state)

    def label_rows(self, block: Block, indices: Int64Array, context: ExecutionContext) -> Block:
        assert isinstance(block.provenance, ListColumn)
        items = get_provenance_items(block).copy()
        items[:, SOURCE] += self._ordinal
        return block.with_provenance(ListColumn(block.provenance.offsets, NumericColumn(items)))
