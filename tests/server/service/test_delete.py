"""A dataset that has commits or open streams is deleted only with force."""

from contextlib import closing
from itertools import islice

import pytest

import feedline as fl
from feedline_server.store import leases
from feedline_server.store.base import StorePrefix
from feedline_server.store.catalog import Catalog
from feedline_server.store.factory import open_store
from support.servers import wait_until

#: It is much larger than a connection's buffers, so its streams stay open on the server.
DATASET = fl.range(2**40, 2**60).batch(10_000)


def count_lease_holders(server, name):
    with closing(open_store(str(server.store))) as store:
        catalog = Catalog(store)
        return leases.Leases(catalog.get_prefix(catalog.get_dataset(name)), "observer").count_other_servers()


def test_dataset_with_commits_is_deleted_only_with_force(server, client):
    client.create("ds", fl.range(100))
    for consumer in ("first", "second"):
        with client.stream("ds", consumer=consumer) as stream:
            next(stream)
            stream.commit()
    with pytest.raises(fl.FailedPreconditionError, match=r"consumers 'first', 'second'.*force=True \(--force\)"):
        client.delete("ds")
    assert "FAILED_PRECONDITION" in server.run_cli("rm", "ds").stderr
    assert [snapshot.row for snapshot in client.snapshots("ds")] == [1, 1]
    assert server.run_cli("rm", "ds", "--force").returncode == 0
    assert client.list() == []


def test_rejected_deletion_leaves_open_stream_running(client):
    client.create("ds", DATASET)
    client.create("unused", DATASET)
    stream = client.stream("ds", consumer="job")
    with pytest.raises(fl.FailedPreconditionError, match=r"open streams \(stream \d+ .* consumer 'job'\).*force"):
        client.delete("ds")
    client.delete("unused")
    assert next(islice(stream, 1000, None))["value"][0] == 2**40 + 10_000_000
    client.delete("ds", force=True)
    with pytest.raises(fl.NotFoundError, match="was deleted"):
        sum(1 for _ in islice(stream, 10_000))


def test_closed_streams_and_deleted_commits_do_not_prevent_deletion(client):
    for _ in range(5):
        client.create("ds", DATASET)
        with client.stream("ds", consumer="job") as stream:
            next(stream)
            stream.commit()
            client.delete_snapshots("ds", "job")
        client.delete("ds")
        assert client.list() == []


def test_stream_on_another_server_prevents_deletion_until_closed(server, client, start_server):
    replica = start_server(f"--store={server.store}")
    with replica.client() as replica_client:
        client.create("ds", DATASET)
        with replica_client.stream("ds"):
            wait_until(lambda: count_lease_holders(server, "ds"))
            with pytest.raises(fl.FailedPreconditionError, match="on 1 other server"):
                client.delete("ds")
        wait_until(lambda: not count_lease_holders(server, "ds"))
        client.delete("ds")

        client.create("ds", DATASET)
        with replica_client.stream("ds"):
            wait_until(lambda: count_lease_holders(server, "ds"))
            replica.stop()
        replica.start()
        replica_client.delete("ds")  # A server ignores the lease from before its restart.
    assert client.list() == []


def test_lease_of_dead_server_expires(tmp_path, monkeypatch):
    prefix = StorePrefix(open_store(str(tmp_path)))
    leases.Leases(prefix, "running").acquire()
    monkeypatch.setattr(leases, "LEASE_SECONDS", -1)
    leases.Leases(prefix, "dead").acquire()
    assert leases.Leases(prefix, "observer").count_other_servers() == 1
