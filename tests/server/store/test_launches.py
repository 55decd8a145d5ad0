"""All ranks of a job that opens by consumer= start from the same commit, or one of them is rejected."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import feedline as fl
from feedline.v1.state_pb2 import Position
from feedline_server.store import launches
from feedline_server.store.base import StorePrefix
from feedline_server.store.factory import open_store
from feedline_server.store.launches import RankRequest
from feedline_server.store.ownership import ANONYMOUS
from feedline_server.store.snapshots import SnapshotStore

DATASET = fl.range(1200).batch(10)
REJECTION_MESSAGE = r"could start at another commit.*consumer 'job'.*restart all ranks"


@pytest.fixture
def client(client):
    client.create("ds", DATASET)
    return client


def open_rank(client, rank, world_size=2, **options):
    return client.stream("ds", consumer="job", rank=rank, world_size=world_size, tail="drop", **options)


def open_job(client, ranks=(0, 1), **options):
    """The streams, by rank."""
    return {rank: open_rank(client, rank, len(set(ranks)), **options) for rank in ranks}


def step_and_commit(stream, label=None):
    next(stream)
    return stream.commit(label).row


def get_rows(*streams):
    return [stream.state_dict()["row"] for stream in streams]


@pytest.mark.parametrize("label", [None, "latest"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_ranks_start_together_while_the_old_job_commits(client, order, label):
    old = open_job(client, (0, 1, 2))[0]
    assert step_and_commit(old, label) == 30
    new = {}
    for rank in order:
        new[rank] = open_rank(client, rank, 3, label=label)
        step_and_commit(old, label)
    assert [len(list(stream)) for stream in new.values()] == [39] * 3
    new[0].commit(label)
    with pytest.raises(fl.FencedError):
        old.commit()
    assert get_rows(*open_job(client, order, label=label).values()) == [1200] * 3


def test_ranks_start_together_on_two_replicas_and_across_a_restart(start_server, s3, bucket):
    servers = [start_server(f"--store={bucket}") for _ in range(2)]
    with servers[0].client() as first, servers[1].client() as second:
        first.create("ds", DATASET)
        old = open_job(first)[0]
        step_and_commit(old)
        early = open_rank(second, 1)
        step_and_commit(old)
        servers[0].restart()
        assert get_rows(early, open_rank(first, 0)) == [20, 20]


@pytest.mark.parametrize("rank", [0, 1])
def test_rank_is_rejected_if_the_old_jobs_first_commit_comes_between_the_opens(client, rank):
    old = open_job(client)[0]
    open_rank(client, rank)
    step_and_commit(old)
    with pytest.raises(fl.FailedPreconditionError, match=REJECTION_MESSAGE):
        open_rank(client, 1 - rank)
    assert get_rows(*open_job(client).values()) == [20, 20]


def test_every_rank_that_opens_after_its_jobs_first_commit_is_rejected(client):
    stream = open_rank(client, 0, 3)
    step_and_commit(stream)
    for rank in (2, 1):
        with pytest.raises(fl.FailedPreconditionError, match=REJECTION_MESSAGE):
            open_rank(client, rank, 3)
    assert step_and_commit(stream) == 60
    assert get_rows(*open_job(client, (1, 2, 0)).values()) == [60] * 3


def test_commit_at_the_starting_position_rejects_no_rank(client):
    open_rank(client, 0).commit("step-0")
    assert get_rows(open_rank(client, 1)) == [0]


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (0, 0, 1, 1), (1, 0, 0, 1)])
def test_each_restart_continues_at_the_last_commit(client, order):
    for index in range(3):
        streams = [open_rank(client, rank) for rank in (order[::-1] if index % 2 else order)]
        assert get_rows(*streams) == [20 * index] * len(order)
        step_and_commit(streams[(order[::-1] if index % 2 else order).index(0)])


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_job_that_crashed_while_opening_starts_again(client, order):
    step_and_commit(open_job(client, (0, 1, 2))[0])
    open_rank(client, 0, 3).close()
    job = open_job(client, order)
    assert get_rows(*job.values()) == [30] * 3
    step_and_commit(job[0])
    assert get_rows(*open_job(client, (0, 1, 2)).values()) == [60] * 3


def test_crashed_launch_does_not_hold_a_later_job_at_its_commit(client):
    old = open_job(client, (0, 1, 2, 3))[0]
    step_and_commit(old)
    for rank in (0, 1):
        open_rank(client, rank, 4).close()
    step_and_commit(old)
    assert get_rows(*open_job(client, (0, 1, 2, 3)).values()) == [80] * 4


def test_ranks_may_open_one_stream_for_each_epoch(client):
    previous = None
    for epoch in range(3):
        early = open_rank(client, 1, epoch=epoch)
        if previous:
            previous.commit()  # Rank 0 is still saving the last epoch's checkpoint.
        previous = open_rank(client, 0, epoch=epoch)
        assert [(stream.epoch, len(list(stream))) for stream in (early, previous)] == [(epoch, 60)] * 2


def test_job_follows_an_import_and_a_deletion(client):
    state = client.stream("ds", start=7).state_dict()
    open_job(client)
    client.import_snapshot("ds", "job", state)
    assert get_rows(*open_job(client).values()) == [70, 70]
    client.delete_snapshots("ds", "job")
    assert get_rows(*open_job(client).values()) == [0, 0]


def test_single_reader_gets_the_last_commit_and_does_not_affect_the_launch(client):
    old = open_job(client)[0]
    step_and_commit(old)
    early = open_rank(client, 1)
    step_and_commit(old)
    assert get_rows(client.stream("ds", consumer="job"), early, open_rank(client, 0)) == [40, 20, 20]


class Consumer:
    """One consumer of a store, without a server."""

    def __init__(self, directory):
        self.store = open_store(str(directory))
        self._snapshots, self._rows = SnapshotStore(StorePrefix(self.store), 3), itertools.count(1)
        self.last_row = 0

    def open(self, rank, world_size=2, epoch=None):
        commit = self._snapshots.join_launch(RankRequest("job", rank, world_size, epoch, ""), ANONYMOUS)
        return commit.position.row if commit else 0

    def issue_fencing_token(self):
        return self._snapshots.issue_fencing_token("job")

    def commit(self, token):
        position = Position(format=1, row=next(self._rows))
        self.last_row = self._snapshots.commit("job", position, "", token, 0).position.row


def test_expired_launch_gives_no_rank_its_old_commit(tmp_path, monkeypatch):
    consumer = Consumer(tmp_path)
    old_token = consumer.issue_fencing_token()
    assert consumer.open(1) == 0
    consumer.commit(old_token)
    with monkeypatch.context() as patch:
        patch.setattr(launches, "LAUNCH_TIMEOUT_SECONDS", 0)
        with pytest.raises(fl.FailedPreconditionError, match=REJECTION_MESSAGE):
            consumer.open(0)
    assert [consumer.open(1), consumer.open(0)] == [1, 1]


def test_concurrent_opens_start_together_while_the_old_job_commits(tmp_path):
    consumer = Consumer(tmp_path)
    old_token = consumer.issue_fencing_token()

    def open_and_commit(rank):
        row = consumer.open(rank, 32)
        consumer.commit(old_token)
        return row

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(open_and_commit, range(32))) == {0}


def test_store_keeps_only_recent_opens(tmp_path):
    consumer = Consumer(tmp_path)
    for epoch in range(20):
        assert [consumer.open(rank, epoch=epoch) for rank in (0, 1)] == [0, 0]
    assert len(consumer.store.list_sizes("opens/")) == 2 * 8


@pytest.mark.parametrize("fault", ["commits between opens", "crashes while opening"])
def test_random_launches_never_mix_commits(tmp_path, fault):
    accepted_count = 0
    for seed in range(12):
        rng, consumer, old_token = random.Random(seed), Consumer(tmp_path / str(seed)), None
        world_size = rng.randint(2, 4)
        for _ in range(4):
            order = rng.sample(range(world_size), world_size)
            if fault == "crashes while opening" and rng.random() < 0.4:
                del order[rng.randrange(1, world_size) :]
            start_rows, current_rows, token = set(), {consumer.last_row}, None
            try:
                for rank in order:
                    if fault == "commits between opens" and rng.random() < 0.25 and (token or old_token):
                        consumer.commit(rng.choice([candidate for candidate in (token, old_token) if candidate]))
                        current_rows.add(consumer.last_row)
                    start_rows.add(consumer.open(rank, world_size))
                    token = consumer.issue_fencing_token() if rank == 0 else token
            except fl.FailedPreconditionError, fl.FencedError:
                old_token = None
                continue
            if len(order) == world_size:
                assert len(start_rows) == 1, seed
                assert start_rows <= current_rows, seed
                consumer.commit(old_token := token)
                accepted_count += 1
    assert accepted_count > 24
