"""The service's unary calls without I/O: each is a serialized request and a parser for the response."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from feedline._spec.files import Spec, to_pipeline
from feedline._wire.activity import Activity
from feedline._wire.info import DatasetInfo, SnapshotInfo
from feedline._wire.provenance import RowOrigin, SourceProgress, progress_from_proto, provenance_from_proto
from feedline._wire.state import State, position_to_state, state_to_position
from feedline._wire.values import Sparse
from feedline.errors import InvalidArgumentError
from feedline.schema import INTEGER_DTYPES
from feedline.v1 import service_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Feedline"]
READ_METHOD_PATH = f"/{SERVICE.full_name}/Read"


@dataclass(frozen=True)
class UnaryCall[T]:
    path: str
    request: bytes
    parse: Callable[[bytes], T]


def build_message[M: Message](message_type: type[M], **fields: Any) -> M:
    """Creates a request message. Raises InvalidArgumentError, naming the argument, if a value has the wrong type."""
    if not isinstance(dataset_name := fields.get("name", ""), str):
        raise InvalidArgumentError(f"name is {dataset_name!r:.80}; it must be the str passed to create(name, ds)")
    for name, value in fields.items():
        if not isinstance(value, Message):
            try:
                message_type(**{name: value})
            except (TypeError, ValueError) as error:
                raise InvalidArgumentError(f"{name}={value!r:.80} is not allowed: {error}") from None
    return message_type(**fields)


def build_call[T](method: str, convert: Callable[[Any], T], **fields: Any) -> UnaryCall[T]:
    descriptor = SERVICE.methods_by_name[method]
    request = build_message(GetMessageClass(descriptor.input_type), **fields)
    response_type = GetMessageClass(descriptor.output_type)
    path = f"/{SERVICE.full_name}/{method}"
    return UnaryCall(path, request.SerializeToString(), lambda data: convert(response_type.FromString(data)))


def create_dataset(name: str, spec: Spec, replace: bool) -> UnaryCall[DatasetInfo]:
    return build_call("CreateDataset", DatasetInfo.from_proto, name=name, pipeline=to_pipeline(spec), replace=replace)


def describe_dataset(name: str, version: int | None, pinned: bool, plan: bool) -> UnaryCall[DatasetInfo]:
    return build_call("GetDataset", DatasetInfo.from_proto, name=name, version=version, pinned=pinned, plan=plan)


def list_datasets() -> UnaryCall[list[DatasetInfo]]:
    return build_call(
        "ListDatasets", lambda response: [DatasetInfo.from_proto(dataset) for dataset in response.datasets]
    )


def repin_dataset(name: str, version: int | None) -> UnaryCall[DatasetInfo]:
    return build_call("RepinDataset", DatasetInfo.from_proto, name=name, version=version)


def delete_dataset(name: str, force: bool) -> UnaryCall[None]:
    return build_call("DeleteDataset", lambda response: None, name=name, force=force)


def reload_plugins() -> UnaryCall[dict[str, str]]:
    return build_call("ReloadPlugins", lambda response: dict(sorted(response.versions.items())))


def peek_elements(name: str, columns: Sequence[str] | None, **fields: Any) -> UnaryCall[list[dict[str, Any]]]:
    def convert(response: pb.PeekResponse) -> list[dict[str, Any]]:
        elements = map(json_format.MessageToDict, response.elements)
        return [
            {
                column.name: _restore_integers(element[column.name], column.dtype in INTEGER_DTYPES)
                for column in response.columns
            }
            for element in elements
        ]

    if isinstance(node := fields.get("node"), int):
        fields["node"] = str(node)
    return build_call("Peek", convert, name=name, columns=[columns] if isinstance(columns, str) else columns, **fields)


def _restore_integers(value: Any, is_integer: bool) -> Any:
    """Converts the floats of a protobuf JSON value, which has no integer type, back to integers."""
    if isinstance(value, dict):
        return {key: _restore_integers(value[key], is_integer or key != "values") for key in Sparse._fields}
    if isinstance(value, list):
        return [_restore_integers(item, is_integer) for item in value]
    return int(value) if is_integer and isinstance(value, float) else value


def get_provenance(
    name: str, index: int, state: Mapping[str, Any] | None, **fields: int | None
) -> UnaryCall[list[RowOrigin]]:
    position = None if state is None else state_to_position(state)
    return build_call("GetProvenance", provenance_from_proto, name=name, index=index, position=position, **fields)


def get_progress(name: str, state: Mapping[str, Any]) -> UnaryCall[dict[str, SourceProgress]]:
    return build_call("GetProgress", progress_from_proto, name=name, position=state_to_position(state))


def get_activity(nodes: bool, tag: str | None = None) -> UnaryCall[Activity]:
    return build_call("ListStreams", Activity.from_proto, nodes=nodes, tag=tag)


def list_snapshots(name: str, consumer: str | None) -> UnaryCall[list[SnapshotInfo]]:
    def convert(response: pb.ListSnapshotsResponse) -> list[SnapshotInfo]:
        return [SnapshotInfo.from_proto(snapshot) for snapshot in response.snapshots]

    return build_call("ListSnapshots", convert, name=name, consumer=consumer)


def export_snapshot(name: str, consumer: str, label: str | None) -> UnaryCall[State]:
    return build_call(
        "GetSnapshot", lambda response: position_to_state(response.position), name=name, consumer=consumer, label=label
    )


def commit_snapshot(
    name: str, consumer: str, state: Mapping[str, Any], label: str | None, ticket: int = 0, sequence: int = 0
) -> UnaryCall[SnapshotInfo]:
    fields = {"name": name, "consumer": consumer, "label": label, "ticket": ticket, "sequence": sequence}
    return build_call("CommitSnapshot", SnapshotInfo.from_proto, position=state_to_position(state), **fields)


def delete_snapshots(name: str, consumer: str, label: str | None) -> UnaryCall[int]:
    if label == "":
        raise InvalidArgumentError("the label is empty; name one, or omit it to delete all the consumer's commits")
    return build_call(
        "DeleteSnapshots", lambda response: int(response.deleted), name=name, consumer=consumer, label=label
    )
