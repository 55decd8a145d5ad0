"""The base class of take, skip and shard."""

from collections.abc import Set

from google.protobuf.message import Message

from feedline_server.plan.node import Node


class SliceNode[S: Message](Node[S]):
    """A node that selects rows by index, so its rows depend on the epoch if its input's order does."""

    forwards_columns = True

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        return self.properties.order_epoch_dependent or self.input.depends_on_epoch(columns)
