"""The states of a `Feed`: after N trained batches, under torch.distributed.checkpoint, and as commits."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import pytest

import feedline as fl
from feedline._stream.state_history import MAX_UNTRAINED_BATCHES
from support.trainers.feeds import HAS_TORCH, WORKER_OPTIONS, get_values

if HAS_TORCH:
    import torch.distributed.checkpoint as checkpoint
    from torchdata.stateful_dataloader import StatefulDataLoader

    from feedline.torch import Feed

pytestmark = pytest.mark.usefixtures("require_torch")


def test_state_after_any_trained_batch_resumes_across_epochs(create_feed, epochs):
    feed, expected = create_feed(), [*chain(*epochs)]
    with ThreadPoolExecutor(1) as prefetcher:
        prefetcher.submit(lambda: [*feed, *islice(feed, 4)]).result()
    assert feed.batch_count == 14
    for trained_batch_count in range(15):
        (resumed := create_feed()).load_state_dict(feed.state_dict(trained_batch_count))
        assert get_values(islice(resumed, 1)) == [expected[trained_batch_count]]
    assert resumed.batch_count == 1


def test_trained_batch_count_must_be_recent(client):
    client.create("ds", fl.range(10**6))
    list(islice(feed := Feed("ds", client.address), MAX_UNTRAINED_BATCHES + 10))
    assert feed.state_dict(10)["row"] == 10
    for trained_batch_count in (-1, 9, MAX_UNTRAINED_BATCHES + 11):
        with pytest.raises(fl.InvalidArgumentError, match=f"between 10 and {MAX_UNTRAINED_BATCHES + 10}"):
            feed.state_dict(trained_batch_count)


@pytest.mark.parametrize("workers", [None, *WORKER_OPTIONS[:2]], ids=str)
@pytest.mark.parametrize("steps", [3, 10])
def test_distributed_checkpoint_loads_into_fresh_object(create_feed, epochs, tmp_path, workers, steps):
    first, second = (
        create_feed() if workers is None else StatefulDataLoader(create_feed(), batch_size=None, **workers)
        for _ in range(2)
    )
    received = get_values(islice(first, steps))
    with warnings.catch_warnings(action="ignore"):
        checkpoint.save({"data": first}, checkpoint_id=tmp_path)
        checkpoint.load({"data": second}, checkpoint_id=tmp_path)
    assert received + get_values(second) + get_values(second) == epochs[0] + epochs[1]


def test_worker_state_has_keys_of_stream_state(create_feed, client):
    loader, keys = StatefulDataLoader(create_feed(), batch_size=None, **WORKER_OPTIONS[1]), set()
    for _ in loader:
        keys.add(frozenset(loader.state_dict()["_snapshot"]["_worker_snapshots"]["worker_0"]["dataset_state"]))
    assert keys == {frozenset(client.stream("ds").state_dict())}


def test_feed_starts_at_commit_of_consumer(create_feed, epochs):
    feed = create_feed(consumer="job")
    assert get_values(feed) + get_values(islice(feed, 5)) == epochs[0] + epochs[1][:5]
    assert feed.commit("early", trained_batch_count=2).row == 8
    assert feed.commit().row == 20
    assert get_values(create_feed(consumer="job", label="early")) == epochs[0][2:]
    resumed = create_feed(consumer="job")
    assert resumed.epoch == 1
    assert get_values(resumed) + get_values(resumed) == epochs[1][5:] + epochs[2]
    resumed.commit()
    with pytest.raises(fl.FencedError):
        feed.commit()


def test_commit_needs_consumer_and_rank_zero(create_feed):
    with pytest.raises(fl.FailedPreconditionError, match="consumer="):
        create_feed().commit()
    with pytest.raises(fl.FailedPreconditionError, match="first rank"):
        create_feed(consumer="job", rank=1, world_size=2).commit()
    with pytest.raises(fl.InvalidArgumentError, match="give consumer= too"):
        create_feed(label="step-1")
    with pytest.raises(fl.NotFoundError, match="no commit labeled"):
        create_feed(consumer="job", label="step-1")


def test_skip_applies_once(create_feed, epochs):
    list(islice(feed := create_feed(), 2))
    feed.load_state_dict(feed.state_dict(), skip=3)
    (resumed := create_feed()).load_state_dict(feed.state_dict())
    assert get_values(feed) == get_values(resumed) == epochs[0][5:]
    assert get_values(feed) == epochs[1]


@pytest.mark.parametrize("source", ["state", "commit", "worker"])
def test_position_of_earlier_version_is_migrated_on_request(client, source):
    def create_loader(**options):
        feed = Feed("ds", client.address, consumer="job" if source == "commit" else None, **options)
        return StatefulDataLoader(feed, batch_size=None, **WORKER_OPTIONS[1]) if source == "worker" else feed

    def resume(**options):
        loader = create_loader(**options)
        if source != "commit":
            loader.load_state_dict(state)
        return get_values(islice(loader, 40))

    sources = {"low": fl.range(1000).repeat(), "high": fl.range(1000, 2000).repeat()}
    client.create("ds", fl.mix(sources, {"low": 1, "high": 1}))
    rows = get_values(islice(first := create_loader(), 20))
    state = first.commit() if source == "commit" else first.state_dict()
    client.create("ds", fl.mix(sources, {"low": 1, "high": 3}), replace=True)
    with pytest.raises(fl.FailedPreconditionError, match="version"):
        resume()
    rows += resume(migrate=True)
    low_rows, high_rows = [row for row in rows if row < 1000], [row for row in rows if row >= 1000]
    assert low_rows + high_rows == [*range(len(low_rows)), *range(1000, 1060 - len(low_rows))]


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_global_batch_size_gives_same_steps_on_every_world_size(create_feed, epochs, world_size):
    options = {"global_batch_size": 6, "tail": "drop", "world_size": world_size}
    feeds = [create_feed(rank=rank, **options) for rank in range(world_size)]
    assert [len(feed) for feed in feeds] == [6] * world_size
    assert [*chain(*chain(*zip(*map(get_values, feeds), strict=True)))] == [*chain(*epochs[0])][:36]


def test_length_is_right_or_refused_after_a_migration(client):
    sources = {"low": fl.range(20), "high": fl.range(100, 120)}
    client.create("ds", fl.mix(sources, {"low": 1, "high": 0}))
    list(islice(first := Feed("ds", client.address), 5))
    client.create("ds", fl.mix(sources, {"low": 0, "high": 1}), replace=True)
    measured, unmeasured = (Feed("ds", client.address, migrate=True) for _ in range(2))
    assert len(measured) == 20
    with pytest.raises(fl.FailedPreconditionError, match="has changed the length of epoch 0"):
        measured.load_state_dict(first.state_dict())
    unmeasured.load_state_dict(first.state_dict())
    with pytest.raises(TypeError, match="varies"):
        len(unmeasured)
    assert get_values(unmeasured) == [*range(100, 120)]
