from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class TokenizeChat(_message.Message):
    __slots__ = ("path", "columns", "prompt", "tools", "tools_json", "train_on", "max_length", "template", "variables_json", "date", "on_error", "max_error_rate")
    PATH_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    TRAIN_ON_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_JSON_FIELD_NUMBER: _ClassVar[int]
    DATE_FIELD_NUMBER: _ClassVar[int]
    ON_ERROR_FIELD_NUMBER: _ClassVar[int]
    MAX_ERROR_RATE_FIELD_NUMBER: _ClassVar[int]
    path: str
    columns: _containers.RepeatedScalarFieldContainer[str]
    prompt: str
    tools: str
    tools_json: str
    train_on: str
    max_length: int
    template: str
    variables_json: str
    date: str
    on_error: str
    max_error_rate: float
    def __init__(self, path: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., prompt: _Optional[str] = ..., tools: _Optional[str] = ..., tools_json: _Optional[str] = ..., train_on: _Optional[str] = ..., max_length: _Optional[int] = ..., template: _Optional[str] = ..., variables_json: _Optional[str] = ..., date: _Optional[str] = ..., on_error: _Optional[str] = ..., max_error_rate: _Optional[float] = ...) -> None: ...
