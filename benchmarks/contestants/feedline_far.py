"""feedline_tcp through a relay that adds latency."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import psutil

import feedline as fl
from contestants.feedline_tcp import Server, start_server, time_stream
from harness import Workload
from latency_relay import start_relay


def start_server_relay(server: Server) -> AbstractContextManager[str]:
    """Relays both the gRPC port and the bulk port."""
    sockets = psutil.Process(server.pid).net_connections()
    return start_relay(server.address, {entry.laddr.port for entry in sockets if entry.status == psutil.CONN_LISTEN})


def measure_throughput(workload: Workload, build: Callable[[], fl.Dataset], variant: str) -> dict[str, float]:
    with start_server() as server, start_server_relay(server) as relay_address:
        return time_stream(workload, build(), relay_address, variant)
