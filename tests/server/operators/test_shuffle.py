import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats

import feedline as fl
from feedline_server.kernels.random import derive_key, generate_random_words, permute_indices
from support.values import flatten_batches, get_column


def get_permutation(length, seed):
    return permute_indices(np.arange(length), length, length, np.uint64(derive_key("shuffle", seed, 0)))


@pytest.mark.parametrize("power", range(21))
def test_shuffle_is_permutation_near_powers_of_two(power):
    for length in filter(None, (2**power - 1, 2**power, 2**power + 1)):
        assert np.array_equal(np.sort(get_permutation(length, seed=1)), np.arange(length))


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_permutations_of_short_input_are_uniform(length):
    counts = Counter(tuple(get_permutation(length, seed).tolist()) for seed in range(12_000))
    assert (
        stats.chisquare([counts[permutation] for permutation in itertools.permutations(range(length))]).pvalue > 0.001
    )


@pytest.mark.parametrize("length", [32, 33, 1000, 4097, 2**20, 10**12])
def test_adjacent_rows_get_independent_uniform_indices(length):
    keys = (np.uint64(derive_key("shuffle", seed, 0)) for seed in range(20_000))
    first, second = np.array([permute_indices(np.arange(2), length, length, key) for key in keys]).T
    gap = (second - first) % length - 1
    bins = 8 if length > 99 else length - 1

    def get_bin_probabilities(size, bins):
        return np.diff(-(-np.arange(bins + 1) * size // bins)) / size

    counts = np.bincount(first * 8 // length * bins + gap * bins // (length - 1), minlength=8 * bins)
    probabilities = np.outer(get_bin_probabilities(length, 8), get_bin_probabilities(length - 1, bins)).ravel()
    assert stats.chisquare(counts, probabilities * len(first)).pvalue > 0.001


def test_order_differs_by_seed_epoch_and_pass(local):
    def read_order(dataset, epoch=0):
        return tuple(flatten_batches(local.read_elements(dataset.batch(999), epoch=epoch)))

    orders = [read_order(fl.range(50).shuffle(seed=seed), epoch) for seed in range(3) for epoch in range(3)]
    for epoch in range(2):
        nested = read_order(fl.range(50).shuffle().repeat(2).repeat(2), epoch)
        orders += [nested[start : start + 50] for start in range(0, 200, 50)]
    assert len(set(orders)) == len(orders)


def test_each_window_is_permuted_separately(local):
    windows = get_column(local.read(fl.range(250).shuffle(window=100).batch(100)))
    assert [row for window in windows for row in sorted(window)] == list(range(250))
    assert [row + 100 for row in windows[0]] != windows[1]


def test_orders_match_golden_values(local):
    """Stored positions resume in these orders. They never change."""
    assert get_column(local.read(fl.range(10).shuffle(seed=7))) == [9, 7, 8, 6, 5, 3, 4, 2, 0, 1]
    assert get_column(local.read(fl.range(10**12).shuffle().take(3))) == [243598488272, 283148286648, 151856524073]
    assert get_column(local.read(fl.range(6).shuffle(window=4).repeat(2), epoch=1)) == [
        3,
        2,
        0,
        1,
        5,
        4,
        3,
        2,
        0,
        1,
        4,
        5,
    ]
    for options, expected in [({"by": "position"}, [10, 15, 17, 18, 19]), ({}, [1, 5, 12, 13, 17])]:
        assert get_column(local.read(fl.range(20).split({"a": 0.25, "b": 0.75}, **options)["a"])) == expected
    assert generate_random_words(np.arange(2), np.uint64(derive_key("draw", 1))).tolist() == [
        10647186386690290127,
        5709939292957695705,
    ]


def test_trillion_rows_shuffle_and_resume_in_constant_memory(start_server):
    server = start_server()
    before = server.process_info.memory_info().rss
    with server.client() as client:
        client.create("huge", fl.range(10**12).shuffle().batch(1000))
        assert len(set(flatten_batches([next(client.stream("huge"))]))) == 1000
        stream = client.stream("huge", start=5 * 10**8 - 1)
        next(stream)
        assert stream.state_dict()["row"] == 5 * 10**11
        resumed = client.stream("huge", state=stream.state_dict())
        assert flatten_batches([next(resumed)]) == flatten_batches([next(stream)])
    assert server.process_info.memory_info().rss < before + (100 << 20)
