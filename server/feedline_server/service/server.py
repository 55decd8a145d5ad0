"""Constructs the server's components, serves calls, and shuts down."""

import asyncio
import logging
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from feedline._spec.files import SPEC_FILE_SUFFIXES
from feedline._transport.calls import SERVICE
from feedline._transport.connection import parse_socket_path
from feedline.errors import InvalidArgumentError, NotFoundError
from feedline_server.common.settings import Settings
from feedline_server.planner.registry import load_node_classes
from feedline_server.runtime import process
from feedline_server.runtime.usage import UsageTable, create_table_file
from feedline_server.service.auth import TokenAuthenticator
from feedline_server.service.handlers import create_rpc_handler
from feedline_server.service.health import HealthServer
from feedline_server.service.listeners import bind_address, bind_bulk_port, get_max_request_bytes
from feedline_server.service.local_service import Endpoint, LocalService
from feedline_server.service.precompile import precompile_kernels
from feedline_server.service.supervision.supervisor import Supervisor
from feedline_server.service.tasks import wait_for_other_tasks
from feedline_server.service.transport.bulk_listener import BulkListener
from feedline_server.service.transport.control_channel import ControlChannelListener
from feedline_server.service.transport.offers import ServiceSigner, TransportOffers
from feedline_server.store.catalog import Catalog
from feedline_server.store.factory import open_store
from feedline_server.store.service_key import load_service_key


class ServerInfo(NamedTuple):
    addresses: list[str]
    probe_address: str | None
    dataset_names: list[str]


async def serve(settings: Settings, spec_paths: Sequence[Path], on_ready: Callable[[ServerInfo], None]) -> None:
    """Serves until SIGTERM or SIGINT."""
    process.tune_allocator(settings.threads)
    authenticator = TokenAuthenticator(settings)
    server = grpc.aio.server(
        options=_build_grpc_options(settings), interceptors=[authenticator] if authenticator.is_enabled else []
    )
    with ExitStack() as cleanup:
        usage_descriptor = create_table_file(settings.worker_count) if settings.worker_count > 1 else None
        usage = UsageTable() if usage_descriptor is None else UsageTable(usage_descriptor, settings.worker_count)
        # Addresses come first: a second server that was started by mistake must not modify the first one's datasets.
        addresses = [bind_address(server, address, settings, cleanup) for address in settings.listen]
        control_channels = cleanup.enter_context(closing(ControlChannelListener(settings, usage)))
        for socket_path in filter(None, map(parse_socket_path, addresses)):
            control_channels.listen(socket_path)
        grpc_ports = [int(address.rpartition(":")[2]) for address in addresses if parse_socket_path(address) is None]
        if grpc_ports:
            control_channels.listen_abstract()
        bulk_sockets = bind_bulk_port(addresses, settings, cleanup)
        bulk_port = bulk_sockets[0].getsockname()[1] if bulk_sockets else 0
        health_server = HealthServer(settings.probe_listen) if settings.probe_listen else None
        if health_server:
            cleanup.callback(health_server.close)
        store = cleanup.enter_context(closing(open_store(settings.store)))
        # Abandoned tasks may still access the store after it is closed, which needs no warning.
        cleanup.callback(logging.disable, logging.WARNING)
        load_node_classes()
        precompile_kernels()  # A supervisor does it too, so that its workers find the kernels in the cache.
        process.tune_interpreter(settings)
        signer = ServiceSigner(load_service_key(store) if bulk_sockets else b"")
        offers = TransportOffers(grpc_ports, bulk_port, signer, control_channels)
        endpoint = Endpoint(addresses, authenticator, signer, control_channels, offers)
        health_servicer = health.aio.HealthServicer()

        async def set_ready(is_ready: bool) -> None:
            if health_server:
                health_server.can_serve_calls = is_ready
            status = health_pb2.HealthCheckResponse.SERVING if is_ready else health_pb2.HealthCheckResponse.NOT_SERVING
            for name in (health.OVERALL_HEALTH, SERVICE.full_name):
                await health_servicer.set(name, status)

        service: LocalService | Supervisor
        if usage_descriptor is None:
            service = LocalService(settings, endpoint, store, usage, cleanup)
            for path in _find_spec_files(spec_paths):
                service.datasets.create_from_file(path)
        else:
            service = cleanup.enter_context(closing(Supervisor(settings, endpoint, usage_descriptor, set_ready)))
            await service.start(_find_spec_files(spec_paths))
            if health_server:
                health_server.metrics_registry = service.metrics_registry
        server.add_generic_rpc_handlers([create_rpc_handler(service.servicer)])
        health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
        reflection.enable_server_reflection([SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        await set_ready(True)

        stop_requested = asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop_requested.set)
        await server.start()
        bulk_listener = BulkListener(bulk_sockets, service.serve_bulk_connection)
        dataset_names = Catalog(store).list_names()
        if health_server:
            health_server.serving_loop = asyncio.get_running_loop()
        on_ready(ServerInfo(addresses, health_server.address if health_server else None, dataset_names))
        await stop_requested.wait()

        if health_server:
            health_server.serving_loop = None
        await health_servicer.enter_graceful_shutdown()
        await asyncio.gather(server.stop(settings.grace), _stop_service(service, bulk_listener))
        # Cancelled calls may still be unwinding. gRPC would log an error if the loop closed before they finish.
        await wait_for_other_tasks()


async def _stop_service(service: LocalService | Supervisor, bulk_listener: BulkListener) -> None:
    await bulk_listener.stop_accepting()
    await service.stop()
    await bulk_listener.close_connections()


def _build_grpc_options(settings: Settings) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", get_max_request_bytes(settings)),
        ("grpc.http2.min_ping_interval_without_data_ms", 50),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.keepalive_time_ms", 60_000),  # Frees the streams of a host that has become unreachable.
        ("grpc.server.max_pending_requests", 2**20),
        ("grpc.server.max_pending_requests_hard_limit", 2**20),
    ]


def _find_spec_files(paths: Sequence[Path]) -> list[Path]:
    files: dict[str, Path] = {}
    for path in paths:
        found = [path]
        if path.is_dir():
            found = sorted(
                entry for entry in path.iterdir() if entry.suffix.lower() in SPEC_FILE_SUFFIXES and entry.name[0] != "."
            )
        if not found:
            raise NotFoundError(f"{path} holds no spec file ({', '.join(SPEC_FILE_SUFFIXES)})")
        for file in found:
            if files.setdefault(file.stem, file).resolve() != file.resolve():
                raise InvalidArgumentError(
                    f"{files[file.stem]} and {file} would both be dataset {file.stem!r}; rename one"
                )
    return [*files.values()]
