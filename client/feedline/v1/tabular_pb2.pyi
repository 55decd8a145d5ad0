from feedline.v1 import sources_pb2 as _sources_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ReadDelta(_message.Message):
    __slots__ = ("path", "columns", "fill_null", "version", "options")
    class FillNullEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    PATH_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FILL_NULL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    path: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    fill_null: _containers.ScalarMap[str, int]
    version: int
    options: _sources_pb2.FileOptions
    def __init__(self, path: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., fill_null: _Optional[_Mapping[str, int]] = ..., version: _Optional[int] = ..., options: _Optional[_Union[_sources_pb2.FileOptions, _Mapping]] = ...) -> None: ...

class ParseJson(_message.Message):
    __slots__ = ("column", "schema", "fill_null", "prefix", "keep")
    class SchemaEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class FillNullEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    FILL_NULL_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    column: str
    schema: _containers.ScalarMap[str, str]
    fill_null: _containers.ScalarMap[str, int]
    prefix: str
    keep: bool
    def __init__(self, column: _Optional[str] = ..., schema: _Optional[_Mapping[str, str]] = ..., fill_null: _Optional[_Mapping[str, int]] = ..., prefix: _Optional[str] = ..., keep: bool = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("on", "other_on", "prefix", "on_missing")
    ON_FIELD_NUMBER: _ClassVar[int]
    OTHER_ON_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    ON_MISSING_FIELD_NUMBER: _ClassVar[int]
    on: _containers.RepeatedScalarFieldContainer[str]
    other_on: _containers.RepeatedScalarFieldContainer[str]
    prefix: str
    on_missing: str
    def __init__(self, on: _Optional[_Iterable[str]] = ..., other_on: _Optional[_Iterable[str]] = ..., prefix: _Optional[str] = ..., on_missing: _Optional[str] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("weights", "balance_by", "count", "seed")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    BALANCE_BY_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    weights: str
    balance_by: _containers.RepeatedScalarFieldContainer[str]
    count: int
    seed: int
    def __init__(self, weights: _Optional[str] = ..., balance_by: _Optional[_Iterable[str]] = ..., count: _Optional[int] = ..., seed: _Optional[int] = ...) -> None: ...

class Window(_message.Message):
    __slots__ = ("size", "stride", "by", "order_by")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    ORDER_BY_FIELD_NUMBER: _ClassVar[int]
    size: int
    stride: int
    by: _containers.RepeatedScalarFieldContainer[str]
    order_by: str
    def __init__(self, size: _Optional[int] = ..., stride: _Optional[int] = ..., by: _Optional[_Iterable[str]] = ..., order_by: _Optional[str] = ...) -> None: ...
