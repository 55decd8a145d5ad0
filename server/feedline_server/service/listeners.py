"""Binds addresses: only loopback unless clients are authenticated, and never one that another server uses."""

import fcntl
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack

import grpc

from feedline._transport.connection import parse_socket_path
from feedline._transport.credentials import is_loopback
from feedline.errors import FailedPreconditionError, InvalidArgumentError
from feedline_server.common.settings import MIB, Settings
from feedline_server.service.tls import create_server_credentials


def bind_address(server: grpc.aio.Server, address: str, settings: Settings, cleanup: ExitStack) -> str:
    """Returns the address for clients, which has the actual port if `address` has port 0."""
    credentials = create_server_credentials(settings)
    if (path := parse_socket_path(address)) is not None:
        _lock_socket_path(path, cleanup)
        _add_port(server, address, None)
        return address
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InvalidArgumentError(f"--listen is {address!r}; it must be HOST:PORT or unix:PATH")
    # gRPC considers "localhost" bound if it gets either of its two addresses, even if another server has the other.
    host = "127.0.0.1" if host == "localhost" else host
    is_authenticated = credentials is not None and (
        settings.tls_client_ca or settings.token_file or settings.admin_token_file
    )
    if not (is_authenticated or settings.insecure or is_loopback(host)):
        raise InvalidArgumentError(
            f"--listen {address} would let other machines read your data without authentication; "
            "listen on 127.0.0.1 or a unix: socket, or give --tls-cert and --tls-key with --token-file or "
            "--tls-client-ca, or give --insecure"
        )
    return f"{host}:{_add_port(server, f'{host}:{port}', credentials)}"


def bind_bulk_port(addresses: Sequence[str], settings: Settings, cleanup: ExitStack) -> list[socket.socket]:
    """Listens on one port of the hosts of `addresses`, which `bind_address` has returned."""
    port = settings.bulk_port or 0
    if not 0 <= port <= 65535:
        raise InvalidArgumentError(f"--bulk-port is {port}; it must be from 0 to 65535")
    hosts = [address.rpartition(":")[0].strip("[]") for address in addresses if parse_socket_path(address) is None]
    if is_dual_stack := bool({"0.0.0.0", "::"} & set(hosts)):  # As in gRPC, either wildcard means both families.
        is_dual_stack = socket.has_dualstack_ipv6()
        hosts = ["::" if is_dual_stack else "0.0.0.0"]
    listeners: dict[str, socket.socket] = {}
    for host in hosts if settings.bulk else ():
        resolved = {str(address[0]): (family, address[2:]) for family, *_, address in socket.getaddrinfo(host, None)}
        problem = ""
        for ip in sorted(resolved.keys() - listeners.keys()):
            family, scope = resolved[ip]
            try:
                listener = socket.create_server(
                    (ip, port, *scope), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual_stack
                )
            except OSError as error:  # As in gRPC, one of a name's addresses is enough.
                problem = os.strerror(error.errno or 0)
            else:
                listeners[ip], port = cleanup.enter_context(listener), listener.getsockname()[1]
        if resolved.keys().isdisjoint(listeners):
            raise FailedPreconditionError(
                f"cannot listen on port {port} of {host}: {problem}; give another with --bulk-port, or give --no-bulk"
            )
    return [*listeners.values()]


def get_max_request_bytes(settings: Settings) -> int:
    """It is well above --max-spec-bytes, so that a large spec usually gets the error that names that flag."""
    return min(2 * settings.max_spec_bytes + 4 * MIB, 2**31 - 1)


def _add_port(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None) -> int:
    try:
        return server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        raise FailedPreconditionError(
            f"cannot listen on {address}: it is in use, or is not a local address; give another with --listen"
        ) from None


def _lock_socket_path(path: str, cleanup: ExitStack) -> None:
    """Locks the path and checks that it is unused, since gRPC silently replaces a running server's socket."""
    try:
        lock_descriptor = os.open(path + ".lock", os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        raise FailedPreconditionError(f"cannot listen on unix:{path}: {error.strerror}") from None
    cleanup.callback(os.close, lock_descriptor)
    try:
        fcntl.flock(lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with socket.socket(socket.AF_UNIX) as probe:
            is_in_use = probe.connect_ex(path) == 0
    except BlockingIOError:
        is_in_use = True
    except OSError as error:
        raise FailedPreconditionError(f"cannot listen on unix:{path}: {error}") from None
    if is_in_use:
        raise FailedPreconditionError(f"cannot listen on unix:{path}: it is in use; give another with --listen")
