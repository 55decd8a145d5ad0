from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Fingerprint(_message.Message):
    __slots__ = ("spec", "data")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    spec: str
    data: str
    def __init__(self, spec: _Optional[str] = ..., data: _Optional[str] = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ("format", "fingerprint", "epoch", "row", "cursor", "samples")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    format: int
    fingerprint: Fingerprint
    epoch: int
    row: int
    cursor: bytes
    samples: bytes
    def __init__(self, format: _Optional[int] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., epoch: _Optional[int] = ..., row: _Optional[int] = ..., cursor: _Optional[bytes] = ..., samples: _Optional[bytes] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("consumer", "label", "position", "commit_time")
    CONSUMER_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    COMMIT_TIME_FIELD_NUMBER: _ClassVar[int]
    consumer: str
    label: str
    position: Position
    commit_time: str
    def __init__(self, consumer: _Optional[str] = ..., label: _Optional[str] = ..., position: _Optional[_Union[Position, _Mapping]] = ..., commit_time: _Optional[str] = ...) -> None: ...
