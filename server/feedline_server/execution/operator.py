"""What execution needs from a plan's node."""

from collections.abc import Set
from typing import Protocol

from feedline.schema import Schema
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor
from feedline_server.execution.properties import PlanProperties


class Operator(Protocol):
    """`plan.node.Node` implements it, and documents its members."""

    @property
    def label(self) -> str: ...

    @property
    def digest(self) -> str: ...

    @property
    def schema(self) -> Schema: ...

    @property
    def row_bytes(self) -> int: ...

    @property
    def is_indexed(self) -> bool: ...

    @property
    def length(self) -> int | None: ...

    @property
    def properties(self) -> PlanProperties: ...

    @property
    def reads_bigtable(self) -> bool: ...

    def __hash__(self) -> int: ...

    def open(self, context: ExecutionContext, epoch: int, state: bytes, /) -> Cursor: ...

    def get_period(self, columns: Set[str], /) -> int | None: ...

    def is_volatile_in(self, context: ExecutionContext, /) -> bool: ...
