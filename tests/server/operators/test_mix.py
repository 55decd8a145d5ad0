from collections import Counter

import numpy as np
import pytest

import feedline as fl


def make_sources(*counts):
    """Source i is a range that starts at i * 10^12."""
    return [fl.range(index * 10**12, index * 10**12 + count) for index, count in enumerate(counts)]


def read_values(local, dataset):
    return np.concatenate([batch["value"] for batch in local.read_elements(dataset.batch(100_000))])


@pytest.mark.parametrize(
    ("weights", "size", "quotas"),
    [
        ([0.7, 0.2, 0.1], 10, [7, 2, 1]),
        ([1e308, 1e308, 0], 2, [1, 1, 0]),
        ([np.pi, 1, np.e], 10_000, [4580, 1458, 3962]),
        ([1, 2.1e-6, 1], 1_000_000, [500_000, 1, 499_999]),
    ],
)
def test_every_round_has_exact_quotas(local, weights, size, quotas):
    rows = read_values(local, fl.mix(make_sources(*[10**9] * 3), weights).take(3 * size))
    assert [np.bincount(round_rows // 10**12, minlength=3).tolist() for round_rows in rows.reshape(3, size)] == [
        quotas
    ] * 3
    for index, quota in enumerate(quotas):
        assert np.array_equal(rows[rows // 10**12 == index] % 10**12, np.arange(3 * quota))


def test_mix_order_matches_golden_value_and_depends_on_seed(local):
    def read_order(seed):
        return "".join(map(str, read_values(local, fl.mix(make_sources(99, 99), [3, 1], seed=seed).take(24)) // 10**12))

    assert read_order(0) == "010000100001001000101000"
    assert read_order(1) != read_order(0)


def test_mix_of_indexed_inputs_seeks_to_any_row(local):
    info = local.describe(fl.mix([source.repeat() for source in make_sources(7, 5)], [3, 1]))
    assert (info.indexed, info.cardinality) == (True, fl.INFINITE)
    stream = local.stream(info.name, start=4 * 35 * 10**15)
    assert sorted(next(stream)["value"] for _ in range(4)) == [0, 1, 2, 10**12]


def test_mix_stops_or_continues_when_input_is_exhausted(local):
    stopped = fl.mix(make_sources(1000, 10), [1, 1])
    rows = read_values(local, stopped)
    assert local.describe(stopped).cardinality == len(rows)
    assert Counter(rows // 10**12) in ({0: 10, 1: 10}, {0: 11, 1: 10})
    all_rows = read_values(local, fl.mix(make_sources(1000, 10), [1, 1], on_exhausted="continue"))
    assert all_rows[: len(rows)].tolist() == rows.tolist()
    assert len(set(all_rows)) == len(all_rows) == 1010
    # The remaining input has one slot in 100,000. The test would time out if the scan visited the empty slots.
    assert len(read_values(local, fl.mix(make_sources(10, 500_000), [1, 1e-5], on_exhausted="continue"))) == 500_010


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], [1, float("inf")], [1, 1e-9]])
def test_invalid_weights_are_rejected(local, weights):
    with pytest.raises(fl.InvalidArgumentError, match="weight"):
        local.describe(fl.mix(make_sources(5, 5), weights))


def count_sources(rows):
    return np.bincount(rows // 10**12, minlength=3).tolist()


SCHEDULE = {40: {"a": 0, "b": 1, "c": 3}, 80: {"a": 1, "b": 0, "c": 0}}


@pytest.mark.parametrize("on_exhausted", ["stop", "continue"])
def test_schedule_changes_weights_at_its_indices_and_keeps_offsets(local, on_exhausted):
    sources = dict(zip("abc", make_sources(50, 99, 99), strict=True))
    dataset = fl.mix(sources, {"c": 0, "b": 1, "a": 3}, schedule=SCHEDULE, on_exhausted=on_exhausted)
    rows = read_values(local, dataset)
    assert [*map(count_sources, np.split(rows, [40, 80]))] == [[30, 10, 0], [0, 10, 30], [20, 0, 0]]
    for index, count in enumerate([50, 20, 30]):
        assert (rows[rows // 10**12 == index] % 10**12).tolist() == [*range(count)]
    info = local.describe(dataset)
    assert (info.indexed, info.cardinality) == ((True, 100) if on_exhausted == "stop" else (False, fl.UNKNOWN))


def test_scheduled_mix_seeks_to_any_row(local):
    late = 10**15
    info = local.describe(fl.mix(make_sources(10**12, 10**12), [1, 0], schedule={7: [0, 1], 10: [1, 0]}).repeat())
    assert next(local.stream(info.name, start=12))["value"] == 9
    info = local.describe(fl.mix([fl.range(2 * late), fl.range(-1, -late, -1)], [1, 0], schedule={late: [0, 1]}))
    stream = local.stream(info.name, start=late - 1)
    assert [next(stream)["value"] for _ in range(3)] == [late - 1, -1, -2]


def test_names_and_schedule_entries_without_effect_keep_the_fingerprint(local):
    first, second = make_sources(9, 9)
    expected = local.describe(fl.mix([first, second], [1, 2])).fingerprint
    named = fl.mix({"a": first, "b": second}, {"a": 1, "b": 2}, schedule={5: {"a": 2, "b": 4}})
    assert local.describe(named).fingerprint == expected
    assert local.describe(fl.mix([first, second], [1, 2], schedule={5: [2, 1]})).fingerprint != expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": [1, 1]}, "must be a dict with the keys"),
        ({"weights": {"a": 1}}, "give each dataset a weight"),
        ({"schedule": {5: {"a": 1, "c": 1}}}, r"schedule\[5\] has the keys"),
        ({"schedule": {5: {"a": 0, "b": 0}}}, r"schedule\[5\] is \[0.0, 0.0\]"),
        ({"schedule": {0: {"a": 1, "b": 2}}}, "indices must ascend from 1"),
        ({"schedule": {1e6: {"a": 1, "b": 2}}}, "dict from int indices"),
        ({"schedule": {start: {"a": 1, "b": 2} for start in range(1, 1002)}}, "the maximum is 1,000"),
    ],
)
def test_invalid_named_weights_and_schedules_are_rejected(local, arguments, message):
    sources = dict(zip("ab", make_sources(5, 5), strict=True))
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.describe(fl.mix(sources, **{"weights": {"a": 1, "b": 1}} | arguments))
