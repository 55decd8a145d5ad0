"""The errors of invalid specs and invalid data, for all operators."""

import numpy as np
import pytest

import feedline as fl


def make_zeros(*shape, dtype="int32"):
    return fl.from_arrays({"value": np.zeros(shape, dtype)})


def concatenate_rows(*arrays):
    first, *others = (fl.from_arrays({"x": np.asarray(array)[None]}) for array in arrays)
    for other in others:
        first = first.concatenate(other)
    return first


LISTS = fl.range(4).map({"t": "[1, 2, 3][:value]", "s": "str(value)"})


NUMBERS = fl.range(100)


EMPTY = NUMBERS.filter("value < 0")


def rename_value(dataset):
    return dataset.rename({"value": "other"})


INVALID_SPECS = {
    "zero step": (fl.range(0, 5, 0), r"node 0 \(range\): step is 0"),
    "too large": (fl.range(300, dtype="uint8"), "299 does not fit uint8"),
    "negative": (fl.range(-1, 3, dtype="uint64"), "-1 does not fit uint64"),
    "inexact": (fl.range(2**24 + 2, dtype="float32"), "16777217 does not fit float32"),
    "no number": (fl.range(3, dtype="string"), "dtype is 'string'"),
    "dtypes": (make_zeros(1).concatenate(fl.range(1)), r"node 2 \(concatenate\): column 'value' is int32.*int64"),
    "names": (fl.range(1).concatenate(fl.from_arrays({"value": [1], "x": [1]})), "column 'x' is in node"),
    "layouts": (fl.range(1).concatenate(fl.from_sparse([[0]], [1], [1])), "layouts must be equal"),
    "float key": (make_zeros(1, dtype="float32").unique(), r"\(unique\): key column 'value' is float32"),
    "complex key": (make_zeros(1, dtype="complex64").unique("value"), "is complex64"),
    "no such key": (fl.range(1).unique("id"), "no column 'id'; the columns are 'value'"),
    "unequal": (fl.from_arrays({"a": [1], "b": [1, 2]}), "'a' has 1 rows but column 'b' has 2"),
    "no columns": (fl.from_arrays({}), "no columns"),
    "sequential": (fl.range(3).unique().shuffle(), r"node 2 \(shuffle\).*window="),
    "endless": (fl.range(3).repeat().shuffle(), "no end.*window="),
    "window": (fl.range(3).shuffle(window=0), "window is 0"),
    "batch": (fl.range(3).batch(0), r"node 1 \(batch\): size is 0"),
    "take": (fl.range(3).take(-1), "count is -1"),
    "repeat": (fl.range(3).repeat(-1), "left out to repeat without end"),
    "uncountable": (fl.range(2**62).repeat(5), r"2\^64"),
    "shard": (fl.range(3).shard(2, 2), "index is 2"),
    "select": (fl.range(3).select("value", "value"), "named twice"),
    "fractions": (fl.range(3).split({"a": 0.5, "b": 0.6})["a"], "add up to 1"),
    "split endless": (fl.range(3).repeat().split({"a": 1})["a"], "split before repeat"),
}


@pytest.mark.parametrize("case", INVALID_SPECS)
def test_invalid_source_or_ordering_spec_is_rejected_at_creation(local, case):
    dataset, message = INVALID_SPECS[case]
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.describe(dataset)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (LISTS.map({}), "names no column"),
        (LISTS.filter("value"), r"gives int64; it must give one bool"),
        (LISTS.filter("t > 0"), r"any\(\) or all\(\)"),
        (LISTS.rename({"nope": "x"}), "no column 'nope'"),
        (LISTS.rename({"t": "s"}), "2 columns would be named 's'"),
        (LISTS.rename({"t": ""}), "name is empty"),
        (LISTS.enumerate("s"), "column 's' already"),
        (fl.zip(LISTS, fl.range(3)), "'value' is in both"),
        (LISTS.unbatch(), "'value' is int64.*no first dimension"),
        (fl.from_arrays({"a": [[1]], "b": [[1, 2]]}).unbatch(), "1 rows in column 'a' but 2 in 'b'"),
        (LISTS.batch(2, pad={"nope": 0}), "no column 'nope'"),
        (LISTS.batch(2, pad={"value": 0}), "nothing to pad"),
        (LISTS.batch(2, pad=0.5), "cannot hold the pad value 0.5"),
        (LISTS.map({"t": "uint8(t)"}).batch(2, pad=-1), "cannot hold the pad value -1"),
        (LISTS.map({"t": "float16(t)"}).batch(2, pad=-1e9), "cannot hold the pad value"),
        (LISTS.batch(2, pad="x"), "cannot hold the pad value 'x'"),
        (LISTS.batch(2, pad_to=0), "at least 1"),
        (LISTS.map({"t_length": "1"}).batch(2, pad=0), "'t_length', which the input already has"),
        (LISTS.batch(2).batch(2, pad={"t": 0}), "lists of lists"),
        (LISTS.to_sparse("s", 5), "indices must be integers"),
        (LISTS.to_sparse("t", 0), "size is 0"),
        (LISTS.to_sparse("t", 5, output="s"), "column 's' already"),
        (LISTS.batch(2).to_sparse("t", 5), "flat list"),
        (LISTS.vocabulary("s", []), "exactly one of"),
        (LISTS.vocabulary("s", [1]), "entries must be strings"),
        (LISTS.vocabulary("s", ["a", "b", "a"]), r"entries 0 and 2 \(from 0\) are both 'a'"),
        (LISTS.vocabulary("s", ["a"], oov_buckets=2, default_id=0), "only one"),
        (LISTS.map({"x": "value / 2"}).vocabulary("x", [1]), "must hold strings, bytes or integers"),
    ],
)
def test_invalid_transform_spec_is_rejected_at_creation(dataset, message, local):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.describe(dataset)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (LISTS.batch(2, pad_to=2), r"list of 3, longer than the 2.*\[:2\]"),
        (concatenate_rows([1], [[1]]).batch(2, pad=0), r"shapes \[1\] and \[1,1\].*equal ranks"),
        (LISTS.to_sparse("t", 3), "row 3: column 't' has the index 3"),
        (LISTS.to_sparse("t", 9, values="value"), "row 0: there are 0 indices in 't' but 1 values"),
        (LISTS.vocabulary("s", ["0", "1"], oov_buckets=0), "row 2: '2' in column 's' is not in the vocabulary"),
        (LISTS.map({"u": "t[1:]"}).unbatch("t", "u"), "1 rows in column 't' but 0 in 'u'"),
        (LISTS.enumerate(start=2**63 - 2), "does not fit int64"),
    ],
)
def test_invalid_data_fails_stream(dataset, message, local):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.read_elements(dataset)


@pytest.mark.parametrize("empty_input", [EMPTY.repeat(), EMPTY.repeat().map({"value": "value"}), fl.range(0).repeat()])
@pytest.mark.parametrize("on_exhausted", ["stop", "continue"])
def test_mix_error_names_empty_infinite_input(local, empty_input, on_exhausted):
    pipeline = fl.mix([NUMBERS.repeat(), empty_input], [99, 1], on_exhausted=on_exhausted).take(1000).to_proto()
    pipeline.nodes[-3].id = pipeline.nodes[-2].inputs[1] = "typo"
    with pytest.raises(fl.InvalidArgumentError, match=r"its input node 'typo' .* has no rows"):
        local.read(pipeline)


@pytest.mark.parametrize(
    "dataset", [NUMBERS.concatenate(EMPTY.repeat()), fl.zip(NUMBERS, rename_value(EMPTY.repeat()))]
)
def test_concatenate_and_zip_reject_empty_infinite_input(local, dataset):
    with pytest.raises(fl.InvalidArgumentError, match="should repeat without end"):
        local.read(dataset)
