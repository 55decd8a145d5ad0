"""A worker process. It listens on no address, and serves the calls that its supervisor passes to it."""

import asyncio
import faulthandler
import logging
import os
import signal
import socket
import sys
from contextlib import ExitStack, closing, suppress
from typing import Any

from prometheus_client import Metric

from feedline.v1.state_pb2 import Snapshot
from feedline_server.common import logs
from feedline_server.common.parent_process import call_on_parent_exit
from feedline_server.planner.registry import load_node_classes
from feedline_server.runtime import process
from feedline_server.runtime.balancing import start_balancing
from feedline_server.runtime.task_context import TaskGroup
from feedline_server.runtime.usage import UsageTable
from feedline_server.service import metrics
from feedline_server.service.auth import Metadata, TokenAuthenticator
from feedline_server.service.delete_check import check_unused
from feedline_server.service.handlers import log_unexpected_error
from feedline_server.service.local_service import Endpoint, LocalService
from feedline_server.service.statuses import RetryableError
from feedline_server.service.supervision.channel import (
    Call,
    Caller,
    CallSocket,
    Failure,
    WorkerConfiguration,
    receive_sockets,
)
from feedline_server.service.supervision.placement import Placement, choose_placement
from feedline_server.service.tasks import cancel_tasks, start_task, wait_for_other_tasks, wait_for_tasks
from feedline_server.service.transport.control_channel import ControlChannelListener
from feedline_server.service.transport.offers import ServiceSigner, TransportOffers
from feedline_server.store.factory import open_store


class ForwardedContext:
    """The part of gRPC's servicer context that the servicer uses."""

    def __init__(self, call: Call, call_socket: CallSocket, client_socket: socket.socket | None) -> None:
        self.stream_id, self.write, self.client_socket = call.stream_id, call_socket.send_stream_message, client_socket
        self._caller = call.caller or Caller("", "", {})

    def peer(self) -> str:
        return self._caller.peer

    def invocation_metadata(self) -> Metadata:
        return [("authorization", self._caller.authorization)]

    def auth_context(self) -> dict[str, list[bytes]]:
        return self._caller.auth_context


class WorkerMethods:
    """The methods that the supervisor calls in addition to the servicer's. The first call is `start`."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self.service: LocalService

    async def start(self, configuration: WorkerConfiguration, context: ForwardedContext) -> None:
        settings, cleanup = configuration.settings, self._cleanup
        process.tune_allocator(settings.threads)
        usage = UsageTable(configuration.usage_descriptor, configuration.worker_index)
        os.close(configuration.usage_descriptor)
        store = cleanup.enter_context(closing(open_store(settings.store)))
        # Abandoned tasks may still access the store after it is closed, which needs no warning.
        cleanup.callback(logging.disable, logging.WARNING)
        load_node_classes()
        process.tune_interpreter(settings)
        signer, self._channels = ServiceSigner(configuration.service_key), ControlChannelListener(settings, usage)
        offers = TransportOffers((), 0, signer, self._channels)  # The supervisor makes the offers.
        endpoint = Endpoint(configuration.addresses, TokenAuthenticator(settings), signer, self._channels, offers)
        self.service = LocalService(settings, endpoint, store, usage, cleanup)
        start_balancing(self.service.environment)
        for path in configuration.spec_files:
            self.service.datasets.add_spec_file_roots(path)
        for path in configuration.new_spec_files:
            self.service.datasets.create_from_file(path)

    async def answer_ping(self, request: None, context: ForwardedContext) -> None:
        pass

    async def collect_metrics(self, request: None, context: ForwardedContext) -> list[Metric]:
        return metrics.collect_families()

    async def get_placement(self, request: tuple[str, int], context: ForwardedContext) -> Placement:
        planning_pool = self.service.environment.scheduler.planning
        return await asyncio.wrap_future(planning_pool.submit(choose_placement, self.service.datasets, *request))

    async def read_stream(self, request: Any, context: ForwardedContext) -> None:
        if context.client_socket:
            self._channels.add_connection(socket.socket(fileno=context.client_socket.detach()))
        await self.service.servicer.Read(request, context)

    async def serve_bulk_connection(self, address: tuple[str, int], context: ForwardedContext) -> None:
        if context.client_socket:
            await self.service.serve_bulk_connection(context.client_socket, address, context.stream_id)

    async def record_commit(self, request: tuple[str, Snapshot], context: ForwardedContext) -> None:
        self.service.read_handler.record_commit(*request)

    async def check_unused(self, name: str, context: ForwardedContext) -> None:
        await check_unused(name, self.service.datasets, self.service.read_handler, self.service.lease_keeper)

    async def abort_streams(self, name: str, context: ForwardedContext) -> None:
        self.service.read_handler.abort_deleted_dataset(name)

    async def release_dataset(self, name: str, context: ForwardedContext) -> None:
        store_pool = self.service.environment.scheduler.store
        await asyncio.wrap_future(store_pool.submit(self.service.datasets.release_resources, name))


class _Worker:
    def __init__(self, cleanup: ExitStack) -> None:
        self._methods = WorkerMethods(cleanup)
        self._call_tasks: set[asyncio.Task[None]] = set()
        #: The tasks that hold bulk connections. One stays open after its Read, until its client disconnects.
        self._bulk_tasks: set[asyncio.Task[None]] = set()

    async def serve(self, channel: socket.socket) -> None:
        """Serves until SIGTERM or SIGINT. If the supervisor exits, the process ends at once."""
        await self._serve_call(await _receive_call_sockets(channel))
        accept_task = asyncio.create_task(self._accept_calls(channel))
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, accept_task.cancel)
        await wait_for_tasks({accept_task})
        channel.shutdown(socket.SHUT_RDWR)
        channel.close()
        service = self._methods.service
        grace_seconds = service.environment.settings.grace
        await asyncio.gather(service.stop(), wait_for_tasks(self._call_tasks - self._bulk_tasks, grace_seconds))
        await cancel_tasks(self._call_tasks)
        await wait_for_other_tasks()  # They release the leases.

    async def _accept_calls(self, channel: socket.socket) -> None:
        while True:
            start_task(self._serve_call(await _receive_call_sockets(channel)), self._call_tasks)

    async def _serve_call(self, sockets: list[socket.socket]) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None

        def cancel_call() -> None:
            loop.remove_reader(sockets[0])
            task.cancel()

        # A cancelled task would keep its traceback, which refers to the task and to all that the stream holds.
        with ExitStack() as cleanup, suppress(RetryableError, asyncio.CancelledError):
            for received in sockets:
                cleanup.enter_context(received)
            call_socket = CallSocket(sockets[0])
            call: Call = await call_socket.receive_message()
            if call.method == "serve_bulk_connection":
                self._bulk_tasks.add(task)
                cleanup.callback(self._bulk_tasks.remove, task)
            loop.add_reader(sockets[0], cancel_call)  # The supervisor sends nothing more, but may close its end.
            cleanup.callback(loop.remove_reader, sockets[0])
            context = ForwardedContext(call, call_socket, sockets[1] if len(sockets) > 1 else None)
            await call_socket.send_object(await self._run_method(call, context))

    async def _run_method(self, call: Call, context: ForwardedContext) -> object:
        """Returns the method's result, or a `Failure`."""
        owner = self._methods if hasattr(WorkerMethods, call.method) else self._methods.service.servicer
        with (task_group := TaskGroup(call.dataset)).activate():
            try:
                return await getattr(owner, call.method)(call.request, context)
            except Exception as error:
                log_unexpected_error(call.method, error)
                return Failure.from_error(error)
            finally:
                task_group.cancel()


async def _receive_call_sockets(channel: socket.socket) -> list[socket.socket]:
    while (sockets := await receive_sockets(channel)) is not None:
        if sockets:
            return sockets
    os._exit(0)  # The supervisor has died, and a new server may already be using the store.


async def _serve(channel: socket.socket) -> None:
    with ExitStack() as cleanup:
        await _Worker(cleanup).serve(channel)


def main() -> None:
    channel_descriptor, supervisor_pid = map(int, sys.argv[1:3])
    call_on_parent_exit(supervisor_pid, lambda: os._exit(0))  # Also while the event loop is blocked.
    faulthandler.enable()
    logs.configure_from_environment()
    channel = socket.socket(fileno=channel_descriptor)
    channel.set_inheritable(False)
    channel.setblocking(False)
    asyncio.run(_serve(channel))
    sys.stderr.flush()
    os._exit(0)  # The store is closed. A normal exit would wait for threads that are still filling caches.


if __name__ == "__main__":
    main()
