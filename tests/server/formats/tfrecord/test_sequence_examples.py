"""The feature lists of tf.train.SequenceExample."""

import numpy as np
import pytest

import feedline as fl
from support.stored_plans import read_format_1
from support.values import get_column
from support.writers import encode_tfrecord, serialize_example, serialize_sequence_example

RECORDS = [
    serialize_sequence_example(
        {"id": 1}, {"tokens": [5, 6, 7], "frames": [[0.5, 1.5], [2.5, 3.5]], "words": [[b"a"], [b"b", b"c"]]}
    ),
    serialize_sequence_example({"id": 2}, {"tokens": [8], "frames": []}),
]
EXPECTED = [
    {"id": 1, "tokens": [5, 6, 7], "frames": [[0.5, 1.5], [2.5, 3.5]], "words": [[b"a"], [b"b", b"c"]]},
    {"id": 2, "tokens": [8], "frames": [], "words": []},
]
TOKENS = {"tokens": fl.Feature("int64", (None,))}


@pytest.fixture
def records(tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(encode_tfrecord(RECORDS))
    return fl.read_tfrecord("a.tfrecord")


def test_declared_feature_lists_are_read(local, records):
    features = {
        "id": fl.Feature("int64"),
        "tokens": fl.Feature("int32", (None,)),
        "frames": fl.Feature("float32", (None, 2)),
        "words": fl.Feature("bytes", (None, None)),
    }
    assert local.read(records.parse_example(features)) == EXPECTED
    fixed = records.take(1).parse_example({"frames": fl.Feature("float32", (2, 2))})
    assert get_column(local.read(fixed), "frames") == [EXPECTED[0]["frames"]]


def test_feature_lists_are_inferred(local, records):
    assert local.read(records.parse_example()) == EXPECTED
    assert {name: str(column_type) for name, column_type in local.describe(records.parse_example()).schema.items()} == {
        "id": "int64",
        "frames": "float32[?,2]",
        "tokens": "int64[?]",
        "words": "ragged bytes[?,?]",
    }


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"frames": fl.Feature("float32", (None,))}, r"record 0, feature 'frames' has a step of 2 values.*None, None"),
        ({"tokens": fl.Feature("int64", (3,))}, "record 1, feature 'tokens' has 1 steps, not 3"),
        ({"tokens": fl.Feature("float32", (None,))}, "not a list of float32"),
        ({"id": fl.Feature("int64", (None, None))}, "'id' is not a feature list"),
    ],
)
def test_mismatched_feature_list_is_rejected(local, records, features, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.read(records.parse_example(features))


@pytest.mark.parametrize("features", [None, TOKENS])
def test_name_in_both_maps_is_rejected(local, features):
    records = fl.from_arrays({"record": np.array([serialize_sequence_example({"tokens": 1}, {"tokens": [2]})], object)})
    with pytest.raises(fl.InvalidArgumentError, match="both a context feature and a feature list"):
        local.read(records.parse_example(features))


def test_feature_list_after_the_sample_is_not_read_as_empty(local):
    records = fl.from_arrays({"record": np.array([serialize_example({"tokens": [1]})] * 1000 + RECORDS, object)})
    with pytest.raises(fl.InvalidArgumentError, match=r"record 1000 has 'tokens'.*feature_lists=True"):
        local.read(records.parse_example(TOKENS))
    tokens = get_column(local.read(records.parse_example(TOKENS, feature_lists=True)), "tokens")
    assert tokens[-3:] == [[1], [5, 6, 7], [8]]


@pytest.mark.parametrize(("features", "is_changed"), [(None, True), (TOKENS, True), ({"id": fl.Feature(int)}, False)])
def test_fingerprint_changes_only_with_the_rows(local, records, features, is_changed):
    read, ignored = (
        local.describe(records.parse_example(features, feature_lists=feature_lists_option))
        for feature_lists_option in (None, False)
    )
    assert (read.fingerprint != ignored.fingerprint) == is_changed


def test_format_1_dataset_keeps_its_empty_lists(local, records):
    assert get_column(read_format_1(local, records.parse_example(TOKENS)), "tokens") == [[], []]


def test_misspelt_list_feature_is_rejected(local, tmp_path):
    (tmp_path / "rows").write_bytes(encode_tfrecord([serialize_example({"tokens": [1, 2]})]))
    records, list_feature = fl.read_tfrecord("rows"), fl.Feature("int64", (None,))
    with pytest.raises(fl.InvalidArgumentError, match="has a feature 'token', but they have 'tokens'"):
        local.describe(records.parse_example({"token": list_feature}))
    assert local.read(records.parse_example({"rare": list_feature})) == [{"rare": []}]
