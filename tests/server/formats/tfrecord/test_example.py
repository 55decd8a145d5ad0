"""The features of tf.train.Example."""

import numpy as np
import pytest

import feedline as fl
from support.writers import serialize_example


def create_examples(*records):
    return fl.from_arrays({"record": np.array(records, object)})


@pytest.mark.parametrize("packed", [True, False])
def test_fixed_and_variable_features_take_defaults(local, packed):
    full = {"id": -(2**63), "box": [0.5, 1.0, 2.0, 3.0], "words": [b"a", "é".encode()], "pairs": [1, 2, 3, 4], "x": 1}
    features = {
        "id": fl.Feature("int64", default=7),
        "box": fl.Feature("float64", (2, 2), default=0),
        "words": fl.Feature(str, (None,), default=["none"]),
        "pairs": fl.Feature(np.uint8, (None, 2)),
    }
    assert local.read(create_examples(serialize_example(full, packed), b"").parse_example(features)) == [
        {"id": -(2**63), "box": [[0.5, 1], [2, 3]], "words": ["a", "é"], "pairs": [[1, 2], [3, 4]]},
        {"id": 7, "box": [[0, 0], [0, 0]], "words": ["none"], "pairs": []},
    ]


@pytest.mark.parametrize("incomplete_rows", [(), (0, 77), (499,)])
def test_many_scalar_features_keep_their_columns(local, incomplete_rows):
    rows = [{f"f{n}": 1000 * row + n + (0.5 if n % 3 else 0) for n in range(200)} for row in range(500)]
    features = {name: fl.Feature("float32" if value % 1 else "int64", default=0) for name, value in rows[0].items()}
    for row in incomplete_rows:
        del rows[row]["f150"], rows[row]["f7"]
    batches = local.read(create_examples(*map(serialize_example, rows)).parse_example(features).batch(500))
    assert batches == [{name: [row.get(name, 0) for row in rows] for name in features}]


def test_concatenated_examples_merge_and_an_empty_list_takes_no_default(local):
    dataset = create_examples(serialize_example({"a": 1, "b": []}) + serialize_example({"a": 2}))
    features = {"a": fl.Feature("int64"), "b": fl.Feature("int64", (None,), default=[9])}
    assert local.read(dataset.parse_example(features)) == [{"a": 2, "b": []}]


def test_features_are_inferred(local):
    dataset = create_examples(
        serialize_example({"a": 1, "b": [0.5, 1.5], "c": b"x"}), serialize_example({"b": [1.0, 2.0], "a": 2})
    ).parse_example()
    assert {name: str(column_type) for name, column_type in local.describe(dataset).schema.items()} == {
        "a": "int64",
        "b": "float32[2]",
        "c": "bytes[?]",
    }
    late = create_examples(*[serialize_example({"a": 1})] * 10_000, serialize_example({"a": 1, "z": 1})).parse_example()
    with pytest.raises(fl.InvalidArgumentError, match="record 10000 has a feature 'z'"):
        local.read(late.skip(10_000))


@pytest.mark.parametrize(
    ("record", "feature", "message"),
    [
        (serialize_example({}), fl.Feature("int64"), "record 0 lacks feature 'a'.*default="),
        (serialize_example({"a": [1, 2]}), fl.Feature("int64"), r"2 values.*shape=\(None,\)"),
        (serialize_example({"a": 0.5}), fl.Feature("int64"), "not a list of int64"),
        (serialize_example({"a": 300}), fl.Feature("uint8"), "does not fit uint8"),
        (serialize_example({"a": [b"\xc3", b"\xa9"]}), fl.Feature("string", (2,)), "does not fit string"),
        (serialize_example({"a": 1})[:-1], fl.Feature("int64"), "record 0 is corrupt"),
        (b"", fl.Feature("int64", default=0.5), "default of feature 'a'"),
        (b"", fl.Feature("int64", (2, None)), "only the first may be variable"),
    ],
)
def test_mismatched_feature_is_named_in_the_error(local, record, feature, message):
    with pytest.raises(fl.FeedlineError, match=message):
        local.read(create_examples(record).parse_example({"a": feature}))
