"""load_files pins, confines and reads the files that rows name."""

import pytest

import feedline as fl
from feedline_server.fs.file_set import FileSet
from support.in_process import InProcessServer
from support.values import flatten_batches, get_column

CONTENTS = [b"file %d" % index for index in range(6)]


@pytest.fixture
def manifest(tmp_path):
    (tmp_path / "clips").mkdir()
    for index, data in enumerate(CONTENTS):
        (tmp_path / f"clips/{index} [é].bin").write_bytes(data)
    (tmp_path / "a.csv").write_text("id,path\n" + "".join(f"{index},./{index} [é].bin\n" for index in range(6)))
    return fl.read_csv("a.csv")


def test_only_delivered_rows_are_read(local, manifest, monkeypatch):
    local.create("ds", manifest.load_files("path", directory="clips").shuffle().filter("id % 3 == 1"))
    file_counts, read_ranges = [], FileSet.read_ranges

    def count_files(files, file_indices, *ranges):
        file_counts.append(len(file_indices) * (len(files) > 1))
        return read_ranges(files, file_indices, *ranges)

    monkeypatch.setattr(FileSet, "read_ranges", count_files)
    assert sorted(get_column(local.stream("ds"), "data")) == CONTENTS[1::3]
    assert sum(file_counts) == 2


def test_paths_may_be_computed_after_an_infinite_repeat_and_batched(local, manifest):
    ds = manifest.unique("id").repeat().map({"name": "f'clips/{id} [é].bin'"}).batch(4).load_files("name")
    assert flatten_batches(local.read(ds.take(3)), "data") == CONTENTS * 2
    with pytest.raises(fl.InvalidArgumentError, match="cannot be listed in advance"):
        local.describe(manifest.map({"name": "f'clips/{randint(6)} [é].bin'"}).load_files("name"))


def test_missing_file_is_an_error_or_null(local, manifest, tmp_path):
    with pytest.raises(fl.NotFoundError, match=r"6 of the 6 paths.*directory="):
        local.describe(manifest.load_files("path", on_missing="null"))
    (tmp_path / "clips/2 [é].bin").unlink()
    with pytest.raises(fl.NotFoundError, match=r"2 \[é\].bin' is not a file.*NFC or NFD"):
        local.describe(manifest.load_files("path", directory="clips"))
    local.create("ds", manifest.load_files("path", directory="clips", on_missing="null"))
    (tmp_path / "clips/2 [é].bin").write_bytes(b"appeared later")
    assert get_column(local.stream("ds"), "data") == [*CONTENTS[:2], None, *CONTENTS[3:]]


def test_changed_file_is_refused(local, manifest, tmp_path):
    local.create("ds", manifest.load_files("path", directory="clips"))
    (tmp_path / "clips/4 [é].bin").write_bytes(b"FILE 4")
    with pytest.raises(fl.FailedPreconditionError, match="has changed since it was pinned"):
        list(local.stream("ds"))


@pytest.mark.parametrize("path", ["../a.csv", "link", "s3://other/key", "hf://datasets/a/b/c"])
def test_path_outside_data_roots_is_refused(manifest, tmp_path, path):
    (tmp_path / "clips/link").symlink_to(tmp_path / "a.csv")
    with pytest.raises(fl.PermissionDeniedError, match="outside the data roots"):
        InProcessServer(tmp_path / "clips").describe(
            fl.from_arrays({"path": [path]}).load_files("path", on_missing="null")
        )


def test_state_migrates_to_manifest_with_more_files(local, tmp_path):
    def create_version(index):
        (tmp_path / f"{index}.bin").write_bytes(CONTENTS[index])
        (tmp_path / f"{index}.txt").write_text(f"{index}.bin\n")
        local.create("ds", fl.read_text("*.txt").load_files("text"), replace=True)

    create_version(0)
    create_version(1)
    next(stream := local.stream("ds"))
    create_version(2)
    assert get_column(local.stream("ds", state=local.migrate_state("ds", stream.state_dict())), "data") == CONTENTS[1:3]


def test_objects_in_a_bucket_are_read(tmp_path, s3, bucket):
    s3.put(f"{bucket}/a b.bin", b"object")
    local = InProcessServer(tmp_path, data_root=[bucket])
    assert get_column(local.read(fl.from_arrays({"path": ["a b.bin"]}).load_files("path")), "data") == [b"object"]
