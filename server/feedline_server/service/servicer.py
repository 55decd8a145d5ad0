"""The calls of the Feedline service. They run on the event loop, and submit whatever may block to the scheduler."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from feedline.v1 import service_pb2 as pb
from feedline.v1.migration_pb2 import MigrateStateRequest, MigrateStateResponse
from feedline.v1.plugins_pb2 import ReloadPluginsRequest, ReloadPluginsResponse
from feedline.v1.provenance_pb2 import GetProgressRequest, GetProvenanceRequest, Progress, Provenance
from feedline.v1.state_pb2 import Snapshot
from feedline.v1.transports_pb2 import GetTransportsRequest, TransportOffer
from feedline_server.common.logs import log_event
from feedline_server.plugins.reloading import reload_plugins
from feedline_server.runtime.progress import list_running_tasks
from feedline_server.service import metrics
from feedline_server.service.auth import TokenAuthenticator
from feedline_server.service.delete_check import check_unused
from feedline_server.service.lease_keeper import LeaseKeeper
from feedline_server.service.peek import peek_elements
from feedline_server.service.read_handler import ReadHandler
from feedline_server.service.stream_stats import strip_opaque_fields
from feedline_server.service.transport.offers import TransportOffers
from feedline_server.store.snapshots import SnapshotStore
from feedline_server.streaming.caches import is_length_pending
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.streaming.migration import migrate_state
from feedline_server.streaming.provenance.get_progress import get_progress
from feedline_server.streaming.provenance.get_provenance import get_provenance
from feedline_server.streaming.version_diff import make_mismatch_error
from feedline_server.streaming.versions import find_resumable_versions

log = logging.getLogger(__name__)


class Servicer:
    """Each method implements the call of the same name in service.proto."""

    def __init__(
        self,
        dataset_manager: DatasetManager,
        read_handler: ReadHandler,
        authenticator: TokenAuthenticator,
        lease_keeper: LeaseKeeper,
        transport_offers: TransportOffers,
    ) -> None:
        self._transport_offers = transport_offers
        self._datasets, self._read_handler = dataset_manager, read_handler
        self._authenticator, self._lease_keeper = authenticator, lease_keeper
        scheduler = dataset_manager.environment.scheduler
        self._planning_pool, self._store_pool = scheduler.planning, scheduler.store

    async def CreateDataset(self, request: pb.CreateDatasetRequest, context: Any) -> pb.Dataset:
        arguments = request.name, request.pipeline, request.replace
        return await _run_in_pool(self._planning_pool, self._datasets.create, *arguments)

    async def GetDataset(self, request: pb.GetDatasetRequest, context: Any) -> pb.Dataset:
        pool = self._planning_pool if request.plan else self._store_pool
        arguments = request.name, request.version, request.pinned, request.plan
        description = await _run_in_pool(pool, self._datasets.describe, *arguments)
        if is_length_pending(description):
            return await _run_in_pool(self._planning_pool, self._datasets.add_cached_length, description)
        return description

    async def RepinDataset(self, request: pb.RepinDatasetRequest, context: Any) -> pb.Dataset:
        return await _run_in_pool(self._planning_pool, self._datasets.repin, request.name, request.version)

    async def ListDatasets(self, request: pb.ListDatasetsRequest, context: Any) -> pb.ListDatasetsResponse:
        return pb.ListDatasetsResponse(datasets=await _run_in_pool(self._store_pool, self._datasets.list_datasets))

    async def DeleteDataset(self, request: pb.DeleteDatasetRequest, context: Any) -> pb.DeleteDatasetResponse:
        if not request.force:
            await check_unused(request.name, self._datasets, self._read_handler, self._lease_keeper)
        self._read_handler.abort_deleted_dataset(request.name)
        await _run_in_pool(self._store_pool, self._datasets.delete, request.name)
        return pb.DeleteDatasetResponse()

    async def ReloadPlugins(self, request: ReloadPluginsRequest, context: Any) -> ReloadPluginsResponse:
        versions = await _run_in_pool(self._planning_pool, reload_plugins, self._datasets.environment)
        log_event(log, "plugins_reloaded", functions=len(versions))
        return ReloadPluginsResponse(versions=versions)

    async def Read(self, request: pb.ReadRequest, context: Any) -> None:
        await self._read_handler.serve_stream(request, context)

    async def GetTransports(self, request: GetTransportsRequest, context: Any) -> TransportOffer:
        return self._transport_offers.create_offer(request, context)

    async def Peek(self, request: pb.PeekRequest, context: Any) -> pb.PeekResponse:
        return await peek_elements(self._datasets, request)

    async def GetProvenance(self, request: GetProvenanceRequest, context: Any) -> Provenance:
        return await _run_in_pool(self._planning_pool, get_provenance, self._datasets, request)

    async def GetProgress(self, request: GetProgressRequest, context: Any) -> Progress:
        return await _run_in_pool(self._planning_pool, get_progress, self._datasets, request)

    async def ListStreams(self, request: pb.ListStreamsRequest, context: Any) -> pb.ListStreamsResponse:
        field_names = pb.Task.DESCRIPTOR.fields_by_name
        return pb.ListStreamsResponse(
            streams=self._read_handler.list_streams(request.tag, request.nodes),
            tasks=[pb.Task(**{name: getattr(task, name) for name in field_names}) for task in list_running_tasks()],
            threads=self._datasets.environment.settings.threads,
        )

    async def CommitSnapshot(self, request: pb.CommitSnapshotRequest, context: Any) -> Snapshot:
        credential, position = self._authenticator.get_credential(context), request.position

        def commit_position() -> Snapshot:
            catalog = self._datasets.catalog
            record = catalog.get_dataset(request.name)
            if not find_resumable_versions(record, position):
                raise make_mismatch_error(catalog, record, position, record.versions[-1], None)
            return self._datasets.get_snapshots(record).commit(
                request.consumer, position, request.label, request.ticket, request.sequence, credential
            )

        start_time = time.monotonic()
        snapshot = await _run_in_pool(self._store_pool, commit_position)
        metrics.COMMIT_SECONDS.observe(time.monotonic() - start_time)
        self._read_handler.record_commit(request.name, snapshot)
        log_event(
            log, "committed", consumer=request.consumer, label=request.label, epoch=position.epoch, row=position.row
        )
        return snapshot

    async def MigrateState(self, request: MigrateStateRequest, context: Any) -> MigrateStateResponse:
        credential = self._authenticator.get_credential(context)
        response, commit = await _run_in_pool(self._planning_pool, migrate_state, self._datasets, request, credential)
        if commit:
            self._read_handler.record_commit(request.name, commit)
        versions = {"from_version": response.from_version, "to_version": response.to_version}
        log_event(log, "migrated", row=response.position.row, committed=commit is not None, **versions)
        return response

    async def GetSnapshot(self, request: pb.GetSnapshotRequest, context: Any) -> Snapshot:
        return await self._call_snapshot_store(
            request.name, SnapshotStore.get_snapshot, request.consumer, request.label
        )

    async def ListSnapshots(self, request: pb.ListSnapshotsRequest, context: Any) -> pb.ListSnapshotsResponse:
        snapshots = await self._call_snapshot_store(request.name, SnapshotStore.list_snapshots, request.consumer)
        return pb.ListSnapshotsResponse(snapshots=map(strip_opaque_fields, snapshots))

    async def DeleteSnapshots(self, request: pb.DeleteSnapshotsRequest, context: Any) -> pb.DeleteSnapshotsResponse:
        deleted_count = await self._call_snapshot_store(
            request.name, SnapshotStore.delete_snapshots, request.consumer, request.label
        )
        return pb.DeleteSnapshotsResponse(deleted=deleted_count)

    async def _call_snapshot_store[T](self, dataset_name: str, method: Callable[..., T], *arguments: str) -> T:
        def call_method() -> T:
            return method(self._datasets.get_snapshots(self._datasets.catalog.get_dataset(dataset_name)), *arguments)

        return await _run_in_pool(self._store_pool, call_method)


async def _run_in_pool[T](pool: Executor, function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.wrap_future(pool.submit(function, *arguments))
