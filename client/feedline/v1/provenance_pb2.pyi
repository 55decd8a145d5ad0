from feedline.v1 import state_pb2 as _state_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetProvenanceRequest(_message.Message):
    __slots__ = ("name", "index", "position", "epoch", "version", "global_batch_size")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    name: str
    index: int
    position: _state_pb2.Position
    epoch: int
    version: int
    global_batch_size: int
    def __init__(self, name: _Optional[str] = ..., index: _Optional[int] = ..., position: _Optional[_Union[_state_pb2.Position, _Mapping]] = ..., epoch: _Optional[int] = ..., version: _Optional[int] = ..., global_batch_size: _Optional[int] = ...) -> None: ...

class Provenance(_message.Message):
    __slots__ = ("files", "file_indices", "row_indices")
    class File(_message.Message):
        __slots__ = ("source", "path")
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        PATH_FIELD_NUMBER: _ClassVar[int]
        source: str
        path: str
        def __init__(self, source: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...
    FILES_FIELD_NUMBER: _ClassVar[int]
    FILE_INDICES_FIELD_NUMBER: _ClassVar[int]
    ROW_INDICES_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedCompositeFieldContainer[Provenance.File]
    file_indices: _containers.RepeatedScalarFieldContainer[int]
    row_indices: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, files: _Optional[_Iterable[_Union[Provenance.File, _Mapping]]] = ..., file_indices: _Optional[_Iterable[int]] = ..., row_indices: _Optional[_Iterable[int]] = ...) -> None: ...

class GetProgressRequest(_message.Message):
    __slots__ = ("name", "position")
    NAME_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    name: str
    position: _state_pb2.Position
    def __init__(self, name: _Optional[str] = ..., position: _Optional[_Union[_state_pb2.Position, _Mapping]] = ...) -> None: ...

class SourceProgress(_message.Message):
    __slots__ = ("source", "row_count", "token_count", "epoch")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_COUNT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    source: str
    row_count: int
    token_count: int
    epoch: int
    def __init__(self, source: _Optional[str] = ..., row_count: _Optional[int] = ..., token_count: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("sources",)
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.RepeatedCompositeFieldContainer[SourceProgress]
    def __init__(self, sources: _Optional[_Iterable[_Union[SourceProgress, _Mapping]]] = ...) -> None: ...
