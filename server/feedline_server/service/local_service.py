"""The components that serve calls within one process: a server without workers, or one worker."""

from contextlib import ExitStack
from socket import socket
from typing import NamedTuple

from feedline_server.common.settings import Settings
from feedline_server.plugins.loading import load_plugins
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.usage import UsageTable
from feedline_server.service.auth import TokenAuthenticator
from feedline_server.service.handlers import wrap_method
from feedline_server.service.lease_keeper import LeaseKeeper
from feedline_server.service.metrics import register_environment_gauges
from feedline_server.service.read_handler import ReadHandler
from feedline_server.service.servicer import Servicer
from feedline_server.service.statuses import RetryableError
from feedline_server.service.transport.bulk_server import BulkServer
from feedline_server.service.transport.control_channel import ControlChannelListener
from feedline_server.service.transport.offers import ServiceSigner, TransportOffers
from feedline_server.store.base import Store
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.workers.factory import create_executors


class Endpoint(NamedTuple):
    """The parts of a server that face its clients."""

    addresses: list[str]
    authenticator: TokenAuthenticator
    signer: ServiceSigner
    control_channels: ControlChannelListener
    offers: TransportOffers


class LocalService:
    def __init__(
        self, settings: Settings, endpoint: Endpoint, store: Store, usage: UsageTable, cleanup: ExitStack
    ) -> None:
        addresses, authenticator, signer, control_channels, offers = endpoint
        self.environment = RuntimeEnvironment(settings, load_plugins(settings.plugin), create_executors, usage)
        cleanup.callback(self.environment.close)
        register_environment_gauges(self.environment)
        self.datasets = DatasetManager(self.environment, store)
        cleanup.callback(self.datasets.cursor_cache.close)
        scheduler = self.environment.scheduler
        self.lease_keeper = LeaseKeeper(self.datasets.catalog, addresses, scheduler.store)
        self.read_handler = ReadHandler(self.datasets, authenticator, control_channels, self.lease_keeper)
        self.servicer = Servicer(self.datasets, self.read_handler, authenticator, self.lease_keeper, offers)
        handle_read = wrap_method(self.servicer.Read)
        self._bulk_server = BulkServer(settings, signer, authenticator, handle_read, scheduler.sending)

    async def serve_bulk_connection(self, connection: socket, address: tuple[str, int], stream_id: int = 0) -> None:
        await self._bulk_server.serve_connection(connection, address, stream_id)

    async def stop(self) -> None:
        """Ends each stream at a frame boundary, and waits up to --grace for the calls on bulk connections."""
        self.read_handler.abort_streams(RetryableError("the server is stopping"))
        await self._bulk_server.wait_for_calls(self.environment.settings.grace)
