from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class LoadFiles(_message.Message):
    __slots__ = ("column", "output", "directory", "on_missing")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    ON_MISSING_FIELD_NUMBER: _ClassVar[int]
    column: str
    output: str
    directory: str
    on_missing: str
    def __init__(self, column: _Optional[str] = ..., output: _Optional[str] = ..., directory: _Optional[str] = ..., on_missing: _Optional[str] = ...) -> None: ...

class DecodeAudio(_message.Message):
    __slots__ = ("column", "output", "keep", "sample_rate", "channels", "on_error", "max_error_rate")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_RATE_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    ON_ERROR_FIELD_NUMBER: _ClassVar[int]
    MAX_ERROR_RATE_FIELD_NUMBER: _ClassVar[int]
    column: str
    output: str
    keep: bool
    sample_rate: int
    channels: int
    on_error: str
    max_error_rate: float
    def __init__(self, column: _Optional[str] = ..., output: _Optional[str] = ..., keep: bool = ..., sample_rate: _Optional[int] = ..., channels: _Optional[int] = ..., on_error: _Optional[str] = ..., max_error_rate: _Optional[float] = ...) -> None: ...

class ProbeAudio(_message.Message):
    __slots__ = ("column", "output", "on_error", "max_error_rate")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ON_ERROR_FIELD_NUMBER: _ClassVar[int]
    MAX_ERROR_RATE_FIELD_NUMBER: _ClassVar[int]
    column: str
    output: str
    on_error: str
    max_error_rate: float
    def __init__(self, column: _Optional[str] = ..., output: _Optional[str] = ..., on_error: _Optional[str] = ..., max_error_rate: _Optional[float] = ...) -> None: ...

class DecodeVideo(_message.Message):
    __slots__ = ("column", "output", "keep", "frame_count", "clip", "stride", "size", "crop", "resize", "scale", "ratio", "flip", "seed", "on_error", "max_error_rate")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    FRAME_COUNT_FIELD_NUMBER: _ClassVar[int]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CROP_FIELD_NUMBER: _ClassVar[int]
    RESIZE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    RATIO_FIELD_NUMBER: _ClassVar[int]
    FLIP_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    ON_ERROR_FIELD_NUMBER: _ClassVar[int]
    MAX_ERROR_RATE_FIELD_NUMBER: _ClassVar[int]
    column: str
    output: str
    keep: bool
    frame_count: int
    clip: str
    stride: int
    size: _containers.RepeatedScalarFieldContainer[int]
    crop: str
    resize: int
    scale: _containers.RepeatedScalarFieldContainer[float]
    ratio: _containers.RepeatedScalarFieldContainer[float]
    flip: bool
    seed: int
    on_error: str
    max_error_rate: float
    def __init__(self, column: _Optional[str] = ..., output: _Optional[str] = ..., keep: bool = ..., frame_count: _Optional[int] = ..., clip: _Optional[str] = ..., stride: _Optional[int] = ..., size: _Optional[_Iterable[int]] = ..., crop: _Optional[str] = ..., resize: _Optional[int] = ..., scale: _Optional[_Iterable[float]] = ..., ratio: _Optional[_Iterable[float]] = ..., flip: bool = ..., seed: _Optional[int] = ..., on_error: _Optional[str] = ..., max_error_rate: _Optional[float] = ...) -> None: ...
