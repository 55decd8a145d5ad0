from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Cache(_message.Message):
    __slots__ = ("freeze",)
    FREEZE_FIELD_NUMBER: _ClassVar[int]
    freeze: bool
    def __init__(self, freeze: bool = ...) -> None: ...

class CacheChunkHeader(_message.Message):
    __slots__ = ("key", "partition_index", "chunk_index", "first_row", "row_count", "is_last", "next_state", "skipped_rows")
    class SkippedRowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    PARTITION_INDEX_FIELD_NUMBER: _ClassVar[int]
    CHUNK_INDEX_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    NEXT_STATE_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_ROWS_FIELD_NUMBER: _ClassVar[int]
    key: str
    partition_index: int
    chunk_index: int
    first_row: int
    row_count: int
    is_last: bool
    next_state: bytes
    skipped_rows: _containers.ScalarMap[int, int]
    def __init__(self, key: _Optional[str] = ..., partition_index: _Optional[int] = ..., chunk_index: _Optional[int] = ..., first_row: _Optional[int] = ..., row_count: _Optional[int] = ..., is_last: bool = ..., next_state: _Optional[bytes] = ..., skipped_rows: _Optional[_Mapping[int, int]] = ...) -> None: ...

class CacheManifest(_message.Message):
    __slots__ = ("key", "partitions", "skipped_rows")
    class Partition(_message.Message):
        __slots__ = ("row_counts",)
        ROW_COUNTS_FIELD_NUMBER: _ClassVar[int]
        row_counts: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, row_counts: _Optional[_Iterable[int]] = ...) -> None: ...
    class SkippedRowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_ROWS_FIELD_NUMBER: _ClassVar[int]
    key: str
    partitions: _containers.RepeatedCompositeFieldContainer[CacheManifest.Partition]
    skipped_rows: _containers.ScalarMap[int, int]
    def __init__(self, key: _Optional[str] = ..., partitions: _Optional[_Iterable[_Union[CacheManifest.Partition, _Mapping]]] = ..., skipped_rows: _Optional[_Mapping[int, int]] = ...) -> None: ...
