import fcntl
import json
import os
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.schema import BINARY_DTYPES, DTYPES, to_numpy_dtype
from feedline_server.exports.writing import export
from support.values import flatten_batches, to_python

NUMERIC_COLUMNS = fl.from_arrays(
    {name: np.arange(30).reshape(5, 2, 3).astype(to_numpy_dtype(name)) for name in DTYPES if name not in BINARY_DTYPES}
)
EDGE_CASES = fl.from_arrays(
    {
        "a.b": np.array([2**64 - 1, 0, 1], np.uint64),
        "z": np.array([1 + 2j, -1j, np.inf]),
        "half": np.array([1e38, -0.0, 1.5], ml_dtypes.bfloat16),
        "text": ["a\0", None, "日本"],
        "blobs": np.array([[b"\xff", None], [b"", b"\0"], [b"a", b"b"]], object),
        "nothing": np.zeros((3, 2, 0)),
    }
)
LISTS = fl.range(7).map({"t": "[[1, 2], [3, 4], [5, 6]][:value % 4]", "s": "['a', 'b'][:value % 3]"})
SPARSE = fl.from_sparse([[0, 1, 10**9 - 1], [0, 0, 3], [2, 1, 1]], [1j, 2, 3], [4, 2, 10**9])
RANKS = fl.from_arrays({"x": ["a", None]}).concatenate(fl.from_arrays({"x": [[["b", "c"]]]}))
DATASETS = {
    "numbers": NUMERIC_COLUMNS,
    "batched numbers": NUMERIC_COLUMNS.batch(2),
    "edge cases": EDGE_CASES,
    "batched edge cases": EDGE_CASES.batch(2),
    "lists": LISTS,
    "ragged": LISTS.batch(3, drop_remainder=True).batch(2),
    "padded": LISTS.batch(3, pad=0),
    "sparse": SPARSE,
    "batched sparse": SPARSE.batch(3),
    "unknown rank": RANKS,
    "empty": LISTS.batch(2).take(0),
}


#: Kills its own process while it is writing its third part.
KILLED_EXPORT_SCRIPT = """
import os, signal, sys
import feedline as fl
from feedline_server.exports import writing

counts, to_record_batch = [], writing.to_record_batch

def convert_or_die(block, schema):
    if len(counts) == 2 and block.row_count > 1:
        print(*counts, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return to_record_batch(block, schema)

writing.to_record_batch = convert_or_die
writing.export(fl.Client(sys.argv[1]), "ds", sys.argv[2], epoch=2, part_bytes=int(0.05 * 2**20), progress=counts.append)
"""


def read_parts(directory):
    return {path.name: path.read_bytes() for path in (directory / "parts").iterdir()}


@pytest.mark.parametrize("part_bytes", [1, 10**6])
@pytest.mark.parametrize("case", DATASETS)
def test_export_reads_back_as_the_same_elements(case, part_bytes, client, local, tmp_path):
    info = client.create("ds", DATASETS[case].filter("True"))
    elements = [to_python(element) for element in client.stream("ds")]
    assert export(client, "ds", tmp_path / "out", part_bytes=part_bytes) == len(elements)
    exported_info = local.describe(fl.read_export("out"))
    assert ([*exported_info.schema.items()], exported_info.cardinality, exported_info.indexed) == (
        [*info.schema.items()],
        len(elements),
        True,
    )
    assert local.read(fl.read_export("out")) == elements
    for name in [*info.schema][-2:]:
        assert local.read(fl.read_export("out").select(name)) == [{name: element[name]} for element in elements]
    assert sorted(map(repr, local.read(fl.read_export("out").shuffle()))) == sorted(map(repr, elements))


def test_killed_export_continues_and_writes_the_same_files(server, client, local, tmp_path):
    ds = fl.range(150_000).filter("value % 3 != 0").shuffle(window=1000).map({"key": "f'row {value}'"})
    client.create("ds", ds)
    directory, flags = tmp_path / "killed", ["--part-mib=0.05", "--epoch=2"]
    counts = []
    for _ in range(2):
        command = [sys.executable, "-c", KILLED_EXPORT_SCRIPT, server.address, directory]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        assert result.returncode == -signal.SIGKILL
        counts += map(int, result.stdout.split())
        for unfinished in (fl.read_export("killed"), fl.read_parquet("killed")):
            with pytest.raises(fl.NotFoundError):
                local.describe(unfinished)
    assert len(counts) == 4
    assert counts == sorted(set(counts))  # The second run did not start again.

    for _ in range(2):
        result = server.run_cli("export", "ds", directory, "--json", *flags)
        assert json.loads(result.stdout)["elements"] == 100_000
    assert not result.stderr  # The last run had nothing to do.
    export(client, "ds", tmp_path / "uninterrupted", epoch=2, part_bytes=int(0.05 * 2**20))
    assert read_parts(directory) == read_parts(tmp_path / "uninterrupted")
    expected = flatten_batches(local.read_elements(ds.batch(10_000), epoch=2), "key")
    for source in (fl.read_export("killed"), fl.read_parquet("killed")):
        assert flatten_batches(local.read_elements(source.batch(10_000)), "key") == expected


def test_export_never_mixes_with_or_replaces_other_data(client, tmp_path):
    for name, ds in {"ds": fl.range(9).batch(2), "other": fl.range(8).batch(2), "wider": fl.range(9).batch(3)}.items():
        client.create(name, ds)
    export(client, "ds", tmp_path / "out")
    before = read_parts(tmp_path / "out")
    for name, epoch, field_name in [("other", 0, "fingerprint"), ("wider", 0, "batch size"), ("ds", 1, "epoch")]:
        with pytest.raises(fl.AlreadyExistsError, match=f"another {field_name}"):
            export(client, name, tmp_path / "out", epoch=epoch)
    with pytest.raises(fl.AlreadyExistsError, match="not an export"):
        export(client, "ds", tmp_path)
    with pytest.raises(fl.FailedPreconditionError, match="cannot write"):
        export(client, "ds", tmp_path / "out" / "_export.json")
    descriptor = os.open(tmp_path / "out", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with pytest.raises(fl.FailedPreconditionError, match="another export is writing"):
        export(client, "ds", tmp_path / "out")
    os.close(descriptor)
    assert read_parts(tmp_path / "out") == before


def test_unsupported_dataset_is_rejected_before_any_write(client, tmp_path):
    for ds, message in [(fl.range(3).repeat(), "has no end"), (SPARSE.map({"value:shape": "1"}), "rename one")]:
        client.create("ds", ds, replace=True)
        with pytest.raises(fl.InvalidArgumentError, match=message):
            export(client, "ds", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("corruption", ["lost part", "manifest", "columns", "indices"])
def test_corrupt_export_raises_data_loss(corruption, client, local, tmp_path):
    client.create("ds", SPARSE)
    export(client, "ds", tmp_path / "out", part_bytes=1)
    part = min((tmp_path / "out" / "parts").iterdir())
    table = pq.read_table(part)
    if corruption == "lost part":
        part.unlink()
    elif corruption == "manifest":
        (tmp_path / "out" / "_export.json").write_text("[]")
    elif corruption == "columns":
        pq.write_table(table.drop_columns("value:shape"), part)
    else:
        pq.write_table(table.set_column(2, "value:indices", pa.array([[2, 0, 0, 0]])), part)
    with pytest.raises(fl.DataLossError):
        local.read(fl.read_export("out"))


def test_parts_shuffle_and_directory_name_adds_no_column(client, local, tmp_path):
    client.create("ds", fl.range(200))
    export(client, "ds", tmp_path / "day=1", part_bytes=80)
    ds = fl.read_export("day=1", shuffle_parts=True, interleave=2).batch(200)
    (first,), (second,) = (local.read(ds, epoch=epoch) for epoch in range(2))
    assert [*first] == ["value"]
    assert first != second
    assert sorted(first["value"]) == sorted(second["value"]) == [*range(200)]
