"""Checks that a dataset is unused, before it is deleted without `force`."""

import asyncio
import time
from collections.abc import Sequence

from feedline.errors import FailedPreconditionError
from feedline_server.planner.migration.files import format_list
from feedline_server.service.lease_keeper import LeaseKeeper
from feedline_server.service.read_handler import ReadHandler
from feedline_server.store.leases import LEASE_SECONDS
from feedline_server.streaming.dataset_manager import DatasetManager

#: A client closes a stream without waiting for the server, so its DeleteDataset call can arrive first.
_CLOSE_TIMEOUT_SECONDS = 3.0
_POLL_INTERVAL_SECONDS = 0.05


async def check_unused(
    name: str, dataset_manager: DatasetManager, read_handler: ReadHandler, lease_keeper: LeaseKeeper
) -> None:
    """Raises FailedPreconditionError if the dataset has commits, or open streams on any server."""

    def read_stored_uses() -> tuple[int, Sequence[str]]:
        snapshots = dataset_manager.get_snapshots(dataset_manager.catalog.get_dataset(name))
        return lease_keeper.get_leases(name).count_other_servers(), snapshots.list_consumers()

    store_pool, deadline = dataset_manager.environment.scheduler.store, time.monotonic() + _CLOSE_TIMEOUT_SECONDS
    while True:
        server_count, consumers = await asyncio.wrap_future(store_pool.submit(read_stored_uses))
        local_streams = read_handler.describe_open_streams(name)
        if not (consumers or local_streams or server_count):
            return
        if consumers or time.monotonic() > deadline:
            break
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    uses = []
    if consumers:
        uses.append(f"commits by the consumers {format_list([*map(repr, consumers)])}")
    if local_streams:
        uses.append(f"open streams ({format_list(local_streams)})")
    if server_count:
        uses.append(f"open streams on {server_count} other server(s), as of the last {LEASE_SECONDS} s")
    raise FailedPreconditionError(
        f"dataset {name!r} has {' and '.join(uses)}; nothing was deleted. If no job needs them, "
        "delete it with force=True (--force)"
    )
