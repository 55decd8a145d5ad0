"""Spec files: a Pipeline message in its JSON form, written as JSON or YAML."""

import json
import os
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from feedline.dataset import Dataset
from feedline.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from feedline.v1.pipeline_pb2 import Pipeline

type Spec = Dataset | Pipeline | os.PathLike[str]

SPEC_FILE_SUFFIXES = (".yaml", ".yml", ".json")


def to_pipeline(spec: Spec) -> Pipeline:
    if isinstance(spec, Dataset):
        return spec.to_proto()
    if isinstance(spec, Pipeline):
        return spec
    if isinstance(spec, os.PathLike):
        return load_spec_file(Path(spec))
    is_split = isinstance(spec, dict) and spec and all(isinstance(part, Dataset) for part in spec.values())
    raise InvalidArgumentError(
        f"a spec is a Dataset, a Pipeline message or a spec file's pathlib.Path, not {type(spec).__name__}"
        + (f"; choose one of the parts, as in parts[{next(iter(spec))!r}]" if is_split else "")
    )


def load_spec_file(path: Path) -> Pipeline:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise NotFoundError(f"cannot read the spec file {path}: {error.strerror}") from None
    try:
        is_json = path.suffix.lower() == ".json"
        return _parse_document(json.loads(data, object_pairs_hook=_build_unique_dict) if is_json else _load_yaml(data))
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path}: {error}") from None


def _parse_document(document: Any) -> Pipeline:
    if not isinstance(document, dict) or set(document) != {"nodes"} or not isinstance(document["nodes"], list):
        raise ValueError("a spec has the one key 'nodes', which holds a list")
    pipeline = Pipeline()
    for index, node in enumerate(document["nodes"]):
        if not isinstance(node, dict):
            raise ValueError(f"node {index} is {node!r}; write an operator and its fields, as in 'repeat: {{}}'")
        # `- repeat:` without a value is an operator without arguments.
        node = {key: {} if value is None and key not in ("id", "inputs") else value for key, value in node.items()}
        for key, value in node.items():
            if key not in ("id", "inputs") and not isinstance(value, dict):
                raise ValueError(f"node {index}: {key} is {value!r}; give its fields by name, in braces")
        try:
            json_format.ParseDict(node, pipeline.nodes.add())
        except (json_format.ParseError, TypeError) as error:
            raise ValueError(f"node {index}: {error}") from None
        if kind := pipeline.nodes[index].WhichOneof("op"):
            # Protobuf would read an empty `stop:` as 0. Only optional fields may be left blank.
            for field in getattr(pipeline.nodes[index], kind).DESCRIPTOR.fields:
                is_blank = node.get(kind, {}).get(field.name, "") is None
                if is_blank and field.default_value == 0 and not field.has_presence:
                    raise ValueError(f"node {index}: {field.name} has no value; set one, or omit the field")
    return pipeline


def _build_unique_dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


def _load_yaml(data: bytes) -> Any:
    try:
        from feedline._spec import yaml_loader
    except ImportError:
        raise FailedPreconditionError("reading a YAML spec needs PyYAML: pip install pyyaml") from None
    return yaml_loader.load_yaml(data)
