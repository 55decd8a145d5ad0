import pytest

import feedline as fl
from support.values import get_column

NUMBERS = fl.range(100)


def test_shard_of_reshuffled_input_is_rejected_across_epochs(local):
    shard = NUMBERS.shuffle().shard(2, 0)
    assert len(local.read(shard)) == 50
    for read in (lambda: local.describe(shard.repeat()), lambda: local.read(shard, epoch=1)):
        with pytest.raises(fl.InvalidArgumentError, match=r"\(shuffle\) feeds node 2 \(shard\)"):
            read()


def test_skip_after_implicit_reshuffle_is_rejected_across_epochs(local):
    held_out = fl.range(100).shuffle().batch(2).skip(5)
    assert len(local.read(held_out)) == 45
    for attempt in (lambda: local.describe(held_out.repeat()), lambda: local.read(held_out, epoch=1)):
        with pytest.raises(fl.InvalidArgumentError, match=r"node 1 \(shuffle\).*split.*reshuffle"):
            attempt()
    fixed, reshuffled = (
        get_column(local.read(fl.range(100).shuffle(reshuffle=reshuffle).take(9).repeat(2)))
        for reshuffle in (False, True)
    )
    assert fixed[:9] == fixed[9:]
    assert reshuffled[:9] != reshuffled[9:]
    assert len(local.read(fl.range(100).shuffle().repeat().take(7), epoch=2)) == 7


def test_filter_on_index_in_shuffle_is_rejected_across_epochs(local):
    counted = fl.range(10).shuffle().enumerate()
    derived = counted.rename({"index": "n"}).map({"early": "n < 8"}).filter("early")
    for leaky in (counted.filter("index < 8"), derived):
        assert len(local.read_elements(leaky)) == 8
        with pytest.raises(fl.InvalidArgumentError, match="leak"):
            local.describe(leaky.repeat())
        with pytest.raises(fl.InvalidArgumentError, match="leak"):
            local.read_elements(leaky, epoch=1)
    for safe in (
        counted.filter("value < 8"),
        counted.map({"index": "value"}).filter("index < 8"),
        fl.range(10).enumerate().shuffle().filter("index < 8"),
        fl.range(10).shuffle(reshuffle=False).enumerate().filter("index < 8"),
    ):
        assert len(set(get_column(local.read_elements(safe.repeat(5))))) == 8
    with pytest.raises(fl.InvalidArgumentError, match="leak"):
        local.describe(fl.zip(fl.range(9).rename({"value": "n"}), counted).map({"y": "1"}).skip(2).repeat())
