from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class DecodeImage(_message.Message):
    __slots__ = ("column", "output", "keep", "size", "crop", "resize", "scale", "ratio", "flip", "seed", "interpolation", "antialias", "color", "channels_first", "dtype", "mean", "std", "on_error", "max_error_rate", "first_frame", "decoder_version", "size_column", "apply_orientation", "masks", "mask_dtype", "boxes", "box_format", "brightness", "contrast", "saturation", "hue")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CROP_FIELD_NUMBER: _ClassVar[int]
    RESIZE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    RATIO_FIELD_NUMBER: _ClassVar[int]
    FLIP_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    INTERPOLATION_FIELD_NUMBER: _ClassVar[int]
    ANTIALIAS_FIELD_NUMBER: _ClassVar[int]
    COLOR_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIRST_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    ON_ERROR_FIELD_NUMBER: _ClassVar[int]
    MAX_ERROR_RATE_FIELD_NUMBER: _ClassVar[int]
    FIRST_FRAME_FIELD_NUMBER: _ClassVar[int]
    DECODER_VERSION_FIELD_NUMBER: _ClassVar[int]
    SIZE_COLUMN_FIELD_NUMBER: _ClassVar[int]
    APPLY_ORIENTATION_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    MASK_DTYPE_FIELD_NUMBER: _ClassVar[int]
    BOXES_FIELD_NUMBER: _ClassVar[int]
    BOX_FORMAT_FIELD_NUMBER: _ClassVar[int]
    BRIGHTNESS_FIELD_NUMBER: _ClassVar[int]
    CONTRAST_FIELD_NUMBER: _ClassVar[int]
    SATURATION_FIELD_NUMBER: _ClassVar[int]
    HUE_FIELD_NUMBER: _ClassVar[int]
    column: str
    output: str
    keep: bool
    size: _containers.RepeatedScalarFieldContainer[int]
    crop: str
    resize: int
    scale: _containers.RepeatedScalarFieldContainer[float]
    ratio: _containers.RepeatedScalarFieldContainer[float]
    flip: bool
    seed: int
    interpolation: str
    antialias: bool
    color: str
    channels_first: bool
    dtype: str
    mean: _containers.RepeatedScalarFieldContainer[float]
    std: _containers.RepeatedScalarFieldContainer[float]
    on_error: str
    max_error_rate: float
    first_frame: bool
    decoder_version: int
    size_column: str
    apply_orientation: bool
    masks: _containers.RepeatedScalarFieldContainer[str]
    mask_dtype: str
    boxes: _containers.RepeatedScalarFieldContainer[str]
    box_format: str
    brightness: float
    contrast: float
    saturation: float
    hue: float
    def __init__(self, column: _Optional[str] = ..., output: _Optional[str] = ..., keep: bool = ..., size: _Optional[_Iterable[int]] = ..., crop: _Optional[str] = ..., resize: _Optional[int] = ..., scale: _Optional[_Iterable[float]] = ..., ratio: _Optional[_Iterable[float]] = ..., flip: bool = ..., seed: _Optional[int] = ..., interpolation: _Optional[str] = ..., antialias: bool = ..., color: _Optional[str] = ..., channels_first: bool = ..., dtype: _Optional[str] = ..., mean: _Optional[_Iterable[float]] = ..., std: _Optional[_Iterable[float]] = ..., on_error: _Optional[str] = ..., max_error_rate: _Optional[float] = ..., first_frame: bool = ..., decoder_version: _Optional[int] = ..., size_column: _Optional[str] = ..., apply_orientation: bool = ..., masks: _Optional[_Iterable[str]] = ..., mask_dtype: _Optional[str] = ..., boxes: _Optional[_Iterable[str]] = ..., box_format: _Optional[str] = ..., brightness: _Optional[float] = ..., contrast: _Optional[float] = ..., saturation: _Optional[float] = ..., hue: _Optional[float] = ...) -> None: ...

class ProbeImage(_message.Message):
    __slots__ = ("column", "output", "sizes", "on_error", "max_error_rate")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    ON_ERROR_FIELD_NUMBER: _ClassVar[int]
    MAX_ERROR_RATE_FIELD_NUMBER: _ClassVar[int]
    column: str
    output: str
    sizes: _containers.RepeatedScalarFieldContainer[int]
    on_error: str
    max_error_rate: float
    def __init__(self, column: _Optional[str] = ..., output: _Optional[str] = ..., sizes: _Optional[_Iterable[int]] = ..., on_error: _Optional[str] = ..., max_error_rate: _Optional[float] = ...) -> None: ...
