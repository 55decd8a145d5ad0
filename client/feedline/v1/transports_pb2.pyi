from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Transport(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TRANSPORT_UNSPECIFIED: _ClassVar[Transport]
    TRANSPORT_GRPC: _ClassVar[Transport]
    TRANSPORT_BULK: _ClassVar[Transport]
    TRANSPORT_SHARED_MEMORY: _ClassVar[Transport]
TRANSPORT_UNSPECIFIED: Transport
TRANSPORT_GRPC: Transport
TRANSPORT_BULK: Transport
TRANSPORT_SHARED_MEMORY: Transport

class GetTransportsRequest(_message.Message):
    __slots__ = ("port", "challenge", "name", "version", "consumer", "world_size")
    PORT_FIELD_NUMBER: _ClassVar[int]
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    port: int
    challenge: bytes
    name: str
    version: int
    consumer: str
    world_size: int
    def __init__(self, port: _Optional[int] = ..., challenge: _Optional[bytes] = ..., name: _Optional[str] = ..., version: _Optional[int] = ..., consumer: _Optional[str] = ..., world_size: _Optional[int] = ...) -> None: ...

class TransportOffer(_message.Message):
    __slots__ = ("control_socket", "bulk_port", "proof", "certificate_identity", "route")
    CONTROL_SOCKET_FIELD_NUMBER: _ClassVar[int]
    BULK_PORT_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    control_socket: str
    bulk_port: int
    proof: bytes
    certificate_identity: bytes
    route: bytes
    def __init__(self, control_socket: _Optional[str] = ..., bulk_port: _Optional[int] = ..., proof: _Optional[bytes] = ..., certificate_identity: _Optional[bytes] = ..., route: _Optional[bytes] = ...) -> None: ...

class BulkHeaders(_message.Message):
    __slots__ = ("authorization", "certificate_identity", "heartbeat_seconds")
    AUTHORIZATION_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    authorization: str
    certificate_identity: bytes
    heartbeat_seconds: float
    def __init__(self, authorization: _Optional[str] = ..., certificate_identity: _Optional[bytes] = ..., heartbeat_seconds: _Optional[float] = ...) -> None: ...

class BulkStatus(_message.Message):
    __slots__ = ("code", "message", "permanent")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    PERMANENT_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    permanent: bool
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., permanent: bool = ...) -> None: ...

class ReusedSlots(_message.Message):
    __slots__ = ("link_key", "slots")
    LINK_KEY_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    link_key: bytes
    slots: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, link_key: _Optional[bytes] = ..., slots: _Optional[_Iterable[int]] = ...) -> None: ...

class Stripe(_message.Message):
    __slots__ = ("index", "stripe_count", "step_count")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    STRIPE_COUNT_FIELD_NUMBER: _ClassVar[int]
    STEP_COUNT_FIELD_NUMBER: _ClassVar[int]
    index: int
    stripe_count: int
    step_count: int
    def __init__(self, index: _Optional[int] = ..., stripe_count: _Optional[int] = ..., step_count: _Optional[int] = ...) -> None: ...
