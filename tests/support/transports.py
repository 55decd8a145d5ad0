"""Selects a stream's transport, and puts servers behind one host as a Kubernetes Service does."""

import itertools
import sys

import pytest

from support.proxy import Proxy

CLIENT_OPTIONS = {
    "grpc": {"shared_memory": False, "bulk": False},
    "bulk": {"shared_memory": False},
    "shared_memory": {},
}
SERVER_FLAGS = {"grpc": ["--shm-dir=", "--no-bulk"], "bulk": ["--shm-dir="], "shared_memory": []}

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="shared memory and 127.0.0.2 need Linux")
on_every_transport = pytest.mark.parametrize(
    "transport", ["grpc", "bulk", pytest.param("shared_memory", marks=requires_linux)]
)


def get_transports(client):
    return [info.transport for info in client.activity().streams]


def get_bulk_port(server):
    """Returns the listening port of `server` that is not its gRPC port."""
    ports = {entry.laddr.port for entry in server.process_info.net_connections() if entry.status == "LISTEN"}
    (port,) = ports - {int(server.address.rpartition(":")[2])}
    return port


class ServiceProxy:
    """Forwards a server's gRPC port, and each of `other_ports`, from the same port of another loopback address."""

    HOST = "127.0.0.2"

    def __init__(self, server_address, *other_ports):
        host, grpc_port = server_address.split(":")
        self.address = f"{self.HOST}:{grpc_port}"
        ports = itertools.chain([int(grpc_port)], other_ports)
        self.proxies = [Proxy(f"{host}:{port}", listen=(self.HOST, port)) for port in ports]

    def drop(self):
        for proxy in self.proxies:
            proxy.drop()

    def freeze(self):
        for proxy in self.proxies:
            proxy.freeze()

    def close(self):
        for proxy in self.proxies:
            proxy.close()
