"""The calls of the Feedline service in the supervisor, which passes them to the workers."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from feedline._transport.shared_memory import KEY_BYTES
from feedline.errors import FeedlineError
from feedline.v1 import service_pb2 as pb
from feedline.v1.migration_pb2 import MigrateStateRequest, MigrateStateResponse
from feedline.v1.plugins_pb2 import ReloadPluginsRequest
from feedline.v1.state_pb2 import Snapshot
from feedline.v1.transports_pb2 import GetTransportsRequest, TransportOffer
from feedline_server.runtime.task_context import get_context
from feedline_server.service.auth import get_authorization
from feedline_server.service.descriptors import check_descriptors_for_new_stream
from feedline_server.service.handlers import RpcMethod
from feedline_server.service.local_service import Endpoint
from feedline_server.service.read_handler import retry_if_reconnecting
from feedline_server.service.statuses import RetryableError
from feedline_server.service.stream_stats import strip_opaque_fields
from feedline_server.service.supervision.channel import Call, Caller
from feedline_server.service.supervision.routing import Router
from feedline_server.service.supervision.worker_set import WorkerSet, call_workers

#: A worker that takes longer is omitted from ListStreams, or does not show the commit there.
_LIST_TIMEOUT_SECONDS, _COMMIT_TIMEOUT_SECONDS = 10.0, 1.0


class ForwardingServicer:
    """A call that has no method here is served by the home worker of its dataset."""

    def __init__(self, endpoint: Endpoint, worker_set: WorkerSet, router: Router, thread_count: int) -> None:
        self._endpoint, self._worker_set, self._router, self._thread_count = endpoint, worker_set, router, thread_count
        self.stream_ids: Iterator[int] = itertools.count(1)

    def __getattr__(self, method: str) -> RpcMethod:
        async def forward_call(request: Any, context: Any) -> Any:
            return await self._call_home_worker(method, request, context)

        forward_call.__name__ = method
        return forward_call

    async def CreateDataset(self, request: pb.CreateDatasetRequest, context: Any) -> Any:
        try:
            return await self._call_home_worker("CreateDataset", request, context)
        finally:
            self._router.clear_placements()

    async def DeleteDataset(self, request: pb.DeleteDatasetRequest, context: Any) -> Any:
        if not request.force:
            await call_workers(self._worker_set.list_ready_workers(), _build_call("check_unused", request.name))
        await call_workers(self._worker_set.list_ready_workers(), _build_call("abort_streams", request.name))
        response = await self._call_home_worker("DeleteDataset", request, context)
        self._router.clear_placements()
        await call_workers(self._worker_set.list_ready_workers(), _build_call("release_dataset", request.name))
        return response

    async def ReloadPlugins(self, request: ReloadPluginsRequest, context: Any) -> Any:
        responses = await call_workers(self._worker_set.list_ready_workers(), _build_call("ReloadPlugins", request))
        if not responses:
            raise RetryableError("the workers are restarting")
        return next(iter(responses.values()))

    async def Read(self, request: pb.ReadRequest, context: Any) -> None:
        with retry_if_reconnecting(request):
            check_descriptors_for_new_stream()
        with ExitStack() as cleanup:
            if control_channel := self._endpoint.control_channels.take_connection(request.link_key):
                cleanup.enter_context(control_channel)
            route = await self._router.find_route(request)
            link_keys = request.link_key[:KEY_BYTES], request.reused_slots.link_key
            worker = cleanup.enter_context(self._router.assign_stream(route, *link_keys))
            call = _build_call("read_stream", request, context)._replace(stream_id=next(self.stream_ids))
            await worker.run_call(call, control_channel, context.write)

    async def GetTransports(self, request: GetTransportsRequest, context: Any) -> TransportOffer:
        offer = self._endpoint.offers.create_offer(request, context)
        if offer.bulk_port:
            offer.route = (await self._router.find_route(request)).to_bytes()
        return offer

    async def ListStreams(self, request: pb.ListStreamsRequest, context: Any) -> pb.ListStreamsResponse:
        call, streams, tasks = _build_call("ListStreams", request), list[pb.Stream](), list[pb.Task]()
        responses = await call_workers(self._worker_set.list_available_workers(), call, _LIST_TIMEOUT_SECONDS)
        for worker, response in responses.items():
            for stream in response.streams:
                stream.worker = worker.index + 1
            streams += response.streams
            tasks += response.tasks
        return pb.ListStreamsResponse(
            streams=sorted(streams, key=lambda stream: stream.id),
            tasks=sorted(tasks, key=lambda task: -task.seconds),
            threads=self._thread_count,
        )

    async def CommitSnapshot(self, request: pb.CommitSnapshotRequest, context: Any) -> Snapshot:
        snapshot: Snapshot = await self._call_home_worker("CommitSnapshot", request, context)
        await self._announce_commit(request.name, snapshot)
        return snapshot

    async def MigrateState(self, request: MigrateStateRequest, context: Any) -> MigrateStateResponse:
        response: MigrateStateResponse = await self._call_home_worker("MigrateState", request, context)
        if request.consumer and not request.dry_run:
            with suppress(FeedlineError, RetryableError):  # The migration has succeeded nevertheless.
                last_commit = pb.GetSnapshotRequest(name=request.name, consumer=request.consumer)
                snapshot = await self._call_home_worker("GetSnapshot", last_commit, context)
                await self._announce_commit(request.name, snapshot)
        return response

    async def _call_home_worker(self, method: str, request: Any, context: Any) -> Any:
        worker = self._router.choose_home_worker(getattr(request, "name", ""))
        return await worker.run_call(_build_call(method, request, context))

    async def _announce_commit(self, dataset_name: str, snapshot: Snapshot) -> None:
        """Updates `Stream.last_commit` on every worker."""
        workers = [worker for worker in self._worker_set.list_available_workers() if worker.stream_count]
        call = _build_call("record_commit", (dataset_name, strip_opaque_fields(snapshot)))
        await call_workers(workers, call, _COMMIT_TIMEOUT_SECONDS)


def _build_call(method: str, request: Any, context: Any = None) -> Call:
    caller = None
    if context is not None:
        caller = Caller(context.peer(), get_authorization(context.invocation_metadata()), dict(context.auth_context()))
    return Call(method, request, get_context().group.dataset, caller)
