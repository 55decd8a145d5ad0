"""A graph of nodes and its conversion to a spec."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.v1.pipeline_pb2 import Node, Pipeline


def flatten_column_names(columns: Sequence[str | Sequence[str]]) -> list[Any]:
    """Flattens the arguments of a method that takes column names individually or as a list."""
    return [name for argument in columns for name in (argument if isinstance(argument, list | tuple) else [argument])]


def to_number_list(numbers: Any) -> Any:
    """Flattens a number or a nested sequence of numbers for a repeated field. None leaves the field unset."""
    return None if numbers is None else np.ravel(numbers).tolist()


class Graph:
    def __init__(self, kind: str, /, *inputs: Graph, **fields: Any) -> None:
        """`kind` names a field of the Node message, and `fields` populate it. A value of None leaves a field unset."""
        for source in inputs:
            if not isinstance(source, Graph):
                raise InvalidArgumentError(f"{kind}: an input must be a Dataset, not {type(source).__name__}")
        try:
            self._node = Node(**{kind: {key: value for key, value in fields.items() if value is not None}})  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            arguments = ", ".join(f"{key}={value!r:.60}" for key, value in fields.items() if value is not None)
            raise InvalidArgumentError(f"{kind}({arguments}): {error}") from None
        self._kind = kind
        self._inputs = inputs

    def _add_node(self, kind: str, /, *others: Graph, **fields: Any) -> Self:
        """Returns a new graph whose output node reads this graph and `others`."""
        return type(self)(kind, self, *others, **fields)

    def to_proto(self) -> Pipeline:
        """Returns the spec as a Pipeline message. A node gets an id only if another node must refer to it."""
        order = self._sort_topologically()
        indices = {dataset: index for index, dataset in enumerate(order)}
        pipeline = Pipeline(nodes=[dataset._node for dataset in order])
        for index, dataset in enumerate(order):
            if [indices[source] for source in dataset._inputs] == [index - 1]:
                continue
            for source in dataset._inputs:
                name = pipeline.nodes[indices[source]].id = f"{source._kind}_{indices[source]}"
                pipeline.nodes[index].inputs.append(name)
        return pipeline

    def _sort_topologically(self) -> list[Graph]:
        """Returns every node once, after its inputs. Iterative, because a graph can exceed the recursion limit."""
        visited: dict[Graph, None] = {}
        stack = [self]
        while stack:
            unvisited = [source for source in stack[-1]._inputs if source not in visited]
            if unvisited:
                stack.append(unvisited[0])
            else:
                visited[stack.pop()] = None
        return list(visited)

    def __repr__(self) -> str:
        return f"<feedline.Dataset {', '.join(dataset._kind for dataset in self._sort_topologically())}>"
