import numpy as np
import pytest

import feedline as fl
from support.values import flatten_batches, get_column

NUMBERS = fl.range(100)


def make_documents(lengths):
    """Every token differs, and none is 0."""
    return [tokens.tolist() for tokens in np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])]


def test_buckets_hold_every_row_once_with_little_padding(local, write_table):
    documents = make_documents(np.random.default_rng(0).integers(1, 200, 3000))
    dataset = write_table(tokens=documents).map({"n": "len(tokens)"})
    for bucketed, is_within_limits, min_fill_ratio in [
        (dataset.bucket("tokens", 16), lambda rows, width: rows <= 16, 0.98),
        (dataset.bucket("n", max_tokens=1000), lambda rows, width: rows * width <= 1000, 0.98),
        (
            dataset.bucket("tokens", max_tokens=1000, boundaries=[50, 100, 200], pad_to_boundary=True),
            lambda rows, width: width in (50, 100, 200) and rows * width <= 1000,
            0.7,
        ),
    ]:
        batches = local.read_elements(bucketed)
        rows = [
            row[:n].tolist()
            for batch in batches
            for row, n in zip(batch["tokens"], batch["tokens_length"], strict=True)
        ]
        assert sorted(rows) == documents
        assert all(is_within_limits(*batch["tokens"].shape) for batch in batches)
        assert sum(map(len, rows)) > min_fill_ratio * sum(batch["tokens"].size for batch in batches)


@pytest.mark.parametrize(
    "repeat",
    [
        lambda rows: rows.shuffle().repeat(),
        lambda rows: rows.filter("value >= 0").repeat().shuffle(window=500),
        lambda rows: fl.mix([rows.take(20).repeat(), rows.skip(20).repeat()], [1, 1]),
    ],
)
@pytest.mark.parametrize("options", [{}, {"boundaries": [10, 30]}])
def test_bucket_after_repeat_has_no_duplicates_in_batch(local, repeat, options):
    repeated = repeat(NUMBERS.map({"length": "hash(value) % 50"})).take(3200)
    batches = get_column(local.read(repeated.bucket("length", 16, **options)))
    assert all(len(set(batch)) == len(batch) for batch in batches)
    assert sorted(value for batch in batches for value in batch) == sorted(
        flatten_batches(local.read_elements(repeated.batch(99)))
    )


def test_bucket_does_not_treat_unbatched_items_as_duplicates(local):
    items = fl.from_arrays({"value": np.arange(16).reshape(2, 8)}).unbatch().repeat(2)
    assert get_column(local.read(items.bucket("value", 16))) == [[*range(16)]] * 2


def test_several_columns_share_max_tokens(local, write_table):
    chosen, rejected = map(make_documents, np.random.default_rng(0).integers(1, 100, (2, 500)))
    dataset = write_table(chosen=chosen, rejected=rejected)
    batches = local.read_elements(dataset.bucket(["chosen", "rejected"], max_tokens=1000))
    sizes = [batch["chosen"].size + batch["rejected"].size for batch in batches]
    assert 900 < np.median(sizes) <= max(sizes) <= 1000
    pairs = [pair for batch in batches for pair in zip(batch["chosen"][:, 0], batch["rejected"][:, 0], strict=True)]
    assert sorted(pairs) == [(first[0], second[0]) for first, second in zip(chosen, rejected, strict=True)]
    with pytest.raises(fl.InvalidArgumentError, match="but max_tokens is 100"):
        local.read(dataset.bucket(["chosen", "rejected"], max_tokens=100))
