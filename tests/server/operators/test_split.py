"""A row's part depends only on its key or its origin."""

import json
import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline_server.fs.file_set import FileSet
from support.in_process import InProcessServer
from support.values import flatten_batches, get_column

FRACTIONS = {"train": 0.8, "test": 0.2}


def write_shard(path, first_id, row_count):
    """Each row has a unique `id`, a `user` that other rows share, and a `score` from 0 to 1."""
    ids = np.arange(first_id, first_id + row_count)
    table = pa.table({"id": ids, "user": [f"user-{row_id % 37}" for row_id in ids], "score": ids * 0.618 % 1})
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=16)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))


def read_ids(local, dataset, **options):
    return flatten_batches(local.read_elements(dataset.select("id").batch(1000), **options), "id")


def make_random_input(generator, read, directory):
    """A pipeline over the directory whose order, filters and repeats are random."""
    options = generator.choice([{}, {"interleave": 3}, {"shuffle_parts": True, "seed": generator.randrange(9)}])
    dataset = read(directory, on_error=generator.choice(["error", "skip"]), **options)
    steps = [
        lambda rows: rows.filter(f"score > {generator.random() / 2}"),
        lambda rows: rows.shuffle(seed=generator.randrange(9), window=generator.choice([7, 1000]), reshuffle=True),
        lambda rows: rows.repeat(generator.randint(1, 3)),
        lambda rows: rows.skip(generator.randrange(20)),
        lambda rows: rows.map({"score": "1 - score"}),
        lambda rows: rows.unique("id"),
        lambda rows: rows.concatenate(rows),
        lambda rows: fl.mix([rows, rows.skip(5)], [1, 2], on_exhausted=generator.choice(["stop", "continue"])),
    ]
    for step in generator.choices(steps, k=generator.randrange(4)):
        dataset = step(dataset)
    return dataset


@pytest.mark.parametrize("seed", range(20))
def test_no_row_is_in_two_parts_across_different_pipelines(tmp_path, seed):
    generator = random.Random(seed)
    suffix, read = generator.choice([(".parquet", fl.read_parquet), (".jsonl", fl.read_jsonl)])
    key, parts_by_id = generator.choice([None, None, "id", "user"]), {}
    names = generator.sample([f"{directory}part-{index}" for directory in ("a/", "b/c/", "") for index in range(3)], 8)
    for read_index in range(4):
        for index in range(2 * read_index, 2 * read_index + 2):
            write_shard(tmp_path / "data" / (names[index] + suffix), 1000 * index, generator.randint(30, 90))
        local = InProcessServer(tmp_path, block_bytes=generator.choice([2000, 1 << 20]))
        for part in FRACTIONS:
            rows = make_random_input(generator, read, "data")
            options = {"reshuffle": True} if "shuffle_parts" in str(rows.to_proto()) else {}
            pipeline = rows.split(FRACTIONS, key=key)[part].select("id").batch(1000).to_proto()
            for node in pipeline.nodes[:1] if options else ():
                getattr(node, node.WhichOneof("op")).options.reshuffle = True
            for row_id in flatten_batches(local.read_elements(pipeline, epoch=generator.randrange(3)), "id"):
                assert parts_by_id.setdefault(row_id, part) == part
    assert set(parts_by_id.values()) == set(FRACTIONS)


@pytest.fixture
def shards(tmp_path):
    for index in range(5):
        write_shard(tmp_path / f"data/part-{index}.parquet", 1000 * index, 200)
    return fl.read_parquet("data")


@pytest.mark.parametrize("key", [None, "id", ["user", "id"]])
@pytest.mark.parametrize(
    "reorder",
    [
        lambda rows: rows,
        lambda rows: rows.shuffle(),
        lambda rows: rows.shuffle().map({"extra": "score * 2"}).repeat(3),
        lambda rows: fl.read_parquet("data", shuffle_parts=True, interleave=4),
        lambda rows: rows.take(300).concatenate(rows.skip(300)),
    ],
)
def test_part_of_an_indexed_input_is_indexed_and_in_the_inputs_order(local, shards, reorder, key):
    held_out = set(read_ids(local, shards.split(FRACTIONS, key=key)["test"]))
    assert 160 < len(held_out) < 240
    rows = reorder(shards)
    part = rows.split(FRACTIONS, key=key)["test"]
    for epoch in (0, 1):
        expected = [row_id for row_id in read_ids(local, rows, epoch=epoch) if row_id in held_out]
        assert read_ids(local, part, epoch=epoch) == expected
        assert (local.describe(part).indexed, local.describe(part).cardinality) == (True, len(expected))
    assert sorted(read_ids(local, part.shuffle(seed=1))) == sorted(expected)


def test_shuffle_and_random_function_before_split_vary_by_epoch(local, shards):
    shuffled = shards.shuffle().split(FRACTIONS)["train"]
    assert read_ids(local, shuffled, epoch=0) != read_ids(local, shuffled, epoch=1)
    drawn = fl.range(50).apply("draw_row", {"below": 1000}).split(FRACTIONS)["train"]
    first, second = (local.read(drawn, epoch=epoch) for epoch in (0, 1))
    assert get_column(first) == get_column(second)
    assert first != second


def test_rows_with_one_key_are_in_one_part(local, shards):
    users = {
        name: set(get_column(local.read(part), "user")) for name, part in shards.split(FRACTIONS, key="user").items()
    }
    assert len(users["train"]) + len(users["test"]) == len(users["train"] | users["test"]) == 37


def test_parts_do_not_depend_on_how_the_files_are_named_in_paths(local, tmp_path):
    for day in (1, 2):
        write_shard(tmp_path / f"table/day={day}/part.parquet", 1000 * day, 100)
    shutil.copytree(tmp_path / "table", tmp_path / "copy")

    def read_held_out(paths):
        return read_ids(local, fl.read_parquet(paths).split(FRACTIONS)["test"])

    expected = read_held_out("table")
    assert read_held_out("copy") == read_held_out("table/*/*.parquet") == expected
    assert read_held_out("table/day=1") + read_held_out("table/day=2/part.parquet") == expected
    assert [row_id % 1000 for row_id in expected[:15]] != [row_id % 1000 for row_id in expected[-20:-5]]


def test_pinned_spec_has_the_same_parts(local, tmp_path):
    for name in ("a/x", "b/x"):
        write_shard(tmp_path / f"data/deep/{name}.parquet", 1000 * (name == "b/x"), 100)
    info = local.create("ds", fl.read_parquet("data").split(FRACTIONS)["test"])
    frozen = local.create("frozen", local.dataset_manager.describe("ds", 0, True).pipeline)
    assert frozen.fingerprint == info.fingerprint
    assert get_column(local.stream("frozen"), "id") == get_column(local.stream("ds"), "id")


def test_appended_rows_move_no_earlier_row(local, tmp_path):
    reads = []
    for row_count in (500, 900):
        write_shard(tmp_path / "rows.jsonl", 0, row_count)
        reads.append(read_ids(local, fl.read_jsonl("rows.jsonl").split(FRACTIONS)["test"]))
    assert reads[0] == [row_id for row_id in reads[1] if row_id < 500]


def test_split_of_whole_files_reads_none_of_them(local, tmp_path, monkeypatch):
    for index in range(600):
        (directory := tmp_path / "images" / str(index % 3)).mkdir(parents=True, exist_ok=True)
        (directory / f"{index // 3}.jpg").write_bytes(b"not decoded")
    monkeypatch.setattr(FileSet, "read_ranges", None)
    images = fl.read_files("images", label="folder").shuffle().decode_image("data", flip=True)
    by_origin = local.describe(images.split(FRACTIONS)["test"])
    by_key = local.describe(images.map({"group": "path[2:]"}).split(FRACTIONS, key="group")["test"])
    assert 80 < by_origin.cardinality < 160
    assert by_key.cardinality % 3 == 0


def test_huge_range_stays_indexed_with_exact_fractions(local):
    part = fl.range(10**15).split({"a": 0.99999, "b": 0.00001})["b"]
    assert local.describe(part).cardinality == 10**10
    (first,), (last,) = (get_column(local.read(part.skip(index).take(1))) for index in (0, 10**10 - 1))
    assert last - first == 10**15 - 100_000


def test_items_of_one_row_are_in_one_part(local):
    rows = fl.from_arrays({"value": np.arange(400).reshape(100, 4)}).unbatch()
    held_out = get_column(local.read(rows.split(FRACTIONS)["test"]))
    assert (len(held_out), len({value // 4 for value in held_out})) == (80, 20)


def test_zipped_rows_follow_their_file(local, shards):
    zipped = fl.zip(fl.range(5, 10**6), shards.filter("score > 0.1"))
    expected = read_ids(local, shards.filter("score > 0.1").split(FRACTIONS)["test"])
    assert read_ids(local, zipped.split(FRACTIONS)["test"]) == expected


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (fl.range(9).batch(2), {}, r"node 1 \(batch\) is made of several rows\. Split before it"),
        (fl.zip(fl.range(9).shuffle(), fl.range(9).rename({"value": "other"})), {}, "shuffled separately"),
        (fl.range(9).shuffle().enumerate(), {"key": "index"}, r"derives from node 2 \(enumerate\)"),
        (fl.range(9, dtype="float32"), {"key": "value"}, "key column 'value' is float32"),
        (fl.range(9), {"key": "absent"}, "no column 'absent'"),
        (fl.range(9), {"key": "value", "by": "position"}, "by only applies with no key="),
    ],
)
def test_split_that_could_move_rows_is_rejected(local, rows, options, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.describe(rows.split(FRACTIONS, **options)["test"])


def test_listed_files_that_share_one_name_need_their_base_directory(local, tmp_path):
    paths = [tmp_path / f"scenes/{index}/image.png" for index in range(200)]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.write_bytes(b"image")
    with pytest.raises(fl.InvalidArgumentError, match="base_directories="):
        local.describe(fl.read_files(paths).split(FRACTIONS)["test"])
    listed = local.read(fl.read_files(sorted(paths), base_directories=["scenes"]).split(FRACTIONS)["test"])
    assert listed == local.read(fl.read_files("scenes").split(FRACTIONS)["test"])


def test_golden_assignments(local, shards):
    assert read_ids(local, shards.split(FRACTIONS, seed=7)["test"])[:6] == [0, 4, 15, 17, 22, 25]
    assert read_ids(local, shards.split(FRACTIONS, seed=7, key="user")["test"])[:6] == [20, 24, 26, 32, 57, 61]


@pytest.mark.parametrize("rows", [0, 10, 1797, 250_001])
def test_parts_have_exact_sizes_and_are_equal_in_all_epochs(local, rows):
    parts = fl.range(rows).shuffle().split({"train": 0.8, "val": 0.15, "test": 0.05}, seed=3)
    rows_by_part = {name: flatten_batches(local.read_elements(part.batch(50_000))) for name, part in parts.items()}
    assert sorted(row for part in rows_by_part.values() for row in part) == list(range(rows))
    assert abs(len(rows_by_part["train"]) - 0.8 * rows) <= 1
    assert local.describe(parts["val"]).cardinality == len(rows_by_part["val"])
    assert sorted(flatten_batches(local.read_elements(parts["val"].repeat(2).batch(50_000), epoch=5))) == sorted(
        rows_by_part["val"] * 2
    )
