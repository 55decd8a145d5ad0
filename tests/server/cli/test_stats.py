"""`feedline stats`."""

from collections import Counter

import numpy as np
import pytest

import feedline as fl
from support.values import get_column

RANDOM = np.random.default_rng(0)
PRICES = np.where(RANDOM.random(5000) < 0.1, np.nan, 1e9 + RANDOM.normal(size=5000))
PIXELS = RANDOM.integers(0, 256, (5000, 2, 3), np.uint8)
WORDS = RANDOM.choice(np.array(["a", "é b", "c", None], object), 5000, p=[0.2, 0.5, 0.001, 0.299])
ROWS = fl.from_arrays({"price": PRICES, "pixels": PIXELS, "word": WORDS})


@pytest.mark.parametrize("ds", [ROWS, ROWS.batch(8, drop_remainder=True)], ids=["rows", "batches"])
def test_statistics_equal_those_of_numpy(get_output, client, ds):
    client.create("ds", ds)
    price, pixels, word = get_output("stats", "ds", "--json")["columns"].values()
    assert (price["count"], price["missing"], price["min"]) == (5000, np.isnan(PRICES).sum(), np.nanmin(PRICES))
    assert (price["mean"], price["std"]) == pytest.approx((np.nanmean(PRICES), np.nanstd(PRICES)))
    assert pixels["std"] == pytest.approx(PIXELS.std(axis=(0, 1)))
    assert word["most_common"] == [[*pair] for pair in Counter(filter(None, WORDS)).most_common()]
    assert "DISTINCT" in get_output("stats", "ds", "--limit", 3)


def test_vocabulary_file_is_read_by_the_vocabulary_node(get_output, client, server):
    client.create("ds", ROWS)
    get_output("stats", "ds", "--column", "word", "--min-count", 50, "--vocabulary-dir", server.directory / "words")
    client.create("ids", ROWS.take(50).vocabulary("word", "words/word.txt"))
    assert get_column(client.stream("ids"), "word") == [{"é b": 0, "a": 1}.get(word, 2) for word in WORDS[:50]]


def test_infinite_dataset_and_too_many_values_are_explained(run_command, client, tmp_path):
    client.create("ds", fl.range(100).repeat())
    assert "give --limit" in run_command("stats", "ds").stderr
    flags = "--limit=100", "--column=value", "--max-distinct=10", f"--vocabulary-dir={tmp_path}"
    assert "--max-distinct" in run_command("stats", "ds", *flags).stderr
