"""The base class of nodes that are always sequential."""

from typing import Any

from google.protobuf.message import Message

from feedline_server.execution.properties import PlanProperties, Volatility
from feedline_server.plan.node import Node


class ScanNode[S: Message](Node[S]):
    """A stateful node whose row count depends on its input's values. It implements `create_scan`."""

    forwards_bigtable_cells = False

    def inherit_properties(self) -> PlanProperties:
        return add_scan_volatility(self, super().inherit_properties()).as_sequential()


def add_scan_volatility(node: Node[Any], properties: PlanProperties) -> PlanProperties:
    """Returns `properties` with the volatility of a `node` whose row count depends on its input's values."""
    volatility = properties.volatility
    if Volatility.VALUES in volatility:
        volatility |= Volatility.ROWS
    if node.reads_bigtable:
        volatility |= Volatility.DELETES
    return properties.replace(volatility=volatility)
