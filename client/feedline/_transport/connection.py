"""Channel settings."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from feedline._transport.credentials import (
    PemFiles,
    check_pem_files,
    check_token,
    is_loopback,
    read_pem_files,
    read_tokens,
)
from feedline._transport.flow_control import MIN_WINDOW_BYTES, FlowControlWindow
from feedline.errors import InvalidArgumentError

DEFAULT_ADDRESS = "127.0.0.1:7311"

type OptionalPath = str | os.PathLike[str] | None

#: A URL, a bare path, a bare port or an empty string, which gRPC would try to resolve as a host until the timeout.
_INVALID_ADDRESS = re.compile(r"(https?|grpcs?|tcp)://|[./]|:?\d*$")
_HOST_AND_PORT = re.compile(r"(?:dns:///)?(?:\[([^]]+)\]|([^:/]+)):([0-9]{1,5})")


@dataclass
class Connection:
    """A client's address, credentials and timeouts. Times are in seconds."""

    address: str = DEFAULT_ADDRESS
    #: The time to wait for a server that has never responded.
    connect_timeout: float = 10
    #: The time to wait for a server that has become unreachable. Kubernetes delays a restart by up to 5 minutes.
    reconnect_timeout: float = 600
    #: The interval between pings, and the time after which an unanswered ping closes the connection.
    keepalive: float = 10
    #: Whether streams may use shared memory, and bulk connections. Without either, gRPC carries their frames.
    shared_memory: bool = True
    bulk: bool = True
    has_connected: bool = field(default=False, init=False)
    has_used_bulk: bool = field(default=False, init=False, repr=False, compare=False)
    #: The time.monotonic() before which no bulk connection is attempted, because one has timed out.
    bulk_retry_time: float = field(default=0.0, init=False, repr=False, compare=False)
    flow_control_window: FlowControlWindow = field(
        default_factory=FlowControlWindow, init=False, repr=False, compare=False
    )

    #: A bearer token, or a file whose first token is read again for each call.
    token: str | None = field(default=None, repr=False)
    token_file: OptionalPath = None
    #: Use TLS with the public certificate authorities. Each tls_ option implies it. A unix: socket never uses TLS.
    tls: bool = False
    #: PEM certificates to trust instead.
    tls_ca: OptionalPath = None
    #: The PEM client certificate and its private key.
    tls_cert: OptionalPath = None
    tls_key: OptionalPath = None
    #: The name to verify in the server's certificate, if not the host in the address.
    tls_server_name: str | None = None
    #: Allows sending a token to another machine without TLS.
    insecure: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.address, str) or _INVALID_ADDRESS.match(self.address):
            raise InvalidArgumentError(
                f"the address is {self.address!r}; write HOST:PORT or unix:PATH, such as {DEFAULT_ADDRESS!r}"
            )
        if self.token is not None and self.token_file:
            raise InvalidArgumentError("token= and token_file= are both set; pass only one of them")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise InvalidArgumentError("a client certificate needs both tls_cert= and tls_key=")
        self.tls = not self.socket_path and bool(self.tls or self.tls_ca or self.tls_cert or self.tls_server_name)
        is_secure = self.tls or self.socket_path or is_loopback(self.address.rpartition(":")[0])
        if self.build_metadata() and not (is_secure or self.insecure):
            raise InvalidArgumentError(
                f"the token would be sent to {self.address} unencrypted; pass tls=True or tls_ca= (--tls, --tls-ca), "
                "or insecure=True (--insecure) if the network is otherwise protected"
            )
        if self.read_pem_files():
            check_pem_files(*self._get_pem_paths())

    @property
    def socket_path(self) -> str | None:
        return parse_socket_path(self.address)

    @property
    def host_and_port(self) -> tuple[str, int] | None:
        """None for a unix socket, and for the other kinds of target that gRPC can resolve."""
        match = None if self.socket_path else _HOST_AND_PORT.fullmatch(self.address)
        return (match[1] or match[2], int(match[3])) if match else None

    def build_metadata(self) -> tuple[tuple[str, str], ...]:
        """Returns the headers of a call."""
        token = read_tokens(Path(self.token_file))[0] if self.token_file else self.token
        return () if token is None else (("authorization", "Bearer " + check_token(token.strip(), "token=")),)

    def read_pem_files(self) -> PemFiles | None:
        """Returns the current contents of the TLS files, or None without TLS. A change requires a new channel."""
        return read_pem_files(*self._get_pem_paths()) if self.tls else None

    def open_channel(self, pems: PemFiles | None, window_bytes: int = MIN_WINDOW_BYTES) -> grpc.Channel:
        options = self.build_channel_options(window_bytes)
        if pems is None:
            return grpc.insecure_channel(self.address, options)
        if self.tls_server_name:
            options.append(("grpc.ssl_target_name_override", self.tls_server_name))
        return grpc.secure_channel(self.address, grpc.ssl_channel_credentials(*pems), options)

    def _get_pem_paths(self) -> list[Path | None]:
        return [Path(path) if path else None for path in (self.tls_ca, self.tls_key, self.tls_cert)]

    def build_channel_options(self, window_bytes: int = MIN_WINDOW_BYTES) -> list[tuple[str, Any]]:
        keepalive_ms = int(self.keepalive * 1000)
        return [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),  # Otherwise http_proxy applies even to 127.0.0.1.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.http2.max_frame_size", 4 << 20),
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", window_bytes),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.keepalive_time_ms", keepalive_ms),
            ("grpc.keepalive_timeout_ms", keepalive_ms),
            ("grpc.http2.ping_timeout_ms", keepalive_ms),
            ("grpc.http2.max_pings_without_data", 0),
        ]


def parse_socket_path(address: str) -> str | None:
    return address.removeprefix("unix:").removeprefix("//") if address.startswith("unix:") else None
