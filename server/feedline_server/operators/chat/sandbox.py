"""The Jinja environment of chat templates: that of transformers, without anything random or time-dependent."""

import datetime
import json
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, Undefined, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

#: Attributes that the sandbox always allows, by type. Its general check takes longer than the rest of most templates.
_SAFE_ATTRIBUTES: dict[type, frozenset[str]] = {
    str: frozenset({"split", "strip", "lstrip", "rstrip", "startswith", "endswith", "replace"}),
    dict: frozenset({"get", "items", "keys", "values"}),
    LoopContext: frozenset({"first", "last", "index", "index0", "length", "previtem", "nextitem"}),
}
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _PublicNamespace(Namespace):
    """Rejects names such as __html__, which Jinja's filters would call without the sandbox's checks."""

    def __init__(*arguments: Any, **values: Any) -> None:
        Namespace.__init__(arguments[0])
        for name, value in dict(*arguments[1:], **values).items():
            arguments[0][name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name[:1] == "_":
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        Namespace.__setitem__(self, name, value)


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        scope = nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line_number)
        scope.is_generation_block = True  # type: ignore[attr-defined]  # Jinja does not allow new node classes.
        return scope


def is_generation_block(node: nodes.Node) -> bool:
    return hasattr(node, "is_generation_block")


class ChatSandbox(ImmutableSandboxedEnvironment):
    def __init__(self, now: datetime.datetime) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        del self.globals["lipsum"], self.filters["random"]
        self.filters["tojson"] = _encode_json
        # The class `dict` would expose its mutating methods, as in dict.update(message, ...).
        self.globals["dict"] = lambda *arguments, **values: dict(*arguments, **values)
        self.globals["namespace"] = _PublicNamespace
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda format: now.strftime(format)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else Undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _PublicNamespace and attribute in (values := obj._Namespace__attrs):
            return values[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *arguments: Any, **values: Any) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) in _SAFE_ATTRIBUTES:
            # Jinja passes these two to every call in a loop or block.
            values.pop("_loop_vars", None)
            values.pop("_block_vars", None)
            return function(*arguments, **values)
        return super().call(context, function, *arguments, **values)


def _encode_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's filter, it neither sorts keys nor escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
