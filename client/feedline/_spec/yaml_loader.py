"""Loads and dumps YAML specs, without the YAML 1.1 rules by which `no` is false, `010` is 8 and `1e-3` is a str."""

import re
from typing import Any

import yaml
from google.protobuf.descriptor import FieldDescriptor

from feedline.v1.pipeline_pb2 import Pipeline

_TAG_PREFIX = "tag:yaml.org,2002:"
_EXPONENT_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_OCTAL_OR_SEXAGESIMAL = re.compile(r"[-+]?0+[1-7][0-7]|.*:")


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        _tag_message_strings(node, Pipeline.DESCRIPTOR)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise ValueError(f"line {key.start_mark.line + 1}: the key {key.value!r} is given twice")
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        number = self.construct_yaml_int(node)
        if _OCTAL_OR_SEXAGESIMAL.match(node.value):
            raise ValueError(
                f"line {node.start_mark.line + 1}: YAML reads {node.value} as {number}; "
                "write the number without leading zeros or colons, or put text in quotes"
            )
        return number


class _Dumper(yaml.SafeDumper):
    pass


_Loader.add_constructor(_TAG_PREFIX + "int", _Loader.construct_integer)
_Loader.add_constructor(_TAG_PREFIX + "timestamp", lambda loader, node: node.value)
yaml.add_implicit_resolver(_TAG_PREFIX + "float", _EXPONENT_FLOAT, list("-+.0123456789"), _Loader, _Dumper)


def load_yaml(data: bytes) -> Any:
    try:
        return yaml.load(data, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def dump_yaml(document: Any) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False)


def _tag_message_strings(node: yaml.Node, message: Any) -> None:
    """Tags as a string every value of a string or bytes field of `message` or of a nested message."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _tag_message_strings(item, message)
    elif isinstance(node, yaml.MappingNode):
        is_map = message.GetOptions().map_entry
        for key, value in node.value:
            if key.tag == _TAG_PREFIX + "merge":
                _tag_message_strings(value, message)
            elif is_map:
                _tag_field_strings(key, message.fields_by_name["key"])
                _tag_field_strings(value, message.fields_by_name["value"])
            elif field := message.fields_by_name.get(
                name := str(key.value), message.fields_by_camelcase_name.get(name)
            ):
                _tag_field_strings(value, field)
            elif isinstance(key, yaml.ScalarNode):  # So that the error quotes it, like the 000 of `{stop: 1,000}`.
                key.tag = _TAG_PREFIX + "str"


def _tag_field_strings(node: yaml.Node, field: Any) -> None:
    if field.type == FieldDescriptor.TYPE_MESSAGE and field.message_type.file.package == "feedline.v1":
        _tag_message_strings(node, field.message_type)
    elif field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
        for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if isinstance(item, yaml.ScalarNode) and item.tag in (
                _TAG_PREFIX + "bool",
                _TAG_PREFIX + "int",
                _TAG_PREFIX + "float",
            ):
                item.tag = _TAG_PREFIX + "str"
