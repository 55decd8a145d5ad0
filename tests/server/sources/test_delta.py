"""read_delta on tables from the deltalake library."""

import datetime
import json
import shutil

import deltalake
import pyarrow as pa
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.values import get_column


def append_rows(path, values, **options):
    deltalake.write_deltalake(path, pa.table({"value": values}), mode="append", **options)


def test_version_is_pinned_and_omits_deleted_rows(local, tmp_path):
    append_rows(path := tmp_path / "table", [0, 1, 2])
    deltalake.DeltaTable(path).delete("value = 1")
    local.create("ds", fl.read_delta("table"))
    append_rows(path, [3])
    assert get_column(local.read(fl.read_delta("table", version=0))) == [0, 1, 2]
    assert get_column(local.read(fl.read_delta("table"))) == [0, 2, 3]
    assert local.dataset_manager.describe("ds", 0, pinned=True).pipeline.nodes[0].read_delta.version == 1
    with pytest.raises(fl.InvalidArgumentError, match="version 9"):
        local.describe(fl.read_delta("table", version=9))
    shutil.rmtree(path / "_delta_log")
    assert get_column(InProcessServer(tmp_path, store=local.settings.store).stream("ds")) == [0, 2]


def test_state_migrates_to_appended_version(local, tmp_path):
    append_rows(tmp_path / "table", [0, 1])
    local.create("ds", fl.read_delta("table"))
    next(stream := local.stream("ds"))
    for value in range(2, 6):
        append_rows(tmp_path / "table", [value])
    local.create("ds", fl.read_delta("table"), replace=True)
    assert get_column(local.stream("ds", state=local.migrate_state("ds", stream.state_dict()))) == [1, 2, 3, 4, 5]


def test_partitions_have_their_types_and_added_column_is_missing_in_old_rows(local, tmp_path):
    columns = {"day": [datetime.date(1970, 1, 3)] * 3, "zip": ["007", "a/b %20é", None], "value": [0, 1, 2]}
    options = {"mode": "append", "partition_by": ["day", "zip"], "schema_mode": "merge"}
    deltalake.write_deltalake(tmp_path / "table", pa.table(columns), **options)
    deltalake.write_deltalake(
        tmp_path / "table", pa.table(columns | {"value": [3, 4, 5], "note": ["new"] * 3}), **options
    )
    ds = fl.read_delta("table")
    assert local.describe(ds).schema["day"].unit == "date32[day]"
    assert sorted(local.read(ds), key=lambda row: row["value"]) == [
        {"value": index, "note": "new" if index > 2 else None, "day": 2, "zip": columns["zip"][index % 3]}
        for index in range(6)
    ]
    assert sorted(get_column(local.read(ds.filter("zip == '007' and day == '1970-01-03'")))) == [0, 3]


def edit_added_file(table_directory, **fields):
    log = table_directory / "_delta_log/00000000000000000000.json"
    actions = [*map(json.loads, log.read_text().splitlines())]
    next(action for action in actions if "add" in action)["add"].update(fields)
    log.write_text("\n".join(map(json.dumps, actions)))


def test_deletion_vectors_are_refused(local, tmp_path):
    append_rows(path := tmp_path / "table", [0, 1], configuration={"delta.enableDeletionVectors": "true"})
    assert get_column(local.read(fl.read_delta("table"))) == [0, 1]
    vector = {
        "storageType": "u",
        "pathOrInlineDv": "ab^-aqEH.-t@S}K{vb[*k^",
        "offset": 1,
        "sizeInBytes": 34,
        "cardinality": 1,
    }
    edit_added_file(path, deletionVector=vector)
    with pytest.raises(fl.InvalidArgumentError, match="uses deletion vectors"):
        local.describe(fl.read_delta("table"))


def test_table_log_and_files_must_be_under_data_roots(tmp_path):
    append_rows(outside := tmp_path / "outside", [0])
    append_rows(tmp_path / "root/clone", [1])
    edit_added_file(tmp_path / "root/clone", path=next(outside.glob("*.parquet")).as_uri())
    (tmp_path / "root/link").mkdir()
    (tmp_path / "root/link/_delta_log").symlink_to(outside / "_delta_log")
    for path in ("../outside", "clone", "link"):
        with pytest.raises(fl.PermissionDeniedError, match="outside the data roots"):
            InProcessServer(tmp_path / "root").describe(fl.read_delta(path))
    with pytest.raises(fl.NotFoundError, match="not a Delta Lake table"):
        InProcessServer(tmp_path / "root").describe(fl.read_delta("."))


def test_table_in_a_bucket_is_read(tmp_path, s3, bucket):
    append_rows(path := tmp_path / "table", [0, 1])
    for file in filter(lambda file: file.is_file(), path.rglob("*")):
        s3.put(f"{bucket}/{file.relative_to(tmp_path)}", file.read_bytes())
    assert get_column(InProcessServer(tmp_path, data_root=[bucket]).read(fl.read_delta("table"))) == [0, 1]
