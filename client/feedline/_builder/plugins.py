"""The operator that calls a user-defined function."""

import json
from collections.abc import Mapping
from typing import Any, Self

from google.protobuf import json_format
from google.protobuf.struct_pb2 import Struct

from feedline._builder.graph import Graph
from feedline.errors import InvalidArgumentError


class PluginMethods(Graph):
    def apply(self, function: str, arguments: Mapping[str, Any] | None = None, *, seed: int | None = None) -> Self:
        """Calls a function that the server has loaded on every element, and adds the columns that it returns.

        Args:
            function: The name of a function that is decorated with `fl.function`.
            arguments: Its keyword arguments, as JSON values.
            seed: Determines the seed of each row, together with the epoch and the row index (default 0).
        """
        if not isinstance(function, str):
            raise InvalidArgumentError(
                f"apply takes a function's name, not a {type(function).__name__}: a spec carries no code. "
                "Decorate the function with @fl.function and start the server with --plugin"
            )
        return self._add_node(
            "apply", function=function, arguments=_build_struct(arguments) if arguments else None, seed=seed
        )


def _build_struct(arguments: Mapping[str, Any]) -> Struct:
    try:
        return json_format.Parse(json.dumps(dict(arguments), allow_nan=False, default=_convert_numpy_value), Struct())
    except (TypeError, ValueError, OverflowError, json_format.ParseError) as error:
        raise InvalidArgumentError(f"apply: arguments must be a dict of JSON values: {error}") from None


def _convert_numpy_value(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{value!r:.60} is a {type(value).__name__}")
    return value.tolist()
