"""Directory layouts that determine a dataset's rows, the order of listed files, and class directories."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.values import get_column


@pytest.fixture
def write(tmp_path):
    """Writes a file with one row whose `value` is `value`, in the format of its suffix."""

    def write_file(name, value=0):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        line = json.dumps({"value": value}).encode() + b"\n"
        if name.endswith(".parquet"):
            pq.write_table(pa.table({"value": [value]}), path)
        elif name.endswith(".npy"):
            np.save(path, [value])
        else:
            path.write_bytes(gzip.compress(line) if name.endswith(".gz") else line)

    return write_file


@pytest.mark.parametrize("paths", ["saved", "saved/*.arrow", "sav*"])
def test_saved_dataset_has_only_the_files_that_its_state_lists(local, tmp_path, paths):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"value": [9] * 6}).save_to_disk(tmp_path / "saved", num_shards=3)
    datasets.Dataset.from_dict({"value": [0, 1, 2, 3]}).save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"value": row["value"] + 10})
    assert any(path.name.startswith("cache-") for path in (tmp_path / "saved").iterdir())
    assert get_column(local.read(fl.read_arrow(paths))) == [0, 1, 2, 3]
    (tmp_path / "saved/data-00001-of-00002.arrow").unlink()
    with pytest.raises(fl.DataLossError, match="lacks data-00001-of-00002"):
        local.describe(fl.read_arrow(paths))


@pytest.mark.parametrize("paths", ["table", "table/**/*.parquet", "table/day=1", "table/day=1/*.parquet", "."])
def test_delta_table_is_refused(local, tmp_path, paths):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path / "table", pa.table({"user": range(10), "day": [1] * 10}), partition_by="day")
    deltalake.DeltaTable(tmp_path / "table").delete("user < 3")
    with pytest.raises(fl.InvalidArgumentError, match=r"table is a Delta Lake table, .* use read_delta"):
        local.describe(fl.read_parquet(paths))
    current_files = deltalake.DeltaTable(tmp_path / "table").file_uris()
    assert sorted(get_column(local.read(fl.read_parquet(current_files)), "user")) == [*range(3, 10)]


@pytest.mark.parametrize(
    ("markers", "description"),
    [
        (["metadata/00001-a.metadata.json"], "an Iceberg table"),
        ([".hoodie/hoodie.properties"], "a Hudi table"),
        (["snapshot/snapshot-1", "manifest/manifest-0"], "a Paimon table"),
        (["_spark_metadata/0"], "Spark stream"),
    ],
)
@pytest.mark.parametrize("paths", ["table/**/*.parquet", "table/data"])
def test_other_table_formats_are_refused(local, write, markers, description, paths):
    for name in ["data/0.parquet", *markers]:
        write(f"table/{name}")
    with pytest.raises(fl.InvalidArgumentError, match=description):
        local.describe(fl.read_parquet(paths))


@pytest.mark.parametrize(
    "template",
    ["{}-00000-of-00001.parquet", "data/{}/0.parquet", "en/squad_{}.parquet", "{}.parquet", "v1/c4-{}.000.parquet"],
)
@pytest.mark.parametrize("paths", ["hub", "hub/**/*.parquet"])
def test_splits_are_refused_with_a_working_glob_for_each(local, write, template, paths):
    for value, split in enumerate(["train", "test", "validation"]):
        write("hub/" + template.format(split), value)
    with pytest.raises(fl.InvalidArgumentError, match="holds the splits test, train, valid") as error_info:
        local.describe(fl.read_parquet(paths))
    globs = str(error_info.value).split("'")[1::2]
    assert [get_column(local.read(fl.read_parquet(glob))) for glob in globs] == [[1], [0], [2]]
    assert get_column(local.read(fl.read_parquet(globs))) == [1, 0, 2]


def test_names_that_only_resemble_splits_are_read(local, write):
    for value, name in enumerate(["t/split=test/0", "t/split=train/0", "u/constraints", "u/latest", "v/train-0"]):
        write(name + ".parquet", value)
    assert get_column(local.read(fl.read_parquet("t")), "split") == ["test", "train"]
    assert get_column(local.read(fl.read_parquet(["u", "v"]))) == [2, 3, 4]
    for name in ("photos/train/test.jpg", "photos/truck/train.jpg"):
        write(name)
    assert get_column(local.read(fl.read_files("photos", label="folder")), "label") == [0, 1]
    write("photos/val/0.jpg")
    with pytest.raises(fl.InvalidArgumentError, match="holds the splits"):
        local.describe(fl.read_files("photos"))


def test_shards_of_two_writes_are_refused(local, write):
    for name in ("part-00000-of-00001", "part-00000-of-00002", "part-00001-of-00002"):
        write(f"data/{name}.parquet")
    with pytest.raises(fl.InvalidArgumentError, match="two sets of shards"):
        local.describe(fl.read_parquet("data"))


def test_compressed_json_beside_json_lines_is_read(local, write):
    for value, name in enumerate(["a.jsonl", "b.json.gz", "README.md", "dataset_info.json", "plot.png", "LICENSE"]):
        write(f"data/{name}", value)
    assert get_column(local.read(fl.read_jsonl("data"))) == [0, 1]


@pytest.mark.parametrize(
    ("read", "known", "other"),
    [
        (fl.read_jsonl, "a.jsonl", "b.json"),
        (fl.read_jsonl, "a.jsonl", "b.jsonl.1"),
        (fl.read_csv, "a.csv", "b.txt"),
        (fl.read_parquet, "a.parquet", "part-00001"),
        (fl.read_npy, "a.npy", "b.npy.bak"),
    ],
)
def test_file_that_may_hold_data_is_named(local, write, read, known, other):
    write(f"data/{known}")
    write(f"data/{other}")
    with pytest.raises(fl.InvalidArgumentError, match=f"{other} may hold data.*data/\\*\\*/\\*\\.{known[2:]}"):
        local.describe(read("data"))


@pytest.mark.parametrize(
    ("read", "paths", "name"),
    [(fl.read_jsonl, "data", "_b.jsonl"), (fl.read_jsonl, "data/*.jsonl", "_b.jsonl"), (fl.read_files, "data", "_b/c")],
)
def test_underscore_name_that_may_hold_data_is_named_with_working_globs(local, write, read, paths, name):
    write("data/a.jsonl")
    write(f"data/{name}")
    with pytest.raises(fl.InvalidArgumentError, match="underscore marks it as hidden") as error_info:
        local.describe(read(paths))
    exclusion_glob, _, path = str(error_info.value).split("'")[1::2]
    assert [len(local.read(read(patterns))) for patterns in (exclusion_glob, [exclusion_glob, path])] == [1, 2]


@pytest.mark.parametrize("paths", ["data", "data/**/*.parquet"])
def test_temporary_directory_of_a_writer_is_ignored(local, write, paths):
    write("data/0.parquet", 1)
    write("data/_temporary/0/0.parquet", 2)
    assert get_column(local.read(fl.read_parquet(paths))) == [1]


def test_integer_partitions_are_in_numeric_order(local, write):
    expected = [(-1, 2), (2, 1), (2, 10), (10, 2), (10, 11)]
    for day, hour in expected:
        write(f"table/day={day}/hour={hour}/part.parquet")
    for paths in ("table", "table/day=*/*/*.parquet"):
        assert [(row["day"], row["hour"]) for row in local.read(fl.read_parquet(paths))] == expected


def test_explicit_list_is_read_as_given(local, write):
    for value, name in enumerate("abc"):
        write(f"{name}/{name}.npy", value)
    files = fl.read_files(["c/c.npy", "a/a.npy", "c/c.npy"], columns=["path"])
    assert get_column(local.read(files), "path") == ["c/c.npy", "a/a.npy", "c/c.npy"]
    assert get_column(local.read(fl.read_npy(["c/c.npy", "a/a.npy", "c/c.npy"]).batch(3))) == [[2, 0, 2]]
    assert get_column(local.read(fl.read_npy(["c", "a/*", "b/b.npy"]))) == [2, 0, 1]


def test_brackets_in_an_existing_name_are_literal(local, write):
    write("[raw]/0.jsonl", 1)
    write("r/0.jsonl", 2)
    assert (
        get_column(local.read(fl.read_jsonl("[raw]/*.jsonl"))) == get_column(local.read(fl.read_jsonl("[raw]"))) == [1]
    )
    assert get_column(local.read(fl.read_jsonl("[rst]/*.jsonl"))) == [2]


def test_braces_expand(local, write):
    for name in ("00008.tar", "00009.tar", "00010.tar", "00011.tar", "b.jpg", "a.JPEG", "c.JPEG", "{x,y}/z"):
        write(f"data/{name}")

    def read_names(paths):
        return get_column(local.read(fl.read_files(paths)), "path")

    assert read_names("data/{00008..00010}.tar") == ["00008.tar", "00009.tar", "00010.tar"]
    assert read_names("data/*.{jpg,JPEG,png}") == ["a.JPEG", "b.jpg", "c.JPEG"]
    assert read_names("data/{x,y}") == ["z"]
    with pytest.raises(fl.NotFoundError, match=r"00012\.tar"):
        read_names("data/{00010..00012}.tar")
    with pytest.raises(fl.ResourceExhaustedError, match="--max-files"):
        read_names("data/{0..99999999999}.tar")


def test_nested_class_directories_need_a_depth(local, write):
    for name in ("ant", "bee", "cat"):
        write(f"train/{name}/images/0.png")
    with pytest.raises(fl.InvalidArgumentError, match=r"label_depth=1 for 'ant'.*label_depth=-1 for 'images'"):
        local.describe(fl.read_files("train", label="folder"))
    for depth, labels, classes in [(1, [0, 1, 2], ["ant", "bee", "cat"]), (-1, [0, 0, 0], ["images"])]:
        files = fl.read_files("train", label="folder", label_depth=depth)
        assert (get_column(local.read(files), "label"), local.describe(files).classes) == (labels, classes)


@pytest.mark.parametrize("paths", ["val", "val/*/*.png", "val/**/*.png"])
def test_empty_class_directory_keeps_its_index(local, tmp_path, write, paths):
    write("val/bee/0.png")
    write("val/dog/0.png")
    for name in ("ant", "cat", "elk", ".cache"):
        (tmp_path / "val" / name).mkdir()
    info = local.create("ds", fl.read_files(paths, label="folder"))
    assert info.classes == ["ant", "bee", "cat", "dog", "elk"]
    local.create("frozen", local.dataset_manager.describe("ds", 0, True).pipeline)
    (tmp_path / "val/ant").rmdir()
    local.dataset_manager = type(local.dataset_manager)(local.dataset_manager.environment, local.store)
    assert get_column(local.stream("ds"), "label") == get_column(local.stream("frozen"), "label") == [1, 3]


def test_empty_class_directory_in_a_bucket_keeps_its_index(s3, bucket, tmp_path):
    for key, content in {"ant/": b"", "bee/0.png": b"image"}.items():
        s3.put(f"{bucket}/val/{key}", content)
    assert InProcessServer(tmp_path, data_root=[bucket]).describe(fl.read_files("val", label="folder")).classes == [
        "ant",
        "bee",
    ]


def test_classes_option_determines_the_labels(local, write):
    for name in ("first/ant/0.png", "first/bee/0.png", "second/bee/0.png"):
        write(name)
    first, second = (fl.read_files(name, label="folder") for name in ("first", "second"))
    with pytest.raises(fl.InvalidArgumentError, match="different classes"):
        local.describe(first.concatenate(second))
    first, second = (fl.read_files(name, label="folder", classes=["bee", "x", "ant"]) for name in ("first", "second"))
    assert get_column(local.read(first.concatenate(second)), "label") == [2, 0, 0]
    with pytest.raises(fl.InvalidArgumentError, match="'ant' is not in classes"):
        local.describe(fl.read_files("first", label="folder", classes=["bee"]))


def test_describe_shows_the_classes(server, client):
    (server.directory / "classes/ant").mkdir(parents=True)
    (server.directory / "classes/bee").mkdir()
    (server.directory / "classes/bee/0.png").write_bytes(b"image")
    client.create("ds", fl.read_files("classes", label="folder").shuffle().batch(2))
    assert "LABEL CLASS 0 ant 1 bee" in " ".join(server.run_cli("describe", "ds").stdout.split())
