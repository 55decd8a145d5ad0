"""The apply operator, which calls a plugin function."""

import inspect
import re
from annotationlib import Format
from collections.abc import Mapping, Sequence, Set
from typing import Any

from google.protobuf.struct_pb2 import Struct, Value

from feedline.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from feedline.plugins import parse_types
from feedline.schema import Schema
from feedline.v1 import plugins_pb2
from feedline_server.columnar.block import Block
from feedline_server.common.digest import copy_without_defaults
from feedline_server.common.validation import select_columns
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import CONTENT_PIN_PREFIX, PlanContext
from feedline_server.plan.parallel_map import ParallelMapNode
from feedline_server.plugins.calling import PluginStage
from feedline_server.plugins.loading import PluginFunction, describe_exception
from feedline_server.runtime.stage_executor import Stage


class Apply(ParallelMapNode[plugins_pb2.Apply]):
    kind = "apply"

    def plan_stage(self, context: PlanContext) -> tuple[Stage, PlanProperties]:
        function = _find_pinned_function(self.spec.function, context)
        function_spec = function.spec
        _pin_contents(function, context)
        # A plugin's annotations may refer to names that it imports only for type checkers.
        signature = inspect.signature(function.call, annotation_format=Format.FORWARDREF)
        seed_parameter = "seed" if function_spec.per == "row" else "seeds"
        is_seeded = seed_parameter in signature.parameters
        arguments = self._bind_arguments(signature, [seed_parameter] if is_seeded else [])
        self._input_schema = select_columns(self.schema, function_spec.inputs or self.schema)
        output_schema = self._resolve_output_schema(function, arguments)
        self._written_columns = {*self._input_schema, *output_schema}
        self.uses_position = self.is_random = is_seeded
        self.needs_processes = function_spec.processes
        stage = PluginStage(
            function.identity,
            function.sources,
            arguments,
            self.spec.seed if is_seeded else None,
            self._input_schema,
            output_schema,
        )
        epoch_dependent = self.properties.epoch_dependent or is_seeded
        return stage, self.properties.replace(schema=self.schema | output_schema, epoch_dependent=epoch_dependent)

    def _bind_arguments(self, signature: inspect.Signature, reserved_names: list[str]) -> dict[str, Any]:
        fields = self.spec.arguments.fields
        for name in reserved_names:
            if name in fields:
                raise InvalidArgumentError(f"{name!r} is no argument: each row gets its own. Set apply's `seed`")
        arguments = {
            name: _convert_value(fields[name], _expects_float(signature.parameters.get(name)))
            for name in sorted(fields)
        }
        try:
            signature.bind({}, **dict.fromkeys(reserved_names), **arguments)
        except TypeError as error:
            raise InvalidArgumentError(
                f"the arguments do not fit function {self.spec.function}{signature}: {error}"
            ) from None
        return arguments

    def _resolve_output_schema(self, function: PluginFunction, arguments: dict[str, Any]) -> Schema:
        outputs = function.spec.outputs
        if not callable(outputs):
            return outputs
        try:
            types = outputs(dict(self._input_schema), **arguments)
        except BaseException as error:
            raise InvalidArgumentError(
                f"outputs= of function {function.spec.name!r} raised {describe_exception(error)}"
            ) from None
        return parse_types(types)

    def get_canonical_spec(self) -> plugins_pb2.Apply:
        return copy_without_defaults(self.spec, seed=0, arguments=Struct())

    @property
    def written_columns(self) -> Set[str]:
        """Includes the function's inputs, for which it may return new values."""
        return self._written_columns

    @property
    def read_columns(self) -> Set[str]:
        return self._input_schema.keys()

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        inputs = Block(block.row_count, {name: block.columns[name] for name in self._input_schema})
        return block.with_columns(super().apply(inputs, indices, epoch).columns)


def _find_pinned_function(name: str, context: PlanContext) -> PluginFunction:
    """Returns the loaded function, or the earlier one that a stored dataset has pinned. Pins or checks its version."""
    functions: Mapping[str, PluginFunction] = context.environment.functions
    version_pin = f"version of function {name!r}"
    retired: Sequence[PluginFunction] = context.environment.retired_functions
    for function in (*filter(None, [functions.get(name)]), *retired) if retired else ():
        pins = {version_pin: function.spec.version.encode(), _get_source_pin_name(name): function.source_digest}
        if function.spec.name == name and all(context.pins.inferred.get(key) == value for key, value in pins.items()):
            return function
    if name not in functions:
        raise NotFoundError(
            f"the server has no function {name!r} (it has {', '.join(map(repr, sorted(functions))) or 'none'}); "
            "mark it with @fl.function and start the server with --plugin MODULE"
        )
    function = functions[name]
    version = function.spec.version
    pinned_version = context.get_or_pin(version_pin, version.encode).decode()
    if pinned_version != version:
        raise FailedPreconditionError(
            f"the dataset was created with version {pinned_version} of function {name!r}, but the server has version "
            f"{version}; load the earlier code to continue, or create the dataset again with replace=True"
        )
    return function


def _get_source_pin_name(name: str) -> str:
    return f"{CONTENT_PIN_PREFIX}function {name!r}"


def _pin_contents(function: PluginFunction, context: PlanContext) -> None:
    """Pins the digests of the function's source and declared files, or compares them with their pins."""
    name = function.spec.name

    def pin_digest(key: str, digest: bytes, description: str) -> None:
        if context.get_or_pin(key, lambda: digest) != digest:
            raise FailedPreconditionError(
                f"{description} has changed since the dataset was created; restore it and restart the server to "
                "continue, or create the dataset again with replace=True"
            )

    pin_digest(_get_source_pin_name(name), function.source_digest, f"the source code of function {name!r}")
    for file in function.files:
        description = f"{file.path}, which function {name!r} declares,"
        pin_digest(f"{CONTENT_PIN_PREFIX}file {file.name!r}", file.verify(), description)


def _expects_float(parameter: inspect.Parameter | None) -> bool:
    if parameter is None:
        return False
    type_names = re.findall(r"\w+", str(parameter.annotation))
    return "int" not in type_names and ("float" in type_names or isinstance(parameter.default, float))


def _convert_value(value: Value, keep_floats: bool) -> Any:
    """Returns `value` as a Python object, with sorted keys. Unless `keep_floats`, integral numbers become int.

    A Struct stores every number as a float, and its key order differs between processes.
    """
    field = value.WhichOneof("kind")
    if field == "struct_value":
        return {name: _convert_value(item, keep_floats) for name, item in sorted(value.struct_value.fields.items())}
    if field == "list_value":
        return [_convert_value(item, keep_floats) for item in value.list_value.values]
    if field != "number_value":
        return None if field in (None, "null_value") else getattr(value, str(field))
    number = value.number_value
    if keep_floats or not number.is_integer() or abs(number) > 2**64:
        return number
    if abs(number) >= 2**53:
        raise InvalidArgumentError(f"the argument {number:.0f} may have been rounded; from 2^53 on, give a string")
    return int(number)
