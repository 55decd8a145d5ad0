"""Label columns are padded with -100, not with a valid token id."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from support.stored_plans import store_as_format_1


@pytest.fixture
def write_documents(tmp_path):
    def write_documents(name="labels", dtype="int32"):
        labels = pa.array([[5, 6], [7]], pa.list_(pa.type_for_alias(dtype)))
        pq.write_table(pa.table({"tokens": [[1, 2], [3]], name: labels}), tmp_path / "documents.parquet")
        return fl.read_parquet("documents.parquet")

    return write_documents


@pytest.mark.parametrize("mode", ["split", "best_fit"])
@pytest.mark.parametrize(
    ("options", "token_pad", "label_pad"),
    [
        ({}, 0, -100),
        ({"pad": 9}, 9, -100),
        ({"pad": {"tokens": 9}}, 9, -100),
        ({"pad": -1}, -1, -1),
        ({"pad": {"labels": 0}}, 0, 0),
        ({"pad": {"tokens": 9, "*": 4}}, 9, 4),
    ],
)
def test_pack_pads_labels_with_the_ignore_index(local, write_documents, mode, options, token_pad, label_pad):
    (row,) = local.read(write_documents().pack(["tokens", "labels"], 4, mode=mode, **options))
    assert (row["tokens"], row["labels"]) == ([1, 2, 3, token_pad], [5, 6, 7, label_pad])


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        *[(name, "int64", -100) for name in ("label", "Labels", "label_ids", "chosen_labels", "targets", "lm.labels")],
        *[(name, "int64", 0) for name in ("label_mask", "labels_weights", "attention_mask", "relabel")],
        ("labels", "int8", -100),
        ("targets", "float32", 0),
    ],
)
def test_label_columns_are_recognized_by_name_and_dtype(local, write_documents, name, dtype, expected):
    (row,) = local.read(write_documents(name, dtype).pack(["tokens", name], 4))
    assert row[name] == [5, 6, 7, expected]


def test_unsigned_labels_need_an_explicit_pad(local, write_documents):
    documents = write_documents(dtype="uint16")
    with pytest.raises(fl.InvalidArgumentError, match=r"'labels' is uint16, which cannot hold the pad value -100"):
        local.describe(documents.pack(["tokens", "labels"], 4))
    assert local.read(documents.pack(["tokens", "labels"], 4, pad={"labels": 65535}))[0]["labels"][-1] == 65535
    assert local.read(documents.map({"labels": "int64(labels)"}).pack(["tokens", "labels"], 4))[0]["labels"][-1] == -100


def test_pack_fingerprint_depends_on_pad_values(local, write_documents):
    default, ignored, zero = (
        local.describe(write_documents().pack(["tokens", "labels"], 4, pad=pad)).fingerprint
        for pad in (None, {"labels": -100}, {"labels": 0})
    )
    assert default == ignored != zero


@pytest.mark.parametrize(("pad", "expected"), [(0, 0), (9, 9), ({"tokens": 9}, 0)])
def test_format_1_pack_keeps_its_padding(local, write_documents, pad, expected):
    documents = write_documents(dtype="uint16")
    equivalent = documents.pack(["tokens", "labels"], 4, pad={"labels": expected})
    store_as_format_1(local, "old", documents.pack(["tokens", "labels"], 4, pad=pad), equivalent)
    assert next(local.stream("old"))["labels"].tolist() == [5, 6, 7, expected]


@pytest.mark.parametrize(
    ("pad_rows", "tokens", "labels"),
    [
        (lambda rows: rows.batch(2, pad=0), [3, 0], [7, -100]),
        (lambda rows: rows.batch(2, pad=9, pad_to=3), [3, 9, 9], [7, -100, -100]),
        (lambda rows: rows.batch(2, pad_to=3), [3, 0, 0], [7, -100, -100]),
        (lambda rows: rows.batch(2, pad=-1), [3, -1], [7, -1]),
        (lambda rows: rows.batch(2, pad={"*": 9, "labels": 0}), [3, 9], [7, 0]),
        (lambda rows: rows.map({"tokens": "tokens[0]"}).batch(2, pad=0), 3, [7, 0]),
        (lambda rows: rows.bucket("tokens", 2, boundaries=[3]), [3, 0], [7, -100]),
        (lambda rows: rows.bucket("labels", 2, boundaries=[3], pad_to_boundary=True), [3, 0], [7, -100, -100]),
        (lambda rows: rows.map({"tokens": "tokens[0]"}).bucket("labels", 2, boundaries=[3]), 3, [7, -100]),
        (lambda rows: rows.bucket("tokens", 2, boundaries=[3], pad={"*": 9, "labels": 0}), [3, 9], [7, 0]),
    ],
)
def test_batch_and_bucket_pad_labels_with_the_ignore_index(local, write_documents, pad_rows, tokens, labels):
    local.create("ds", pad_rows(write_documents()))
    local.dataset_manager.repin("ds", 0)  # Rebuilds the plan from the store.
    (batch,) = local.stream("ds")
    assert (batch["tokens"][1].tolist(), batch["labels"][1].tolist()) == (tokens, labels)


def test_pad_to_for_a_label_column_needs_its_pad_value(write_documents):
    with pytest.raises(fl.InvalidArgumentError, match="pad_to names the label column 'labels'"):
        write_documents().batch(2, pad=0, pad_to={"tokens": 3, "labels": 3})


@pytest.mark.parametrize(
    "pad_rows",
    [lambda rows, pad: rows.batch(2, pad=pad), lambda rows, pad: rows.bucket("tokens", 2, boundaries=[3], pad=pad)],
)
def test_format_1_batch_or_bucket_keeps_its_padding(local, write_documents, pad_rows):
    documents = write_documents()
    store_as_format_1(local, "old", pad_rows(documents, 0), pad_rows(documents, {"*": 0, "labels": 0}))
    assert next(local.stream("old"))["labels"].tolist() == [[5, 6], [7, 0]]
