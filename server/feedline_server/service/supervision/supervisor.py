"""The counterpart of `LocalService` in a server that has workers."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from prometheus_client import CollectorRegistry

from feedline.errors import FeedlineError
from feedline_server.common.settings import Settings
from feedline_server.service.descriptors import DescriptorUse, is_descriptor_available
from feedline_server.service.local_service import Endpoint
from feedline_server.service.statuses import RetryableError
from feedline_server.service.supervision.channel import Call
from feedline_server.service.supervision.forwarding_servicer import ForwardingServicer
from feedline_server.service.supervision.merged_metrics import MergedCollector
from feedline_server.service.supervision.routing import Route, Router
from feedline_server.service.supervision.worker_set import WorkerSet
from feedline_server.service.transport.bulk_listener import HANDSHAKE_TIMEOUT_SECONDS, receive_route


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        endpoint: Endpoint,
        usage_descriptor: int,
        set_ready: Callable[[bool], Awaitable[None]],
    ) -> None:
        """`set_ready` is told whether any worker is running, whenever that may have changed."""
        self._settings, signer = settings, endpoint.signer
        self._worker_set = WorkerSet(settings, endpoint.addresses, signer.service_key, usage_descriptor, set_ready)
        self._router = Router(self._worker_set, settings.worker_count, signer)
        self.servicer = ForwardingServicer(endpoint, self._worker_set, self._router, settings.threads)
        self.metrics_registry = CollectorRegistry()
        self.metrics_registry.register(MergedCollector(self._worker_set))
        self._unrouted_count = 0

    async def start(self, spec_files: Sequence[Path]) -> None:
        """Returns once all workers are ready, and each has created the datasets whose home it is."""
        files_by_worker: list[list[Path]] = [[] for _ in range(self._settings.worker_count)]
        for path in spec_files:
            files_by_worker[self._router.get_home_index(path.stem)].append(path)
        await self._worker_set.start(files_by_worker)

    async def serve_bulk_connection(self, connection: socket.socket, address: tuple[str, int]) -> None:
        """Passes the connection to a worker, which runs TLS and checks the credentials. No frame is copied here."""
        with connection, suppress(OSError, RetryableError, FeedlineError):
            if self._unrouted_count >= self._settings.max_streams or not is_descriptor_available(DescriptorUse.BULK):
                return
            self._unrouted_count += 1
            try:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
                    route = Route.from_bytes(await receive_route(connection))
            finally:
                self._unrouted_count -= 1
            with self._router.assign_stream(route) as worker:
                call = Call("serve_bulk_connection", address, stream_id=next(self.servicer.stream_ids))
                await worker.run_call(call, connection)

    async def stop(self) -> None:
        await self._worker_set.stop()

    def close(self) -> None:
        """Kills the workers that are still running."""
        self._worker_set.close()
