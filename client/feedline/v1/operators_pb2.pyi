from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Concatenate(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Unique(_message.Message):
    __slots__ = ("columns",)
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, columns: _Optional[_Iterable[str]] = ...) -> None: ...

class Shuffle(_message.Message):
    __slots__ = ("seed", "window", "reshuffle")
    SEED_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    RESHUFFLE_FIELD_NUMBER: _ClassVar[int]
    seed: int
    window: int
    reshuffle: bool
    def __init__(self, seed: _Optional[int] = ..., window: _Optional[int] = ..., reshuffle: bool = ...) -> None: ...

class Split(_message.Message):
    __slots__ = ("fractions", "part", "seed", "key", "by")
    class FractionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    FRACTIONS_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    fractions: _containers.ScalarMap[str, float]
    part: str
    seed: int
    key: _containers.RepeatedScalarFieldContainer[str]
    by: str
    def __init__(self, fractions: _Optional[_Mapping[str, float]] = ..., part: _Optional[str] = ..., seed: _Optional[int] = ..., key: _Optional[_Iterable[str]] = ..., by: _Optional[str] = ...) -> None: ...

class Repeat(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class Take(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class Skip(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("count", "index")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    count: int
    index: int
    def __init__(self, count: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...

class Select(_message.Message):
    __slots__ = ("columns",)
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, columns: _Optional[_Iterable[str]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("size", "drop_remainder", "pad", "padding_free")
    class PadEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Pad
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Pad, _Mapping]] = ...) -> None: ...
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DROP_REMAINDER_FIELD_NUMBER: _ClassVar[int]
    PAD_FIELD_NUMBER: _ClassVar[int]
    PADDING_FREE_FIELD_NUMBER: _ClassVar[int]
    size: int
    drop_remainder: bool
    pad: _containers.MessageMap[str, Pad]
    padding_free: bool
    def __init__(self, size: _Optional[int] = ..., drop_remainder: bool = ..., pad: _Optional[_Mapping[str, Pad]] = ..., padding_free: bool = ...) -> None: ...

class Pad(_message.Message):
    __slots__ = ("value", "real", "text", "length")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    value: int
    real: float
    text: str
    length: int
    def __init__(self, value: _Optional[int] = ..., real: _Optional[float] = ..., text: _Optional[str] = ..., length: _Optional[int] = ...) -> None: ...
