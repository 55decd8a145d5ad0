import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import feedline as fl
from feedline_server.plan.lineage import walk_upstream
from support.media import build_small_tokenizer, encode_image
from support.tables import FORMATS
from support.values import flatten_batches, get_column
from support.writers import encode_tfrecord, serialize_example

ALL_COLUMNS = ["c0", "c1", "c2", "c3"]
FRACTIONS = {"train": 0.5, "test": 0.5}


def get_source_columns(plan):
    return sorted(sorted(node.schema) for node in walk_upstream(plan.output) if not node.inputs)


def add_lists(rows):
    return rows.map({"list": "[1, 2, 3][: c0 % 3 + 1]"})


#: A pipeline over a source with ALL_COLUMNS, and the columns that each use of the source must read.
PIPELINES = {
    "no select": (lambda rows: rows.filter("c0 > 3").batch(4), [ALL_COLUMNS]),
    "select": (lambda rows: rows.select("c3", "c1"), [["c1", "c3"]]),
    "two selects": (lambda rows: rows.select("c1", "c2").select("c2"), [["c2"]]),
    "filter": (lambda rows: rows.filter("c0 % 2 == 0").shuffle(window=20).select("c2"), [["c0", "c2"]]),
    "slices": (lambda rows: rows.skip(3).take(80).shard(2, 1).repeat(2).select("c2"), [["c2"]]),
    "global shuffle": (lambda rows: rows.shuffle().select("c2").batch(7), [["c2"]]),
    "map": (lambda rows: rows.map({"c1": "c0 + 1"}).select("c1"), [["c0"]]),
    "unused map": (lambda rows: rows.map({"unused": "c0 + 1"}).select("c1"), [["c0", "c1"]]),
    "swap": (lambda rows: rows.rename({"c0": "c1", "c1": "c0", "c2": "other"}).select("c0"), [["c1"]]),
    "no column": (lambda rows: rows.shuffle(window=9).enumerate().select("index"), [[]]),
    "unique": (lambda rows: rows.repeat(2).unique("c1").select("c2"), [["c1", "c2"]]),
    "unique rows": (lambda rows: rows.repeat(2).unique().select("c2"), [ALL_COLUMNS]),
    "indexed split": (lambda rows: rows.split(FRACTIONS, key="c1")["test"].select("c2"), [["c2"]]),
    "sequential split": (
        lambda rows: rows.shuffle(window=9).split(FRACTIONS, key="c1")["test"].select("c2"),
        [["c1", "c2"]],
    ),
    "origins": (lambda rows: rows.filter("c0 > 9").split(FRACTIONS)["test"].select("c2"), [["c0", "c2"]]),
    "batch": (lambda rows: rows.batch(4).select("c2"), [["c2"]]),
    "padded length": (lambda rows: add_lists(rows).batch(4, pad=0).select("list_length"), [["c0"]]),
    "unbatch": (lambda rows: add_lists(rows).unbatch("list").select("c2"), [["c0", "c2"]]),
    "bucket": (lambda rows: add_lists(rows).repeat(2).bucket("list", 4).select("c2"), [["c0", "c2"]]),
    "pack": (lambda rows: add_lists(rows).pack("list", 8), [["c0"]]),
    "to_sparse": (lambda rows: rows.to_sparse("c0", 100, values="c1").select("c0"), [["c0", "c1"]]),
    "vocabulary": (lambda rows: rows.vocabulary("c0", [5, 7], output="id").select("id", "c3"), [["c0", "c3"]]),
    "plugin on whole rows": (lambda rows: rows.apply("draw_row", {"below": 9}).select("drawn"), [ALL_COLUMNS]),
    "plugin with inputs": (lambda rows: rows.rename({"c1": "value"}).apply("record_call").select("c2"), [["c1", "c2"]]),
    "concatenate": (
        lambda rows: rows.filter("c0 > 50").concatenate(rows).concatenate(rows.filter("c1 > 1050")).select("c2"),
        [["c0", "c2"], ["c1", "c2"], ["c2"]],
    ),
    "mix": (lambda rows: fl.mix([rows.filter("c0 > 50"), rows], [1, 2]).select("c2"), [["c0", "c2"], ["c2"]]),
    "shared source": (
        lambda rows: fl.zip(rows.select("c0", "c1").shuffle(), rows.select("c2", "c3")).select("c0", "c3"),
        [["c0"], ["c3"]],
    ),
    "unused zip input": (lambda rows: fl.zip(rows.skip(60), fl.range(99)).select("value"), [[], ["value"]]),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_source_reads_only_required_columns(write_parquet, build_plan, check_equivalence, name):
    build_pipeline, expected_columns = PIPELINES[name]
    dataset = build_pipeline(write_parquet("rows.parquet", range(100)))
    assert get_source_columns(build_plan(dataset)) == expected_columns
    assert check_equivalence(dataset, block_bytes=400)


def test_decoders_read_only_their_column(tmp_path, build_plan, check_equivalence):
    build_small_tokenizer().save(tmp_path / "tokenizer.json")
    image = encode_image(Image.new("RGB", (4, 4), "red"))
    rows = fl.from_arrays({"image": [image] * 6, "text": ["a ab"] * 6, "unused": np.arange(6)})
    dataset = rows.decode_image("image").tokenize("tokenizer.json").select("tokens")
    assert get_source_columns(build_plan(dataset)) == [["image", "text"]]
    assert check_equivalence(dataset)


def test_parse_example_decodes_only_required_features(tmp_path, build_plan, check_equivalence):
    records = [serialize_example({"a": [n], "b": [-n], "c": [2 * n]}) for n in range(20)]
    (tmp_path / "rows.tfrecord").write_bytes(encode_tfrecord(records))
    dataset = fl.read_tfrecord("rows.tfrecord").parse_example().filter("a > 3").select("c")
    (parser,) = (node for node in walk_upstream(build_plan(dataset).output) if node.kind == "parse_example")
    assert [*parser.schema] == ["a", "c"]
    assert get_column(check_equivalence(dataset), "c") == [*range(8, 40, 2)]


def test_sequential_source_is_projected(tmp_path, build_plan, check_equivalence):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"a": n, "b": -n, "c": str(n)}) + "\n" for n in range(90)))
    rows = fl.read_jsonl("rows.jsonl").shuffle(window=20)
    assert get_source_columns(build_plan(rows.select("b"))) == [["b"]]
    assert check_equivalence(rows.select("b"), block_bytes=400)
    assert len(check_equivalence(rows.enumerate().select("index"))) == 90


def test_predicate_column_is_dropped_before_window(write_parquet, build_plan):
    dataset = write_parquet("rows.parquet", range(9)).filter("c0 > 3").shuffle(window=4).select("c2")
    shuffle = build_plan(dataset).output.input
    assert (shuffle.kind, [*shuffle.input.schema]) == ("shuffle", ["c2"])


def test_unselected_column_is_not_decoded(write_parquet, local, unoptimized):
    dataset = write_parquet("rows.parquet", range(60), corrupt_column=3).filter("c0 >= 10").select("c1")
    assert get_column(local.read(dataset), "c1") == [*range(1010, 1060)]
    with pytest.raises(fl.DataLossError):
        unoptimized.read(dataset)


def test_expression_of_unselected_column_still_fails(local):
    with pytest.raises(fl.InvalidArgumentError, match="row 0"):
        local.read(fl.range(5).map({"unused": "1 // value"}).select("value"))


def test_corrupt_unselected_column_still_skips_rows(write_parquet, local):
    write_parquet("rows.parquet", range(60), corrupt_column=3)
    dataset = fl.read_parquet("rows.parquet", on_error="skip", max_error_rate=1).shuffle(window=1).select("c0")
    assert get_column(local.read(dataset), "c0") == [*range(30, 60)]


def test_nested_concatenations_of_skipping_nodes_keep_their_states(check_equivalence):
    images = [encode_image(Image.new("L", (2, 2))), b"corrupt"] * 10
    rows = fl.from_arrays({"image": images, "id": np.arange(20)})
    decoded = rows.decode_image("image", on_error="skip", max_error_rate=1)
    assert len(check_equivalence(decoded.concatenate(decoded).concatenate(decoded).select("id"), block_bytes=50)) == 30


def test_volatile_scan_keeps_all_columns(local, build_plan):
    rows = fl.bigtable_scan("projects/p/instances/i/tables/t", {"a": "family:a", "b": "family:b"})
    plan = build_plan(rows.filter("len(key) > 1").shuffle(window=10).select("a"))
    assert [[*node.schema] for node in walk_upstream(plan.output.input)] == [["key", "a", "b"]] * 3


def test_batch_size_limit_counts_only_selected_columns(write_parquet, check_equivalence):
    rows = write_parquet("rows.parquet", range(100), column_count=40)
    assert check_equivalence(rows.select("c0").batch(100), max_element_bytes=10_000)
    with pytest.raises(fl.ResourceExhaustedError, match="a batch takes about"):
        check_equivalence(rows.batch(100), max_element_bytes=10_000)


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("columns", [["c7", "text", "c0"], ["day"], ["day", "c0"]])
def test_partitioned_table_with_empty_file_is_projected(tmp_path, build_plan, check_equivalence, file_format, columns):
    write, read = FORMATS[file_format]
    for day, row_count in enumerate([90, 0, 70]):
        ids = np.arange(100 * day, 100 * day + row_count)
        table = {f"c{index}": ids + 1000 * index for index in range(20)} | {"text": ids.astype(str)}
        (directory := tmp_path / f"table/day={day}").mkdir(parents=True)
        write(pa.table(table if row_count else {"placeholder": ids}), directory / "part")
    dataset = read("table", shuffle_parts=True, interleave=2).shuffle().select(*columns).batch(9)
    assert get_source_columns(build_plan(dataset)) == [sorted(columns)]
    assert check_equivalence(dataset)


@pytest.mark.parametrize("file_format", ["stream", "file"])
@pytest.mark.parametrize("uses_select", [False, True])
def test_projected_arrow_column_does_not_retain_other_columns(local, tmp_path, file_format, uses_select):
    batch = pa.record_batch({"value": np.arange(100), "blob": [bytes(10_000)] * 100})
    FORMATS[file_format][0](pa.Table.from_batches([batch] * 40), tmp_path / "table")
    dataset = fl.read_arrow("table").select("value") if uses_select else fl.read_arrow("table", ["value"])
    name = local.describe(dataset.batch(50)).name
    tracemalloc.start()
    try:
        assert flatten_batches(local.stream(name)) == [*range(100)] * 40
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < 4_000_000
