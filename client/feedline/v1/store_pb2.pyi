from feedline.v1 import pipeline_pb2 as _pipeline_pb2
from feedline.v1 import service_pb2 as _service_pb2
from feedline.v1 import state_pb2 as _state_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CursorState(_message.Message):
    __slots__ = ("numbers", "parts", "signature")
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    parts: _containers.RepeatedScalarFieldContainer[bytes]
    signature: bytes
    def __init__(self, numbers: _Optional[_Iterable[int]] = ..., parts: _Optional[_Iterable[bytes]] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Samples(_message.Message):
    __slots__ = ("answers", "history", "history_digest")
    class AnswersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    HISTORY_DIGEST_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.ScalarMap[str, bytes]
    history: bytes
    history_digest: str
    def __init__(self, answers: _Optional[_Mapping[str, bytes]] = ..., history: _Optional[bytes] = ..., history_digest: _Optional[str] = ...) -> None: ...

class Pins(_message.Message):
    __slots__ = ("base", "names", "sizes", "digests", "inferred", "versions", "base_directories", "checksum_digest", "classes")
    class DigestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    class InferredEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    BASE_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    INFERRED_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    BASE_DIRECTORIES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    base: str
    names: _containers.RepeatedScalarFieldContainer[str]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    digests: _containers.ScalarMap[int, bytes]
    inferred: _containers.ScalarMap[str, bytes]
    versions: FileVersions
    base_directories: _containers.RepeatedScalarFieldContainer[str]
    checksum_digest: bytes
    classes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, base: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ..., sizes: _Optional[_Iterable[int]] = ..., digests: _Optional[_Mapping[int, bytes]] = ..., inferred: _Optional[_Mapping[str, bytes]] = ..., versions: _Optional[_Union[FileVersions, _Mapping]] = ..., base_directories: _Optional[_Iterable[str]] = ..., checksum_digest: _Optional[bytes] = ..., classes: _Optional[_Iterable[str]] = ...) -> None: ...

class FileVersions(_message.Message):
    __slots__ = ("modified", "changed", "checksums")
    MODIFIED_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    modified: bytes
    changed: bytes
    checksums: bytes
    def __init__(self, modified: _Optional[bytes] = ..., changed: _Optional[bytes] = ..., checksums: _Optional[bytes] = ...) -> None: ...

class StoredDataset(_message.Message):
    __slots__ = ("folder", "versions")
    class Version(_message.Message):
        __slots__ = ("description", "plan_id")
        DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
        PLAN_ID_FIELD_NUMBER: _ClassVar[int]
        description: _service_pb2.Dataset
        plan_id: str
        def __init__(self, description: _Optional[_Union[_service_pb2.Dataset, _Mapping]] = ..., plan_id: _Optional[str] = ...) -> None: ...
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    folder: str
    versions: _containers.RepeatedCompositeFieldContainer[StoredDataset.Version]
    def __init__(self, folder: _Optional[str] = ..., versions: _Optional[_Iterable[_Union[StoredDataset.Version, _Mapping]]] = ...) -> None: ...

class StoredPlan(_message.Message):
    __slots__ = ("pipeline", "pins", "format")
    class PinsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Pins
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Pins, _Mapping]] = ...) -> None: ...
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    pipeline: _pipeline_pb2.Pipeline
    pins: _containers.MessageMap[int, Pins]
    format: int
    def __init__(self, pipeline: _Optional[_Union[_pipeline_pb2.Pipeline, _Mapping]] = ..., pins: _Optional[_Mapping[int, Pins]] = ..., format: _Optional[int] = ...) -> None: ...

class StoredConsumer(_message.Message):
    __slots__ = ("issued", "ticket", "sequence", "commits", "owner", "launches")
    class Commit(_message.Message):
        __slots__ = ("state", "label", "time")
        STATE_FIELD_NUMBER: _ClassVar[int]
        LABEL_FIELD_NUMBER: _ClassVar[int]
        TIME_FIELD_NUMBER: _ClassVar[int]
        state: str
        label: str
        time: str
        def __init__(self, state: _Optional[str] = ..., label: _Optional[str] = ..., time: _Optional[str] = ...) -> None: ...
    class Owner(_message.Message):
        __slots__ = ("salt", "digest", "was_only_token", "tickets")
        SALT_FIELD_NUMBER: _ClassVar[int]
        DIGEST_FIELD_NUMBER: _ClassVar[int]
        WAS_ONLY_TOKEN_FIELD_NUMBER: _ClassVar[int]
        TICKETS_FIELD_NUMBER: _ClassVar[int]
        salt: bytes
        digest: bytes
        was_only_token: bool
        tickets: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, salt: _Optional[bytes] = ..., digest: _Optional[bytes] = ..., was_only_token: bool = ..., tickets: _Optional[_Iterable[int]] = ...) -> None: ...
    class Launch(_message.Message):
        __slots__ = ("key", "id", "start", "time_ns", "last_earlier_ticket", "closed", "predecessor_ids")
        KEY_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        TIME_NS_FIELD_NUMBER: _ClassVar[int]
        LAST_EARLIER_TICKET_FIELD_NUMBER: _ClassVar[int]
        CLOSED_FIELD_NUMBER: _ClassVar[int]
        PREDECESSOR_IDS_FIELD_NUMBER: _ClassVar[int]
        key: str
        id: str
        start: _state_pb2.Snapshot
        time_ns: int
        last_earlier_ticket: int
        closed: bool
        predecessor_ids: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, key: _Optional[str] = ..., id: _Optional[str] = ..., start: _Optional[_Union[_state_pb2.Snapshot, _Mapping]] = ..., time_ns: _Optional[int] = ..., last_earlier_ticket: _Optional[int] = ..., closed: bool = ..., predecessor_ids: _Optional[_Iterable[str]] = ...) -> None: ...
    ISSUED_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    COMMITS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    LAUNCHES_FIELD_NUMBER: _ClassVar[int]
    issued: int
    ticket: int
    sequence: int
    commits: _containers.RepeatedCompositeFieldContainer[StoredConsumer.Commit]
    owner: StoredConsumer.Owner
    launches: _containers.RepeatedCompositeFieldContainer[StoredConsumer.Launch]
    def __init__(self, issued: _Optional[int] = ..., ticket: _Optional[int] = ..., sequence: _Optional[int] = ..., commits: _Optional[_Iterable[_Union[StoredConsumer.Commit, _Mapping]]] = ..., owner: _Optional[_Union[StoredConsumer.Owner, _Mapping]] = ..., launches: _Optional[_Iterable[_Union[StoredConsumer.Launch, _Mapping]]] = ...) -> None: ...

class StoredKeys(_message.Message):
    __slots__ = ("count", "data", "lengths", "input", "checksum")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    count: int
    data: bytes
    lengths: bytes
    input: bytes
    checksum: int
    def __init__(self, count: _Optional[int] = ..., data: _Optional[bytes] = ..., lengths: _Optional[bytes] = ..., input: _Optional[bytes] = ..., checksum: _Optional[int] = ...) -> None: ...
