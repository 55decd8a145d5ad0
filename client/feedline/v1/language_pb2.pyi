from feedline.v1 import operators_pb2 as _operators_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tokenize(_message.Message):
    __slots__ = ("path", "column", "output", "keep", "end_token", "add_special_tokens", "split_special_tokens", "max_length")
    PATH_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    END_TOKEN_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SPLIT_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    path: str
    column: str
    output: str
    keep: bool
    end_token: str
    add_special_tokens: bool
    split_special_tokens: bool
    max_length: int
    def __init__(self, path: _Optional[str] = ..., column: _Optional[str] = ..., output: _Optional[str] = ..., keep: bool = ..., end_token: _Optional[str] = ..., add_special_tokens: bool = ..., split_special_tokens: bool = ..., max_length: _Optional[int] = ...) -> None: ...

class Mix(_message.Message):
    __slots__ = ("weights", "seed", "on_exhausted", "names", "schedule")
    class Change(_message.Message):
        __slots__ = ("start", "weights")
        START_FIELD_NUMBER: _ClassVar[int]
        WEIGHTS_FIELD_NUMBER: _ClassVar[int]
        start: int
        weights: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, start: _Optional[int] = ..., weights: _Optional[_Iterable[float]] = ...) -> None: ...
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    ON_EXHAUSTED_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    weights: _containers.RepeatedScalarFieldContainer[float]
    seed: int
    on_exhausted: str
    names: _containers.RepeatedScalarFieldContainer[str]
    schedule: _containers.RepeatedCompositeFieldContainer[Mix.Change]
    def __init__(self, weights: _Optional[_Iterable[float]] = ..., seed: _Optional[int] = ..., on_exhausted: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ..., schedule: _Optional[_Iterable[_Union[Mix.Change, _Mapping]]] = ...) -> None: ...

class Pack(_message.Message):
    __slots__ = ("columns", "length", "mode", "pad", "drop_remainder", "window", "on_overlong", "segments", "labels", "keep")
    class PadEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    PAD_FIELD_NUMBER: _ClassVar[int]
    DROP_REMAINDER_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    ON_OVERLONG_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedScalarFieldContainer[str]
    length: int
    mode: str
    pad: _containers.ScalarMap[str, int]
    drop_remainder: bool
    window: int
    on_overlong: str
    segments: str
    labels: str
    keep: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, columns: _Optional[_Iterable[str]] = ..., length: _Optional[int] = ..., mode: _Optional[str] = ..., pad: _Optional[_Mapping[str, int]] = ..., drop_remainder: bool = ..., window: _Optional[int] = ..., on_overlong: _Optional[str] = ..., segments: _Optional[str] = ..., labels: _Optional[str] = ..., keep: _Optional[_Iterable[str]] = ...) -> None: ...

class Bucket(_message.Message):
    __slots__ = ("column", "size", "max_tokens", "boundaries", "pad_to_boundary", "window", "pad", "allow_duplicates", "more_columns", "by", "max_duration")
    class PadEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _operators_pb2.Pad
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_operators_pb2.Pad, _Mapping]] = ...) -> None: ...
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BOUNDARIES_FIELD_NUMBER: _ClassVar[int]
    PAD_TO_BOUNDARY_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    PAD_FIELD_NUMBER: _ClassVar[int]
    ALLOW_DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    MORE_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    MAX_DURATION_FIELD_NUMBER: _ClassVar[int]
    column: str
    size: int
    max_tokens: int
    boundaries: _containers.RepeatedScalarFieldContainer[int]
    pad_to_boundary: bool
    window: int
    pad: _containers.MessageMap[str, _operators_pb2.Pad]
    allow_duplicates: bool
    more_columns: _containers.RepeatedScalarFieldContainer[str]
    by: _containers.RepeatedScalarFieldContainer[str]
    max_duration: float
    def __init__(self, column: _Optional[str] = ..., size: _Optional[int] = ..., max_tokens: _Optional[int] = ..., boundaries: _Optional[_Iterable[int]] = ..., pad_to_boundary: bool = ..., window: _Optional[int] = ..., pad: _Optional[_Mapping[str, _operators_pb2.Pad]] = ..., allow_duplicates: bool = ..., more_columns: _Optional[_Iterable[str]] = ..., by: _Optional[_Iterable[str]] = ..., max_duration: _Optional[float] = ...) -> None: ...
