from feedline.v1 import state_pb2 as _state_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class MigrateStateRequest(_message.Message):
    __slots__ = ("name", "position", "consumer", "label", "version", "dry_run")
    NAME_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    name: str
    position: _state_pb2.Position
    consumer: str
    label: str
    version: int
    dry_run: bool
    def __init__(self, name: _Optional[str] = ..., position: _Optional[_Union[_state_pb2.Position, _Mapping]] = ..., consumer: _Optional[str] = ..., label: _Optional[str] = ..., version: _Optional[int] = ..., dry_run: bool = ...) -> None: ...

class MigrateStateResponse(_message.Message):
    __slots__ = ("position", "from_version", "to_version", "changes", "has_other_length")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    FROM_VERSION_FIELD_NUMBER: _ClassVar[int]
    TO_VERSION_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    HAS_OTHER_LENGTH_FIELD_NUMBER: _ClassVar[int]
    position: _state_pb2.Position
    from_version: int
    to_version: int
    changes: _containers.RepeatedScalarFieldContainer[str]
    has_other_length: bool
    def __init__(self, position: _Optional[_Union[_state_pb2.Position, _Mapping]] = ..., from_version: _Optional[int] = ..., to_version: _Optional[int] = ..., changes: _Optional[_Iterable[str]] = ..., has_other_length: bool = ...) -> None: ...

class NodeHistory(_message.Message):
    __slots__ = ("last_generation", "inputs", "cuts", "file_runs", "mix")
    LAST_GENERATION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    CUTS_FIELD_NUMBER: _ClassVar[int]
    FILE_RUNS_FIELD_NUMBER: _ClassVar[int]
    MIX_FIELD_NUMBER: _ClassVar[int]
    last_generation: int
    inputs: _containers.RepeatedCompositeFieldContainer[NodeHistory]
    cuts: _containers.RepeatedCompositeFieldContainer[Cut]
    file_runs: _containers.RepeatedScalarFieldContainer[int]
    mix: MixHistory
    def __init__(self, last_generation: _Optional[int] = ..., inputs: _Optional[_Iterable[_Union[NodeHistory, _Mapping]]] = ..., cuts: _Optional[_Iterable[_Union[Cut, _Mapping]]] = ..., file_runs: _Optional[_Iterable[int]] = ..., mix: _Optional[_Union[MixHistory, _Mapping]] = ...) -> None: ...

class Cut(_message.Message):
    __slots__ = ("generation", "row", "input_row", "pass_index", "input_row_counts", "phases", "was_implicit")
    class InputRowCountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    INPUT_ROW_FIELD_NUMBER: _ClassVar[int]
    PASS_INDEX_FIELD_NUMBER: _ClassVar[int]
    INPUT_ROW_COUNTS_FIELD_NUMBER: _ClassVar[int]
    PHASES_FIELD_NUMBER: _ClassVar[int]
    WAS_IMPLICIT_FIELD_NUMBER: _ClassVar[int]
    generation: int
    row: int
    input_row: int
    pass_index: int
    input_row_counts: _containers.ScalarMap[int, int]
    phases: _containers.RepeatedCompositeFieldContainer[MixPhaseHistory]
    was_implicit: bool
    def __init__(self, generation: _Optional[int] = ..., row: _Optional[int] = ..., input_row: _Optional[int] = ..., pass_index: _Optional[int] = ..., input_row_counts: _Optional[_Mapping[int, int]] = ..., phases: _Optional[_Iterable[_Union[MixPhaseHistory, _Mapping]]] = ..., was_implicit: bool = ...) -> None: ...

class MixPhaseHistory(_message.Message):
    __slots__ = ("start", "inputs", "quotas")
    START_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    QUOTAS_FIELD_NUMBER: _ClassVar[int]
    start: int
    inputs: _containers.RepeatedScalarFieldContainer[int]
    quotas: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, start: _Optional[int] = ..., inputs: _Optional[_Iterable[int]] = ..., quotas: _Optional[_Iterable[int]] = ...) -> None: ...

class MixHistory(_message.Message):
    __slots__ = ("inputs", "seed", "continues_when_exhausted", "is_implicit")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_WHEN_EXHAUSTED_FIELD_NUMBER: _ClassVar[int]
    IS_IMPLICIT_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[MixInputHistory]
    seed: int
    continues_when_exhausted: bool
    is_implicit: bool
    def __init__(self, inputs: _Optional[_Iterable[_Union[MixInputHistory, _Mapping]]] = ..., seed: _Optional[int] = ..., continues_when_exhausted: bool = ..., is_implicit: bool = ...) -> None: ...

class MixInputHistory(_message.Message):
    __slots__ = ("index", "removed")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    index: int
    removed: RemovedMixInput
    def __init__(self, index: _Optional[int] = ..., removed: _Optional[_Union[RemovedMixInput, _Mapping]] = ...) -> None: ...

class RemovedMixInput(_message.Message):
    __slots__ = ("name", "version", "digest", "generation", "is_indexed", "prefers_order", "row_count", "is_infinite")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    IS_INDEXED_FIELD_NUMBER: _ClassVar[int]
    PREFERS_ORDER_FIELD_NUMBER: _ClassVar[int]
    ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    IS_INFINITE_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: _state_pb2.Fingerprint
    digest: str
    generation: int
    is_indexed: bool
    prefers_order: bool
    row_count: int
    is_infinite: bool
    def __init__(self, name: _Optional[str] = ..., version: _Optional[_Union[_state_pb2.Fingerprint, _Mapping]] = ..., digest: _Optional[str] = ..., generation: _Optional[int] = ..., is_indexed: bool = ..., prefers_order: bool = ..., row_count: _Optional[int] = ..., is_infinite: bool = ...) -> None: ...
