"""Finds the columns that sources must read as JSON text, because `tokenize_chat` uses them.

Splitting free-form JSON into typed columns loses key order, and the difference between a string and the JSON that it
spells. The result depends only on the spec, so it is the same with and without the optimizer.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from feedline.v1.pipeline_pb2 import Node, Pipeline
from feedline_server.operators.chat.inputs import get_input_columns
from feedline_server.planner.registry import load_node_classes

_NESTED_SOURCES = ("read_jsonl", "read_parquet", "read_arrow")


def find_json_columns(pipeline: Pipeline, input_indices: Sequence[Sequence[int]]) -> dict[int, dict[str, bool]]:
    """Returns `PlanContext.json_columns` by node index."""
    json_columns: dict[int, dict[str, bool]] = defaultdict(dict)
    for index, node in enumerate(pipeline.nodes):
        if node.HasField("tokenize_chat"):
            for name, is_optional in get_input_columns(node.tokenize_chat).items():
                for source_index, source_name in _find_sources(pipeline, input_indices, index, name):
                    json_columns[source_index][source_name] = is_optional
    return json_columns


def _find_sources(
    pipeline: Pipeline, input_indices: Sequence[Sequence[int]], reader_index: int, name: str
) -> list[tuple[int, str]]:
    """Returns each source of the column `name` with its name there, or nothing if a node needs its typed fields."""
    sources, stack = [], [(input_indices[reader_index][0], name)]
    while stack:
        index, name = stack.pop()
        node = pipeline.nodes[index]
        if (input_name := _get_input_name(node, name)) is None:
            return []
        if input_indices[index]:
            stack += [(input_index, input_name) for input_index in input_indices[index]]
        else:
            sources.append((index, name))
    return sources


def _get_input_name(node: Node, name: str) -> str | None:
    """Returns the name in `node`'s input of its column `name`, or None unless it forwards the column as a whole."""
    kind = node.WhichOneof("op") or ""
    spec = getattr(node, kind)
    if kind in _NESTED_SOURCES:
        named_columns = [*spec.columns, *spec.fill_null, *getattr(spec, "schema", ())]
        is_selected = not spec.columns or name in spec.columns
        return name if is_selected and not any(other.startswith(name + ".") for other in named_columns) else None
    if f"{name}." in str(spec):
        return None
    match kind:
        case "rename":
            old_names = {new: old for old, new in spec.columns.items()}
            return old_names.get(name, None if name in spec.columns else name)
        case "select":
            return name if name in spec.columns else None
        case "filter" | "map":
            expressions = [spec.expression] if kind == "filter" else [*spec.columns, *spec.columns.values()]
            return None if re.search(rf"\b{re.escape(name)}\b", " ".join(expressions)) else name
        case "unique" | "enumerate" | "cache":
            return name
    return name if kind != "zip" and load_node_classes()[kind].forwards_columns else None
