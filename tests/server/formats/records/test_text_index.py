"""CSV, JSON Lines and text with an offset index have the rows of a sequential read, in any order."""

import gzip
import json

import pytest

import feedline as fl
from feedline_server.formats.records import file_index
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.workers.factory import create_executors
from support.in_process import InProcessServer
from support.text_files import write_files
from support.values import get_column, to_python


def format_lines(numbers, terminator="\n"):
    return "".join(json.dumps({"id": number, "text": "é\n" * (number % 3)}) + terminator for number in numbers)


HALVES = {"train": 0.5, "test": 0.5}
CSV_ROWS = "".join(f'{number},"line\r\n""{number}"",x"\r\n' for number in range(12))
#: A reader, the texts of its files, its options, and the number of rows.
CASES = {
    "quoted line breaks": (fl.read_csv, ["\ufeffid,text\r\n" + CSV_ROWS + '\r\n12,"last"'], {}, 13),
    "other headers": (
        fl.read_csv,
        ["id,text\n1,a\n2,b", "text;id\nc;3\n\nd;4\n", "id,text\n", "", "id,text\n5,e"],
        {},
        5,
    ),
    "no header": (fl.read_csv, ["1,a\n2,b\n", "3,c\n", "4,d\n5,e"], {"header": False}, 5),
    "title and footer": (fl.read_csv, ["Report\nid,x\n1,a\n2,b\nTotal\n"] * 2, {"skip_rows": 1, "skip_footer": 1}, 4),
    "blank cells": (fl.read_csv, ["name\r\n" + "abc\r\n\r\n" * 9], {"skip_blank": False, "header": True}, 18),
    "escapes": (fl.read_csv, ["id,text\n1,a\\\nb\n2,c\\,d", "id,text\n3,e\n"], {"escape": "\\"}, 3),
    "ragged rows": (
        fl.read_csv,
        ["id,x\n" + "1,a\n" * 9 + "2\n3,b\n4,c,d\n" + '5,e\n6,"f\n'],
        {"on_error": "skip"},
        11,
    ),
    "lines": (fl.read_jsonl, ["\ufeff" + format_lines(range(9), "\r\n\n"), "", format_lines(range(5)).strip()], {}, 14),
    "documents": (fl.read_jsonl, ['[{"id": 1},\n {"id": 2}]', '{\n "id": 3\n}\n{\n "id": 4\n}', '{"id": 5}'], {}, 5),
    "corrupt lines": (
        fl.read_jsonl,
        ["{\n" + format_lines(range(9)) + '{"id": \n' + format_lines(range(3)) + '{"i', '[{"id": 1},,{"id": 2}, {"i'],
        {"on_error": "skip", "max_error_rate": 0.9},
        14,
    ),
    "text": (fl.read_text, ["\ufeffa\r\n\r\n é \nlast", "b\rc\r", "", "\n"], {}, 7),
    "text without blank lines": (fl.read_text, ["a\n\n \nb\n" * 9], {"skip_blank": True}, 18),
    "invalid text": (fl.read_text, [b"a\n" * 20 + b"\xc3\xff\n" + b"b\n"], {"on_error": "skip"}, 21),
}


@pytest.fixture(autouse=True)
def use_small_index_interval(monkeypatch):
    monkeypatch.setattr(file_index, "_INDEX_INTERVAL_BYTES", 37)


def restart(server):
    environment = RuntimeEnvironment(server.settings, {}, create_executors)
    server.dataset_manager = DatasetManager(environment, server.store)


def get_shuffled(server, rows):
    return [rows[index] for index in get_column(server.read(fl.range(len(rows)).shuffle(seed=3)))]


@pytest.mark.parametrize("case", CASES)
def test_global_shuffle_permutes_rows_of_sequential_read(local, tmp_path, case):
    read, texts, options, row_count = CASES[case]
    source = read(write_files(tmp_path, *texts), **options)
    sequential = local.stream(local.describe(source).name)
    rows = [*map(to_python, sequential)]

    info = local.create("ds", source.shuffle(seed=3))

    assert (len(rows), info.cardinality, info.indexed) == (row_count, row_count, True)
    for _ in range(2):  # After the restart, the index is computed from its pins.
        stream = local.stream("ds")
        assert [*map(to_python, stream)] == get_shuffled(local, rows)
        assert stream.skipped_row_count == sequential.skipped_row_count
        restart(local)


@pytest.mark.parametrize("case", ["other headers", "corrupt lines"])
def test_index_keeps_order_projection_and_origins(local, tmp_path, case):
    read, texts, options, _ = CASES[case]
    directory, options = write_files(tmp_path, *texts), options | {"shuffle_parts": True, "interleave": 2}
    for build in (
        lambda source: source,
        lambda source: source.select("id"),
        lambda source: source.split(HALVES)["train"],
    ):
        indexed, sequential = (build(read(directory, index=index, **options)) for index in (True, None))
        assert [local.describe(dataset).indexed for dataset in (indexed, sequential)] == [True, False]
        assert local.read(indexed, epoch=1) == local.read(sequential, epoch=1)


def test_shuffle_indexes_sources_through_other_nodes(local, tmp_path):
    directories = [write_files(tmp_path, format_lines(range(start, start + 20))) for start in (0, 20)]

    def build(**options):
        first, second = (fl.read_jsonl(directory, **options) for directory in directories)
        train = first.map({"twice": "2 * id"}).split(HALVES, key="id")["train"]
        return train.select("id").concatenate(second.skip(5).select("id")).repeat(2).take(30)

    assert local.read(build().shuffle(seed=3)) == get_shuffled(local, local.read(build()))
    assert local.describe(build().shuffle()).fingerprint == local.describe(build(index=True).shuffle()).fingerprint
    assert local.describe(build()).fingerprint == local.describe(build(index=False)).fingerprint


@pytest.mark.parametrize("on_error", ["error", "skip"])
def test_shuffled_state_migrates_to_added_file(local, tmp_path, on_error):
    directory = write_files(tmp_path, format_lines(range(10)) + "{\n" * (on_error == "skip"))
    dataset = fl.read_jsonl(directory, on_error=on_error).shuffle()
    stream = local.stream(local.create("ds", dataset).name)
    first_rows = [next(stream) for _ in range(4)]
    (directory / "added").write_text(format_lines(range(10, 15)))
    local.create("ds", dataset, replace=True)

    later_rows = local.stream("ds", state=local.migrate_state("ds", stream.state_dict()))

    assert sorted(get_column([*first_rows, *later_rows], "id")) == list(range(15))


def test_options_do_not_share_cached_index(local, tmp_path):
    directory = write_files(tmp_path, "a\n\nb\n")
    names = [local.describe(fl.read_text(directory, skip_blank=skips, index=True)).name for skips in (False, True)]
    assert [get_column(local.stream(name), "text") for name in names] == [["a", "", "b"], ["a", "b"]]


@pytest.mark.parametrize(
    "build",
    [
        lambda path: fl.read_text(path, index=False),
        lambda path: fl.read_text(path).filter("text != ''"),
        lambda path: fl.read_text(path).split(HALVES, by="position")["train"],
    ],
)
def test_shuffle_of_other_sequential_input_is_rejected(local, tmp_path, build):
    with pytest.raises(fl.InvalidArgumentError, match="cannot be shuffled globally"):
        local.describe(build(write_files(tmp_path, "a\nb\n")).shuffle())


@pytest.mark.parametrize(
    ("texts", "options", "reason"),
    [(["a\n", gzip.compress(b"b\n")], {}, "part1 is compressed"), (["a\n"], {"encoding": "cp1252"}, "'cp1252'")],
)
def test_files_without_byte_offsets_are_rejected_with_remedy(local, tmp_path, texts, options, reason):
    directory = write_files(tmp_path, *texts)
    with pytest.raises(fl.InvalidArgumentError, match=rf"a global shuffle .*{reason}.*cache\(\) before the shuffle"):
        local.describe(fl.read_text(directory, **options).shuffle())
    with pytest.raises(fl.InvalidArgumentError, match=rf"index is true.*{reason}.*cache\(\)"):
        local.describe(fl.read_text(directory, index=True, **options))
    assert len(local.read(fl.read_text(directory, **options).cache().shuffle())) == len(texts)


def test_corrupt_record_is_reported_with_its_line(local, tmp_path):
    directory = write_files(tmp_path, b"a\n" * 5, b"a\n" * 30 + b"\xc3\xff\n" + b"b\n")
    with pytest.raises(fl.DataLossError, match="part1, line 31, offset 60"):
        local.read(fl.read_text(directory).shuffle())


def test_too_many_corrupt_records_fail_creation(local, tmp_path):
    directory = write_files(tmp_path, format_lines(range(4)) + "{\n" * 20)
    with pytest.raises(fl.DataLossError, match=r"dropped 20 of 24 rows.*part0, at offset"):
        local.describe(fl.read_jsonl(directory, on_error="skip").shuffle())


def test_rewritten_file_is_rejected(local, tmp_path):
    directory = write_files(tmp_path, "a\nb\nc\n")
    local.create("ds", fl.read_text(directory).shuffle())
    (directory / "part0").write_text("abc\nd\n")
    with pytest.raises(fl.FailedPreconditionError, match="part0"):
        list(local.stream("ds"))


def test_objects_in_bucket_are_shuffled(tmp_path, s3, bucket):
    for index in range(3):
        s3.put(f"{bucket}/lines/{index}.jsonl", format_lines(range(10 * index, 10 * index + 10)).encode())
    server = InProcessServer(tmp_path, data_root=[bucket])
    assert get_column(server.read(fl.read_jsonl("lines").shuffle(seed=3)), "id") == get_shuffled(server, range(30))
