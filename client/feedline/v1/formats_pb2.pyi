from feedline.v1 import sources_pb2 as _sources_pb2
from feedline.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ReadFiles(_message.Message):
    __slots__ = ("paths", "columns", "label", "label_depth", "classes", "options")
    PATHS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    LABEL_DEPTH_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    columns: _containers.RepeatedScalarFieldContainer[str]
    label: str
    label_depth: int
    classes: _containers.RepeatedScalarFieldContainer[str]
    options: _sources_pb2.FileOptions
    def __init__(self, paths: _Optional[_Iterable[str]] = ..., columns: _Optional[_Iterable[str]] = ..., label: _Optional[str] = ..., label_depth: _Optional[int] = ..., classes: _Optional[_Iterable[str]] = ..., options: _Optional[_Union[_sources_pb2.FileOptions, _Mapping]] = ...) -> None: ...

class ReadTfrecord(_message.Message):
    __slots__ = ("paths", "index", "options")
    PATHS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    index: bool
    options: _sources_pb2.FileOptions
    def __init__(self, paths: _Optional[_Iterable[str]] = ..., index: bool = ..., options: _Optional[_Union[_sources_pb2.FileOptions, _Mapping]] = ...) -> None: ...

class ReadWebdataset(_message.Message):
    __slots__ = ("paths", "columns", "fill_null", "schema", "allow_missing", "index", "raw_sparse_members", "options")
    class FillNullEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class SchemaEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PATHS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FILL_NULL_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    ALLOW_MISSING_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    RAW_SPARSE_MEMBERS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    columns: _containers.RepeatedScalarFieldContainer[str]
    fill_null: _containers.ScalarMap[str, int]
    schema: _containers.ScalarMap[str, str]
    allow_missing: bool
    index: bool
    raw_sparse_members: bool
    options: _sources_pb2.FileOptions
    def __init__(self, paths: _Optional[_Iterable[str]] = ..., columns: _Optional[_Iterable[str]] = ..., fill_null: _Optional[_Mapping[str, int]] = ..., schema: _Optional[_Mapping[str, str]] = ..., allow_missing: bool = ..., index: bool = ..., raw_sparse_members: bool = ..., options: _Optional[_Union[_sources_pb2.FileOptions, _Mapping]] = ...) -> None: ...

class ReadMegatron(_message.Message):
    __slots__ = ("paths", "length", "stride", "options")
    PATHS_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    length: int
    stride: int
    options: _sources_pb2.FileOptions
    def __init__(self, paths: _Optional[_Iterable[str]] = ..., length: _Optional[int] = ..., stride: _Optional[int] = ..., options: _Optional[_Union[_sources_pb2.FileOptions, _Mapping]] = ...) -> None: ...

class ReadArrow(_message.Message):
    __slots__ = ("paths", "columns", "fill_null", "allow_missing", "flatten_tensors", "options")
    class FillNullEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    PATHS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FILL_NULL_FIELD_NUMBER: _ClassVar[int]
    ALLOW_MISSING_FIELD_NUMBER: _ClassVar[int]
    FLATTEN_TENSORS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    columns: _containers.RepeatedScalarFieldContainer[str]
    fill_null: _containers.ScalarMap[str, int]
    allow_missing: bool
    flatten_tensors: bool
    options: _sources_pb2.FileOptions
    def __init__(self, paths: _Optional[_Iterable[str]] = ..., columns: _Optional[_Iterable[str]] = ..., fill_null: _Optional[_Mapping[str, int]] = ..., allow_missing: bool = ..., flatten_tensors: bool = ..., options: _Optional[_Union[_sources_pb2.FileOptions, _Mapping]] = ...) -> None: ...

class ReadCsv(_message.Message):
    __slots__ = ("paths", "columns", "fill_null", "schema", "delimiter", "header", "skip_rows", "quote", "escape", "null_values", "decimal", "encoding", "thousands", "skip_footer", "header_rows", "skip_blank", "index", "options")
    class FillNullEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class SchemaEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PATHS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FILL_NULL_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    DELIMITER_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    SKIP_ROWS_FIELD_NUMBER: _ClassVar[int]
    QUOTE_FIELD_NUMBER: _ClassVar[int]
    ESCAPE_FIELD_NUMBER: _ClassVar[int]
    NULL_VALUES_FIELD_NUMBER: _ClassVar[int]
    DECIMAL_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    THOUSANDS_FIELD_NUMBER: _ClassVar[int]
    SKIP_FOOTER_FIELD_NUMBER: _ClassVar[int]
    HEADER_ROWS_FIELD_NUMBER: _ClassVar[int]
    SKIP_BLANK_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    columns: _containers.RepeatedScalarFieldContainer[str]
    fill_null: _containers.ScalarMap[str, int]
    schema: _containers.ScalarMap[str, str]
    delimiter: str
    header: bool
    skip_rows: int
    quote: str
    escape: str
    null_values: _containers.RepeatedScalarFieldContainer[str]
    decimal: str
    encoding: str
    thousands: str
    skip_footer: int
    header_rows: int
    skip_blank: bool
    index: bool
    options: _sources_pb2.FileOptions
    def __init__(self, paths: _Optional[_Iterable[str]] = ..., columns: _Optional[_Iterable[str]] = ..., fill_null: _Optional[_Mapping[str, int]] = ..., schema: _Optional[_Mapping[str, str]] = ..., delimiter: _Optional[str] = ..., header: bool = ..., skip_rows: _Optional[int] = ..., quote: _Optional[str] = ..., escape: _Optional[str] = ..., null_values: _Optional[_Iterable[str]] = ..., decimal: _Optional[str] = ..., encoding: _Optional[str] = ..., thousands: _Optional[str] = ..., skip_footer: _Optional[int] = ..., header_rows: _Optional[int] = ..., skip_blank: bool = ..., index: bool = ..., options: _Optional[_Union[_sources_pb2.FileOptions, _Mapping]] = ...) -> None: ...

class ReadJsonl(_message.Message):
    __slots__ = ("paths", "columns", "fill_null", "schema", "encoding", "nan_as_null", "replace_surrogates", "index", "options")
    class FillNullEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class SchemaEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PATHS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FILL_NULL_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    NAN_AS_NULL_FIELD_NUMBER: _ClassVar[int]
    REPLACE_SURROGATES_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    columns: _containers.RepeatedScalarFieldContainer[str]
    fill_null: _containers.ScalarMap[str, int]
    schema: _containers.ScalarMap[str, str]
    encoding: str
    nan_as_null: bool
    replace_surrogates: bool
    index: bool
    options: _sources_pb2.FileOptions
    def __init__(self, paths: _Optional[_Iterable[str]] = ..., columns: _Optional[_Iterable[str]] = ..., fill_null: _Optional[_Mapping[str, int]] = ..., schema: _Optional[_Mapping[str, str]] = ..., encoding: _Optional[str] = ..., nan_as_null: bool = ..., replace_surrogates: bool = ..., index: bool = ..., options: _Optional[_Union[_sources_pb2.FileOptions, _Mapping]] = ...) -> None: ...

class ReadText(_message.Message):
    __slots__ = ("paths", "columns", "fill_null", "schema", "encoding", "skip_blank", "index", "options")
    class FillNullEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class SchemaEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PATHS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FILL_NULL_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    SKIP_BLANK_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.RepeatedScalarFieldContainer[str]
    columns: _containers.RepeatedScalarFieldContainer[str]
    fill_null: _containers.ScalarMap[str, int]
    schema: _containers.ScalarMap[str, str]
    encoding: str
    skip_blank: bool
    index: bool
    options: _sources_pb2.FileOptions
    def __init__(self, paths: _Optional[_Iterable[str]] = ..., columns: _Optional[_Iterable[str]] = ..., fill_null: _Optional[_Mapping[str, int]] = ..., schema: _Optional[_Mapping[str, str]] = ..., encoding: _Optional[str] = ..., skip_blank: bool = ..., index: bool = ..., options: _Optional[_Union[_sources_pb2.FileOptions, _Mapping]] = ...) -> None: ...

class ParseExample(_message.Message):
    __slots__ = ("features", "column", "feature_lists")
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    FEATURE_LISTS_FIELD_NUMBER: _ClassVar[int]
    features: _containers.RepeatedCompositeFieldContainer[Feature]
    column: str
    feature_lists: bool
    def __init__(self, features: _Optional[_Iterable[_Union[Feature, _Mapping]]] = ..., column: _Optional[str] = ..., feature_lists: bool = ...) -> None: ...

class Feature(_message.Message):
    __slots__ = ("name", "dtype", "shape", "default")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    default: _tensor_pb2.Tensor
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., default: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
