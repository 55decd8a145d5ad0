"""A node of the old version and its counterpart in the new one, with the stream's position in the old node."""

import dataclasses
import functools
from collections.abc import Callable, Set
from typing import Any

from feedline._wire.info import INFINITE
from feedline.v1.migration_pb2 import NodeHistory
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.probing import count_rows
from feedline_server.plan.node import Node
from feedline_server.plan.preparation import prepare_upstream
from feedline_server.planner.migration.history import Generations
from feedline_server.planner.migration.reading import optimize_for_columns
from feedline_server.planner.migration.rebuild import NodeBuilder


class InexactMigrationError(Exception):
    """A change cannot be migrated exactly. The message names the node and the change."""


@dataclasses.dataclass(frozen=True)
class Migration:
    """What all pairs of one migration share."""

    generation: int
    new_builder: NodeBuilder
    context: ExecutionContext
    #: A description of each change, as a set that keeps its order.
    changes: dict[str, None] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class NodePair:
    """The position is computed only when it is needed, because that may read rows."""

    migration: Migration
    old_builder: NodeBuilder
    #: Both are unoptimized nodes of their versions' plans. `history` is that of `old`.
    old: Node[Any]
    new: Node[Any]
    history: NodeHistory
    epoch: int
    #: The columns of the node that the stream reads.
    columns: Set[str]
    find_row: Callable[[NodePair], int]
    find_state: Callable[[], bytes]
    #: Those of the node's current pass, and whether it has had a pass before that.
    generations: Generations = dataclasses.field(default_factory=Generations)
    has_earlier_passes: bool = False
    #: The old nodes through which the stream reads `old`, from the output on.
    consumers: tuple[Node[Any], ...] = ()

    @functools.cached_property
    def row(self) -> int:
        """The first row that may change, because no delivered row depends on it. It is at most the old length."""
        return self.find_row(self)

    @functools.cached_property
    def state(self) -> bytes:
        """A cursor state that is valid at `row`. No result may depend on which one it is."""
        return self.find_state()

    @functools.cached_property
    def current(self) -> Node[Any]:
        """`old` with its history: the node whose rows the stream has been reading."""
        return self.old_builder.build_node(self.old, self.history, self.generations)

    def create_input_pair(
        self,
        old: Node[Any],
        new: Node[Any],
        history: NodeHistory,
        find_row: Callable[[NodePair], int],
        find_state: Callable[[], bytes],
        **changes: Any,
    ) -> NodePair:
        """Returns the pair of one of the node's inputs. `changes` sets its other fields."""
        return dataclasses.replace(
            self,
            old=old,
            new=new,
            history=history,
            find_row=find_row,
            find_state=find_state,
            consumers=(*self.consumers, self.old),
            **changes,
        )

    def prepare_node(self, node: Node[Any], extra_columns: Set[str] = frozenset()) -> Node[Any]:
        """Returns an optimized copy of `node`, which has the rows of `current`, that is ready to be opened."""
        optimized = optimize_for_columns(node, self.columns | extra_columns, self.migration.context)
        prepare_upstream(optimized)
        return optimized

    def count_rows(self, max_rows: int) -> int:
        """Returns the old length, or `max_rows` if that is less. `state` must be valid at `max_rows`."""
        node = self.current
        if node.cardinality is INFINITE:
            return max_rows
        if node.length is not None:
            return min(node.length, max_rows)
        return count_rows(self.prepare_node(node).open(self.migration.context, self.epoch, self.state), max_rows)

    def record_change(self, description: str) -> None:
        self.migration.changes[f"{self.new.label}: {description}"] = None

    def create_refusal(self, problem: str) -> InexactMigrationError:
        return InexactMigrationError(f"{self.new.label}: {problem}")
