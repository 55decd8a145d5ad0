"""The node classes of this package, for the registry."""

from feedline_server.operators.tabular.join import Join
from feedline_server.operators.tabular.parse_json import ParseJson
from feedline_server.operators.tabular.sample import Sample
from feedline_server.operators.tabular.window import Window

__all__ = ["Join", "ParseJson", "Sample", "Window"]
