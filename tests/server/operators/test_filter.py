"""filter, and the detection of searches that can never find another row."""

import pytest

import feedline as fl
from support.values import get_column

NUMBERS = fl.range(100)


def test_filter_returns_partial_result_when_no_more_rows_pass(local):
    stream = local.stream(local.describe(fl.range(10**18).filter("value < 3")).name)
    assert [next(stream)["value"] for _ in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    "infinite",
    [
        NUMBERS.repeat(),
        NUMBERS.shuffle().repeat().shuffle(window=5000).map({"value": "value + 1"}),
        NUMBERS.filter("value >= 0").repeat().skip(3),
        fl.mix([fl.range(50).repeat(), fl.range(50, 100).repeat()], [1, 500]),
    ],
)
def test_search_of_infinitely_repeated_rows_fails_after_one_period(local, infinite):
    assert len(set(get_column(local.read(infinite.unique().take(100))))) == 100
    with pytest.raises(fl.InvalidArgumentError, match="every key has been seen"):
        local.read(infinite.unique().batch(8))
    with pytest.raises(fl.InvalidArgumentError, match="none of them passes"):
        local.read(infinite.filter("value < 0"))


def test_search_continues_if_rows_differ_by_pass(local):
    assert get_column(local.read(fl.range(2).repeat().enumerate().filter("index > 10**6").take(1)), "index") == [
        10**6 + 1
    ]
    resampled = fl.range(300).shuffle(reshuffle=True).take(1).repeat()
    assert len(local.read(resampled.unique().take(250))) == 250
