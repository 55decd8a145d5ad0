"""Coalescing many small files must change only the speed."""

import gzip
import random

import pytest

import feedline as fl
from feedline_server.formats.records import small_files
from support import writers
from support.in_process import InProcessServer
from support.values import to_python

TERMINATORS = ["\n", "\n", "\r\n", ""]


def encode_lines(generator, lines):
    return (generator.choice([""] * 30 + ["\ufeff"]) + "\n".join(lines) + generator.choice(TERMINATORS)).encode()


def generate_csv(generator, numbers):
    rare = generator.choice(['"x\ny"', "1.5", "", *["7"] * 30])
    rows = [("a", "b"), *((str(n), rare) for n in numbers)]
    step = generator.choice([1] * 40 + [-1])
    return encode_lines(generator, [",".join(row[::step]) for row in rows])


def generate_jsonl(generator, numbers):
    rare = ["{}", '{"c": "x"}', '{"d": [1]}', '{"c": 18446744073709551615}', *['{"c": 1}'] * 90]
    return encode_lines(
        generator, [f'{{"a": {n}, "b": {value}}}' for value in [generator.choice(rare)] for n in numbers]
    )


FORMATS = {
    "csv": (generate_csv, fl.read_csv),
    "jsonl": (generate_jsonl, lambda paths, **options: fl.read_jsonl(paths, fill_null=0, **options)),
    "txt": (lambda generator, numbers: encode_lines(generator, ["é" * (n % 3) for n in numbers]), fl.read_text),
    "tfrecord": (lambda _, numbers: writers.encode_tfrecord(b"%d" % n for n in numbers), fl.read_tfrecord),
    "tar": (lambda _, numbers: writers.encode_tar((f"{n}.x", b"%d" % n) for n in numbers), fl.read_webdataset),
}


@pytest.mark.parametrize("options", [{}, {"shuffle_parts": True, "interleave": 3}, {"on_error": "skip"}])
@pytest.mark.parametrize("format", FORMATS)
def test_coalescing_changes_neither_rows_nor_fingerprint(tmp_path, monkeypatch, format, options):
    (write, read), generator = FORMATS[format], random.Random(f"{format}{options}")
    for number in range(90):
        data = write(generator, range(10 * number, 10 * number + generator.choice([0, 1, 3, 4] if number else [3])))
        if "on_error" in options and number == 50:
            data += b"\n\xff"
        (tmp_path / f"{number:02}.{format}").write_bytes(gzip.compress(data) if number % 7 == 3 else data)
    dataset, coalesced, decode = read(f"*.{format}", **options), [], small_files._concat_and_decode
    monkeypatch.setattr(
        small_files, "_concat_and_decode", lambda *arguments: coalesced.append(result := decode(*arguments)) or result
    )
    local = InProcessServer(tmp_path)
    fingerprint, rows = local.create("ds", dataset).fingerprint, local.read(dataset)
    assert any(coalesced)
    stream = local.stream("ds")
    for position, _ in enumerate(stream, 1):
        if position % 37 == 0:
            assert [*map(to_python, local.stream("ds", state=stream.state_dict()))] == rows[position:]
    monkeypatch.setattr(small_files, "SMALL_FILE_BYTES", -1)
    assert (local.describe(dataset).fingerprint, local.read(dataset)) == (fingerprint, rows)


def test_error_among_small_files_names_its_file_and_line(local, tmp_path):
    for number in range(40):
        (tmp_path / f"{number:02}.txt").write_bytes(b"good\n" + (b"\xff\n" if number == 30 else b""))
    with pytest.raises(fl.DataLossError, match=r"30\.txt, line 2"):
        local.read(fl.read_text("*.txt"))
