from feedline.v1 import migration_pb2 as _migration_pb2
from feedline.v1 import pipeline_pb2 as _pipeline_pb2
from feedline.v1 import plugins_pb2 as _plugins_pb2
from feedline.v1 import provenance_pb2 as _provenance_pb2
from feedline.v1 import state_pb2 as _state_pb2
from feedline.v1 import tensor_pb2 as _tensor_pb2
from feedline.v1 import transports_pb2 as _transports_pb2
from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tail(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TAIL_UNSPECIFIED: _ClassVar[Tail]
    TAIL_PAD: _ClassVar[Tail]
    TAIL_DROP: _ClassVar[Tail]
    TAIL_UNEVEN: _ClassVar[Tail]

class StreamState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STREAM_STATE_UNSPECIFIED: _ClassVar[StreamState]
    STREAM_STATE_OPENING: _ClassVar[StreamState]
    STREAM_STATE_MAKING: _ClassVar[StreamState]
    STREAM_STATE_SENDING: _ClassVar[StreamState]
    STREAM_STATE_HELD: _ClassVar[StreamState]
    STREAM_STATE_ENDED: _ClassVar[StreamState]
TAIL_UNSPECIFIED: Tail
TAIL_PAD: Tail
TAIL_DROP: Tail
TAIL_UNEVEN: Tail
STREAM_STATE_UNSPECIFIED: StreamState
STREAM_STATE_OPENING: StreamState
STREAM_STATE_MAKING: StreamState
STREAM_STATE_SENDING: StreamState
STREAM_STATE_HELD: StreamState
STREAM_STATE_ENDED: StreamState

class Cardinality(_message.Message):
    __slots__ = ("count", "infinite", "unknown")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    INFINITE_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    count: int
    infinite: bool
    unknown: bool
    def __init__(self, count: _Optional[int] = ..., infinite: bool = ..., unknown: bool = ...) -> None: ...

class Dataset(_message.Message):
    __slots__ = ("name", "version", "columns", "cardinality", "indexed", "external_state", "fingerprint", "batch_size", "pipeline", "classes", "plan", "row_count", "drop_remainder")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    CARDINALITY_FIELD_NUMBER: _ClassVar[int]
    INDEXED_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_STATE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    DROP_REMAINDER_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    columns: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Column]
    cardinality: Cardinality
    indexed: bool
    external_state: bool
    fingerprint: _state_pb2.Fingerprint
    batch_size: int
    pipeline: _pipeline_pb2.Pipeline
    classes: _containers.RepeatedScalarFieldContainer[str]
    plan: str
    row_count: int
    drop_remainder: bool
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[_tensor_pb2.Column, _Mapping]]] = ..., cardinality: _Optional[_Union[Cardinality, _Mapping]] = ..., indexed: bool = ..., external_state: bool = ..., fingerprint: _Optional[_Union[_state_pb2.Fingerprint, _Mapping]] = ..., batch_size: _Optional[int] = ..., pipeline: _Optional[_Union[_pipeline_pb2.Pipeline, _Mapping]] = ..., classes: _Optional[_Iterable[str]] = ..., plan: _Optional[str] = ..., row_count: _Optional[int] = ..., drop_remainder: bool = ...) -> None: ...

class CreateDatasetRequest(_message.Message):
    __slots__ = ("name", "pipeline", "replace")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    name: str
    pipeline: _pipeline_pb2.Pipeline
    replace: bool
    def __init__(self, name: _Optional[str] = ..., pipeline: _Optional[_Union[_pipeline_pb2.Pipeline, _Mapping]] = ..., replace: bool = ...) -> None: ...

class GetDatasetRequest(_message.Message):
    __slots__ = ("name", "version", "pinned", "plan")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    pinned: bool
    plan: bool
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., pinned: bool = ..., plan: bool = ...) -> None: ...

class RepinDatasetRequest(_message.Message):
    __slots__ = ("name", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class ListDatasetsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListDatasetsResponse(_message.Message):
    __slots__ = ("datasets",)
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    datasets: _containers.RepeatedCompositeFieldContainer[Dataset]
    def __init__(self, datasets: _Optional[_Iterable[_Union[Dataset, _Mapping]]] = ...) -> None: ...

class DeleteDatasetRequest(_message.Message):
    __slots__ = ("name", "force")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    force: bool
    def __init__(self, name: _Optional[str] = ..., force: bool = ...) -> None: ...

class DeleteDatasetResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("name", "limit", "version", "position", "start", "consumer", "label", "epoch", "rank", "world_size", "tail", "reconnect", "compact", "link_key", "reused_slots", "tag", "ended_texts", "skip", "migrate", "global_batch_size", "stripe")
    class Reconnect(_message.Message):
        __slots__ = ("ticket", "batch_size")
        TICKET_FIELD_NUMBER: _ClassVar[int]
        BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
        ticket: int
        batch_size: int
        def __init__(self, ticket: _Optional[int] = ..., batch_size: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    TAIL_FIELD_NUMBER: _ClassVar[int]
    RECONNECT_FIELD_NUMBER: _ClassVar[int]
    COMPACT_FIELD_NUMBER: _ClassVar[int]
    LINK_KEY_FIELD_NUMBER: _ClassVar[int]
    REUSED_SLOTS_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    ENDED_TEXTS_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    MIGRATE_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    STRIPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    limit: int
    version: int
    position: _state_pb2.Position
    start: int
    consumer: str
    label: str
    epoch: int
    rank: int
    world_size: int
    tail: Tail
    reconnect: ReadRequest.Reconnect
    compact: bool
    link_key: bytes
    reused_slots: _transports_pb2.ReusedSlots
    tag: str
    ended_texts: bool
    skip: int
    migrate: bool
    global_batch_size: int
    stripe: _transports_pb2.Stripe
    def __init__(self, name: _Optional[str] = ..., limit: _Optional[int] = ..., version: _Optional[int] = ..., position: _Optional[_Union[_state_pb2.Position, _Mapping]] = ..., start: _Optional[int] = ..., consumer: _Optional[str] = ..., label: _Optional[str] = ..., epoch: _Optional[int] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., tail: _Optional[_Union[Tail, str]] = ..., reconnect: _Optional[_Union[ReadRequest.Reconnect, _Mapping]] = ..., compact: bool = ..., link_key: _Optional[bytes] = ..., reused_slots: _Optional[_Union[_transports_pb2.ReusedSlots, _Mapping]] = ..., tag: _Optional[str] = ..., ended_texts: bool = ..., skip: _Optional[int] = ..., migrate: bool = ..., global_batch_size: _Optional[int] = ..., stripe: _Optional[_Union[_transports_pb2.Stripe, _Mapping]] = ...) -> None: ...

class Opened(_message.Message):
    __slots__ = ("position", "rows_per_step", "resumed", "ticket", "columns", "version", "batch_size", "has_skip", "has_global_batches", "allows_stripes")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ROWS_PER_STEP_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    HAS_SKIP_FIELD_NUMBER: _ClassVar[int]
    HAS_GLOBAL_BATCHES_FIELD_NUMBER: _ClassVar[int]
    ALLOWS_STRIPES_FIELD_NUMBER: _ClassVar[int]
    position: _state_pb2.Position
    rows_per_step: int
    resumed: bool
    ticket: int
    columns: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Column]
    version: int
    batch_size: int
    has_skip: bool
    has_global_batches: bool
    allows_stripes: bool
    def __init__(self, position: _Optional[_Union[_state_pb2.Position, _Mapping]] = ..., rows_per_step: _Optional[int] = ..., resumed: bool = ..., ticket: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[_tensor_pb2.Column, _Mapping]]] = ..., version: _Optional[int] = ..., batch_size: _Optional[int] = ..., has_skip: bool = ..., has_global_batches: bool = ..., allows_stripes: bool = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("elements", "buffers", "cursor", "widths", "rows_apart", "cursors", "slot", "dropped_slots", "skipped_rows")
    class SkippedRowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    WIDTHS_FIELD_NUMBER: _ClassVar[int]
    ROWS_APART_FIELD_NUMBER: _ClassVar[int]
    CURSORS_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    DROPPED_SLOTS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_ROWS_FIELD_NUMBER: _ClassVar[int]
    elements: int
    buffers: _containers.RepeatedScalarFieldContainer[int]
    cursor: bytes
    widths: _containers.RepeatedScalarFieldContainer[int]
    rows_apart: _containers.RepeatedScalarFieldContainer[str]
    cursors: _containers.RepeatedScalarFieldContainer[bytes]
    slot: int
    dropped_slots: _containers.RepeatedScalarFieldContainer[int]
    skipped_rows: _containers.ScalarMap[int, int]
    def __init__(self, elements: _Optional[int] = ..., buffers: _Optional[_Iterable[int]] = ..., cursor: _Optional[bytes] = ..., widths: _Optional[_Iterable[int]] = ..., rows_apart: _Optional[_Iterable[str]] = ..., cursors: _Optional[_Iterable[bytes]] = ..., slot: _Optional[int] = ..., dropped_slots: _Optional[_Iterable[int]] = ..., skipped_rows: _Optional[_Mapping[int, int]] = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("row", "skipped_rows")
    class SkippedRowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    ROW_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_ROWS_FIELD_NUMBER: _ClassVar[int]
    row: int
    skipped_rows: _containers.ScalarMap[int, int]
    def __init__(self, row: _Optional[int] = ..., skipped_rows: _Optional[_Mapping[int, int]] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("data", "opened", "frame", "end")
    DATA_FIELD_NUMBER: _ClassVar[int]
    OPENED_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    opened: Opened
    frame: Frame
    end: End
    def __init__(self, data: _Optional[bytes] = ..., opened: _Optional[_Union[Opened, _Mapping]] = ..., frame: _Optional[_Union[Frame, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ...) -> None: ...

class PeekRequest(_message.Message):
    __slots__ = ("name", "limit", "start", "node", "columns", "epoch", "version", "summarize", "full", "global_batch_size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SUMMARIZE_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    limit: int
    start: int
    node: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    epoch: int
    version: int
    summarize: bool
    full: bool
    global_batch_size: int
    def __init__(self, name: _Optional[str] = ..., limit: _Optional[int] = ..., start: _Optional[int] = ..., node: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., epoch: _Optional[int] = ..., version: _Optional[int] = ..., summarize: bool = ..., full: bool = ..., global_batch_size: _Optional[int] = ...) -> None: ...

class PeekResponse(_message.Message):
    __slots__ = ("elements", "columns")
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    elements: _containers.RepeatedCompositeFieldContainer[_struct_pb2.Struct]
    columns: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Column]
    def __init__(self, elements: _Optional[_Iterable[_Union[_struct_pb2.Struct, _Mapping]]] = ..., columns: _Optional[_Iterable[_Union[_tensor_pb2.Column, _Mapping]]] = ...) -> None: ...

class ListStreamsRequest(_message.Message):
    __slots__ = ("nodes", "tag")
    NODES_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    nodes: bool
    tag: str
    def __init__(self, nodes: bool = ..., tag: _Optional[str] = ...) -> None: ...

class StreamSpan(_message.Message):
    __slots__ = ("opening_seconds", "making_seconds", "sending_seconds", "held_seconds", "elements", "bytes")
    OPENING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MAKING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SENDING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HELD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    opening_seconds: float
    making_seconds: float
    sending_seconds: float
    held_seconds: float
    elements: int
    bytes: int
    def __init__(self, opening_seconds: _Optional[float] = ..., making_seconds: _Optional[float] = ..., sending_seconds: _Optional[float] = ..., held_seconds: _Optional[float] = ..., elements: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class NodeCost(_message.Message):
    __slots__ = ("id", "kind", "inputs", "indexed", "rows", "bytes", "seconds", "skipped")
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    INDEXED_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    id: str
    kind: str
    inputs: _containers.RepeatedScalarFieldContainer[int]
    indexed: bool
    rows: int
    bytes: int
    seconds: float
    skipped: int
    def __init__(self, id: _Optional[str] = ..., kind: _Optional[str] = ..., inputs: _Optional[_Iterable[int]] = ..., indexed: bool = ..., rows: _Optional[int] = ..., bytes: _Optional[int] = ..., seconds: _Optional[float] = ..., skipped: _Optional[int] = ...) -> None: ...

class Stream(_message.Message):
    __slots__ = ("name", "version", "consumer", "rank", "world_size", "epoch", "row", "elements_sent", "bytes_sent", "peer", "id", "state", "state_seconds", "total", "recent", "rows", "rows_per_step", "shared_memory", "transport", "worker", "stripe", "last_commit", "nodes", "framing_seconds", "sharing_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_SENT_FIELD_NUMBER: _ClassVar[int]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STATE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    RECENT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ROWS_PER_STEP_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    STRIPE_FIELD_NUMBER: _ClassVar[int]
    LAST_COMMIT_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    FRAMING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SHARING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    consumer: str
    rank: int
    world_size: int
    epoch: int
    row: int
    elements_sent: int
    bytes_sent: int
    peer: str
    id: int
    state: StreamState
    state_seconds: float
    total: StreamSpan
    recent: StreamSpan
    rows: Cardinality
    rows_per_step: int
    shared_memory: bool
    transport: _transports_pb2.Transport
    worker: int
    stripe: _transports_pb2.Stripe
    last_commit: _state_pb2.Snapshot
    nodes: _containers.RepeatedCompositeFieldContainer[NodeCost]
    framing_seconds: float
    sharing_seconds: float
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., consumer: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., epoch: _Optional[int] = ..., row: _Optional[int] = ..., elements_sent: _Optional[int] = ..., bytes_sent: _Optional[int] = ..., peer: _Optional[str] = ..., id: _Optional[int] = ..., state: _Optional[_Union[StreamState, str]] = ..., state_seconds: _Optional[float] = ..., total: _Optional[_Union[StreamSpan, _Mapping]] = ..., recent: _Optional[_Union[StreamSpan, _Mapping]] = ..., rows: _Optional[_Union[Cardinality, _Mapping]] = ..., rows_per_step: _Optional[int] = ..., shared_memory: bool = ..., transport: _Optional[_Union[_transports_pb2.Transport, str]] = ..., worker: _Optional[int] = ..., stripe: _Optional[_Union[_transports_pb2.Stripe, _Mapping]] = ..., last_commit: _Optional[_Union[_state_pb2.Snapshot, _Mapping]] = ..., nodes: _Optional[_Iterable[_Union[NodeCost, _Mapping]]] = ..., framing_seconds: _Optional[float] = ..., sharing_seconds: _Optional[float] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("dataset", "what", "done", "total", "unit", "seconds")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    WHAT_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    what: str
    done: int
    total: int
    unit: str
    seconds: float
    def __init__(self, dataset: _Optional[str] = ..., what: _Optional[str] = ..., done: _Optional[int] = ..., total: _Optional[int] = ..., unit: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class ListStreamsResponse(_message.Message):
    __slots__ = ("streams", "tasks", "threads")
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    streams: _containers.RepeatedCompositeFieldContainer[Stream]
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    threads: int
    def __init__(self, streams: _Optional[_Iterable[_Union[Stream, _Mapping]]] = ..., tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ..., threads: _Optional[int] = ...) -> None: ...

class CommitSnapshotRequest(_message.Message):
    __slots__ = ("name", "consumer", "position", "label", "ticket", "sequence")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    consumer: str
    position: _state_pb2.Position
    label: str
    ticket: int
    sequence: int
    def __init__(self, name: _Optional[str] = ..., consumer: _Optional[str] = ..., position: _Optional[_Union[_state_pb2.Position, _Mapping]] = ..., label: _Optional[str] = ..., ticket: _Optional[int] = ..., sequence: _Optional[int] = ...) -> None: ...

class GetSnapshotRequest(_message.Message):
    __slots__ = ("name", "consumer", "label")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    name: str
    consumer: str
    label: str
    def __init__(self, name: _Optional[str] = ..., consumer: _Optional[str] = ..., label: _Optional[str] = ...) -> None: ...

class ListSnapshotsRequest(_message.Message):
    __slots__ = ("name", "consumer")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_FIELD_NUMBER: _ClassVar[int]
    name: str
    consumer: str
    def __init__(self, name: _Optional[str] = ..., consumer: _Optional[str] = ...) -> None: ...

class ListSnapshotsResponse(_message.Message):
    __slots__ = ("snapshots",)
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    snapshots: _containers.RepeatedCompositeFieldContainer[_state_pb2.Snapshot]
    def __init__(self, snapshots: _Optional[_Iterable[_Union[_state_pb2.Snapshot, _Mapping]]] = ...) -> None: ...

class DeleteSnapshotsRequest(_message.Message):
    __slots__ = ("name", "consumer", "label")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    name: str
    consumer: str
    label: str
    def __init__(self, name: _Optional[str] = ..., consumer: _Optional[str] = ..., label: _Optional[str] = ...) -> None: ...

class DeleteSnapshotsResponse(_message.Message):
    __slots__ = ("deleted",)
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    def __init__(self, deleted: _Optional[int] = ...) -> None: ...
