"""Leases, by which a server tells the others that it has open streams of a dataset."""

import time
import uuid

from feedline_server.store.base import StorePrefix

LEASE_SECONDS = 60


class Leases:
    """Each lease is an empty entry whose name holds its expiry time and its server."""

    def __init__(self, dataset_prefix: StorePrefix, server_id: str) -> None:
        self._prefix, self._server_id = dataset_prefix / "leases", server_id

    def acquire(self) -> str:
        name = f"{int(time.time()) + LEASE_SECONDS}-{self._server_id}-{uuid.uuid4().hex[:8]}"
        self._prefix.put(name, b"", None, durable=False)
        return name

    def release(self, name: str) -> None:
        self._prefix.delete(name)

    def count_other_servers(self) -> int:
        """Counts the other servers with a current lease. This server's leases may be from before its restart."""
        leases = (name.split("-") for name in self._prefix.list_names())
        return len({server_id for expiry, server_id, _ in leases if int(expiry) > time.time()} - {self._server_id})
