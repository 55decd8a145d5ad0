"""Descriptions of datasets and snapshots."""

import enum
from dataclasses import dataclass, field
from datetime import datetime
from typing import Final

from feedline.schema import Schema, schema_from_proto
from feedline.v1 import service_pb2, state_pb2
from feedline.v1.pipeline_pb2 import Pipeline


class CardinalityKind(enum.Enum):
    """A cardinality that is not a number."""

    INFINITE = "infinite"
    UNKNOWN = "unknown"

    def __str__(self) -> str:
        return self.value


INFINITE: Final = CardinalityKind.INFINITE
UNKNOWN: Final = CardinalityKind.UNKNOWN
type Cardinality = int | CardinalityKind


def cardinality_from_proto(message: service_pb2.Cardinality) -> Cardinality:
    kind = message.WhichOneof("kind")
    return message.count if kind == "count" else CardinalityKind(kind or "unknown")


def cardinality_to_proto(count: Cardinality) -> service_pb2.Cardinality:
    if isinstance(count, int):
        return service_pb2.Cardinality(count=count)
    return service_pb2.Cardinality(infinite=True) if count is INFINITE else service_pb2.Cardinality(unknown=True)


@dataclass(frozen=True)
class DatasetInfo:
    """One version of a dataset."""

    name: str
    version: int
    schema: Schema
    #: The number of elements in an epoch, `fl.INFINITE` or `fl.UNKNOWN`.
    cardinality: Cardinality
    #: Whether an element can be read without reading those before it.
    indexed: bool
    #: Whether the elements depend on something that the server cannot pin, such as a table.
    external_state: bool
    #: The size of the final batch, or None if the last node is not a batch.
    batch_size: int | None
    #: The digests of the spec and of the data.
    fingerprint: tuple[str, str]
    #: None in the result of `list`, and for a spec over 1 MiB unless `describe` was called with `pinned=True`.
    spec: Pipeline | None = field(repr=False)
    #: The class names of `read_files(label="folder")`, in the order of their labels. Empty in the result of `list`.
    classes: list[str] = field(repr=False)
    #: The optimized plan as human-readable text. None unless `describe` was called with `plan=True`.
    plan: str | None = field(default=None, repr=False)
    #: The number of rows in an epoch, before the final batch. None if it is infinite or unknown. For a version that an
    #: earlier release stored, it requires `describe(plan=True)`.
    row_count: int | None = None
    #: Whether the final batch drops its remainder.
    drop_remainder: bool = field(default=False, repr=False)

    @classmethod
    def from_proto(cls, message: service_pb2.Dataset) -> DatasetInfo:
        return cls(
            name=message.name,
            version=message.version,
            schema=schema_from_proto(message.columns),
            cardinality=cardinality_from_proto(message.cardinality),
            indexed=message.indexed,
            external_state=message.external_state,
            batch_size=message.batch_size or None,
            fingerprint=(message.fingerprint.spec, message.fingerprint.data),
            spec=message.pipeline if message.HasField("pipeline") else None,
            classes=list(message.classes),
            plan=message.plan or None,
            row_count=message.row_count if message.HasField("row_count") else None,
            drop_remainder=message.drop_remainder,
        )


@dataclass(frozen=True)
class SnapshotInfo:
    """A committed position."""

    consumer: str
    label: str | None
    epoch: int
    #: The number of rows that all ranks together had consumed.
    row: int
    time: datetime

    @classmethod
    def from_proto(cls, message: state_pb2.Snapshot) -> SnapshotInfo:
        time = datetime.fromisoformat(message.commit_time)
        return cls(message.consumer, message.label or None, message.position.epoch, message.position.row, time)
