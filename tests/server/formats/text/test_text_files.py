"""CSV, JSON Lines and text files, in the variants that common tools write."""

import codecs
import gzip
import json
import logging
import math

import pyarrow as pa
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.servers import require_shared_path
from support.text_files import create_file_reader
from support.values import get_column

CLEAN = "id,name,score\n1,ann,0.5\n2,bo,1.5\n3,cy,2.5\n"
ROWS = [{"id": n + 1, "name": name, "score": n + 0.5} for n, name in enumerate(["ann", "bo", "cy"])]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(local, tmp_path):
    return create_file_reader(local, tmp_path)


TEXT_VARIANTS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "mixed ends": lambda text: text.replace("\n", "\r\n", 2),
    "no final newline": str.rstrip,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n \n"),
    "gzip": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}
CSV_VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "spaces after commas": lambda text: text.replace(",", ", "),
    "tabs": lambda text: text.replace(",", "\t"),
    "title": lambda text: "Scores of 2024\n\n" + text,
    "title with a comma": lambda text: "Scores, 2024\n" + text.replace(",", ";").replace("\n", ";\n"),
    "padded title": lambda text: "Scores,,\n,,\n" + text + ",,\n",
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "all quoted": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.split()),
    "trailing delimiters": lambda text: text.replace("\n", ",\n"),
}


@pytest.mark.parametrize("variant", [*TEXT_VARIANTS, *CSV_VARIANTS])
def test_csv_variant_reads_like_the_clean_file(read, variant):
    text = (TEXT_VARIANTS | CSV_VARIANTS)[variant](CLEAN)
    assert read(fl.read_csv, text) == ROWS
    assert read(fl.read_csv, "", CLEAN, "", text, "id,name,score") == ROWS * 2


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_json_lines_variant_reads_like_the_clean_file(read, variant):
    assert read(fl.read_jsonl, "", TEXT_VARIANTS[variant](LINES), LINES) == ROWS * 2


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variant_reads_like_the_clean_file(read, variant):
    lines = read(fl.read_text, "", TEXT_VARIANTS[variant](CLEAN), skip_blank=variant == "blank rows")
    assert get_column(lines, "text") == CLEAN.split()


def test_text_keeps_blank_lines_and_takes_a_type_and_an_encoding(read):
    assert get_column(read(fl.read_text, "a\rb\n\n c \n"), "text") == ["a\rb", "", " c "]
    assert get_column(read(fl.read_text, "1\n22\n", schema={"text": int}), "text") == [1, 22]
    assert get_column(read(fl.read_text, b"\xe9\n", schema={"text": bytes}), "text") == [b"\xe9"]
    assert get_column(read(fl.read_text, b"\xe9\n", encoding="cp1252"), "text") == ["é"]
    assert read(fl.read_csv, CLEAN.encode("utf-16"), encoding="utf-16") == ROWS
    with pytest.raises(fl.InvalidArgumentError, match="encoding='utf-16'"):
        read(fl.read_csv, codecs.BOM_UTF16_LE + CLEAN.encode("utf-16-le"))
    with pytest.raises(fl.DataLossError, match=r"part0, line 2, offset 2: .*encoding="):
        read(fl.read_text, b"a\n\xe9\n")


@pytest.mark.parametrize("name", ["comma_in_quotes", "empty", "escaped_quotes", "newlines", "simple_crlf", "utf8"])
def test_public_csv_files(read, name):
    expected = json.loads(require_shared_path(f"formats/csv/{name}.expected.json").read_text())
    text = require_shared_path(f"formats/csv/{name}.csv").read_bytes()
    assert read(fl.read_csv, text, schema=dict.fromkeys(expected[0], "string")) == expected


def test_quoted_line_break_may_be_at_any_block_boundary(read, tmp_path):
    texts = [f'{"x" * n}\r\n"{n}",\n' for n in range(60)]
    data = "n,text\r\n" + "".join(f'{n},"{text.replace(chr(34), chr(34) * 2)}"\r\n' for n, text in enumerate(texts))
    for size in (1, 23, 24, 25, 100, 513):
        assert get_column(read(fl.read_csv, data, server=InProcessServer(tmp_path, block_bytes=size)), "text") == texts


def test_columns_are_matched_by_name(read):
    assert read(fl.read_csv, CLEAN, "score;id;name\n0.5;1;ann\n") == ROWS + ROWS[:1]
    assert read(fl.read_csv, CLEAN, "x,id\n0,4\n", columns=["id"]) == [{"id": n} for n in (1, 2, 3, 4)]
    with pytest.raises(fl.InvalidArgumentError, match="part1 has no columns named 'score'"):
        read(fl.read_csv, CLEAN, "id,name\n1,a\n")
    with pytest.raises(fl.InvalidArgumentError, match="part1 has a column 'x'"):
        read(fl.read_csv, "id\n1\n", "id,x\n1,a\n")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (["7", "007"], ["7", "007"]),
        (["1.5", "-01"], ["1.5", "-01"]),
        (["1", "0x10"], ["1", "0x10"]),
        (["1", "+4930"], ["1", "+4930"]),
        (["9007199254740993", "", "NA"], [2**53 + 1, -1, -1]),
        (["9007199254740993", "0.5"], ["9007199254740993", "0.5"]),
        (["1", str(2**64 - 1)], [1, 2**64 - 1]),
        (["1", str(2**64 + 1)], ["1", str(2**64 + 1)]),
        (["1", " 2", "1e3"], [1.0, 2.0, 1000.0]),
        (["True", "FALSE"], [True, False]),
        (["NA", "US", "", '""'], ["NA", "US", None, ""]),
        (["01/02/2024", "2024-01-02"], ["01/02/2024", "2024-01-02"]),
    ],
)
@pytest.mark.parametrize("one_file", [True, False])
def test_inferred_type_is_lossless(read, fields, expected, one_file):
    rows = [f"x,{field}\n" for field in fields]
    texts = ["a,b\n" + body for body in (["".join(rows)] if one_file else rows)]
    result = get_column(read(fl.read_csv, *texts, fill_null=-1 if -1 in expected else None), "b")
    assert [(type(value), value) for value in result] == [(type(value), value) for value in expected]


@pytest.mark.parametrize("reader", [fl.read_csv, fl.read_jsonl])
def test_late_value_is_inferred_or_reported(reader, local, tmp_path):
    pad, count = "p" * 1000, 5000
    if reader is fl.read_csv:
        text = "a,b,pad\n" + f"1,,{pad}\n" * count + "0.5,7,p\n"
    else:
        text = "\n" + f'{{"a": 1, "b": null, "pad": "{pad}"}}\n' * count + '{"a": 0.5, "b": 7}\n'
    (tmp_path / "long").write_text(text)
    assert local.read(reader("long", ["a", "b"], fill_null=0).skip(count)) == [{"a": 0.5, "b": 7}]
    small_sample_server = InProcessServer(tmp_path, max_inference_bytes=10_000)
    with pytest.raises(fl.InvalidArgumentError, match=rf"long, line {count + 2}, .*column 'a' .*0\.5.*schema="):
        small_sample_server.read(reader("long", ["a"]))
    assert small_sample_server.read(reader("long", ["a"], schema={"a": "float32"}).skip(count)) == [{"a": 0.5}]


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("a,b\n1,2\n3\n4,5\n", fl.DataLossError, "line 3, offset 8: the row has 1 fields"),
        ("a,b\n1,2\n3,4\n4,5,6\n", fl.DataLossError, "line 4, offset 12: the row has 3 fields"),
        ("a,b\nx,y,z\nu,v,w\n", fl.DataLossError, "line 2, offset 4: the row has 3 fields"),
        ('a,b\n1,"x\n2,z\n', fl.DataLossError, "line 2, offset 4: a quote is never closed"),
        ('a,b\n"x\\"y",2\n', fl.DataLossError, "line 2, .*escape="),
        ("1,2\n3,4\n", fl.InvalidArgumentError, "header=False"),
        ("a,a\n1,2\n", fl.InvalidArgumentError, "2 columns named 'a'"),
        ("a,b\n1,\n2,3\n", fl.InvalidArgumentError, "line 2, .*column 'b'.*fill_null="),
        ("a;b\n1;2,5\n3;4\n", fl.InvalidArgumentError, "'b' .*'2,5'.*decimal=','"),
        ("a,b\n1,(2.5)\n3,4\n", fl.InvalidArgumentError, r"'b' .*'\(2.5\)'.*schema="),
        ("", fl.InvalidArgumentError, "is empty"),
    ],
)
def test_invalid_csv_error_names_the_cause(read, text, error, message):
    with pytest.raises(error, match=message):
        read(fl.read_csv, text)


def test_csv_options(read):
    assert read(fl.read_csv, "1,2\n", "3,4", header=False) == [{"column0": n, "column1": n + 1} for n in (1, 3)]
    assert read(fl.read_csv, "1,2\n3,4\n", header=True) == [{"1": 3, "2": 4}]
    assert read(fl.read_csv, "a,b,c\n\n" + CLEAN, skip_rows=2) == ROWS
    assert read(fl.read_csv, 'a,b\n"x\\"y",2\n', escape="\\") == [{"a": 'x"y', "b": 2}]
    assert read(fl.read_csv, 'a\tb\n"x" y\t"\n', quote="") == [{"a": '"x" y', "b": '"'}]
    assert read(fl.read_csv, "a;b\n1,5;2,5\n3,5;4\n", decimal=",") == [{"a": 1.5, "b": 2.5}, {"a": 3.5, "b": 4}]
    assert read(fl.read_csv, "a:b\n?:?\nx:1\n", delimiter=":", null_values="?", fill_null=0)[0] == {"a": None, "b": 0}
    dates = read(fl.read_csv, "d,t\n1970-01-03,1970-01-01T00:00:01Z\n", schema={"d": "date32", "t": "timestamp[ms]"})
    assert dates == [{"d": 2, "t": 1000}]
    for options in ({"delimiter": "ab"}, {"schema": {"id": "int"}}, {"schema": {"x": "int8"}}, {"encoding": "hex"}):
        with pytest.raises(fl.InvalidArgumentError, match=r"'(ab|int|x|hex)'"):
            read(fl.read_csv, CLEAN, **options)


@pytest.mark.parametrize("row", ["1,-1\n", '"1","-1"\n', "1, -1\n", "1,  -1\n", "1,-1 \n"])
@pytest.mark.parametrize("other", ["", "2,3 \n"])
@pytest.mark.parametrize("header", ["a,b\n", "a, b\n"])
def test_numeric_null_marker_applies_with_any_spacing_or_quoting(read, header, row, other):
    rows = read(fl.read_csv, header + "4,5\n" + row + other, null_values="-1", fill_null=0)
    assert rows[:2] == [{"a": 4, "b": 5}, {"a": 1, "b": 0}]


def test_null_strings_are_recognized_after_a_space(read):
    text = "age,work,land\n39,?,Cuba\n50,State,?\n"
    assert read(fl.read_csv, text.replace(",", ", "), null_values="?") == read(fl.read_csv, text, null_values="?")
    assert get_column(read(fl.read_csv, "age, work, land\n39, , Cuba\n50, State, Peru\n"), "work") == [None, "State"]


def test_json_values_are_lossless(read):
    rows = [
        {"id": 2**53 + 1, "hash": 2**64 - 1, "day": "2024-01-02", "mixed": 1, "user": {"tags": ["a"], "age": 1}},
        {"id": None, "hash": 1, "day": "007", "mixed": "x", "items": [{"n": 1}, {"n": 2.5}]},
    ]
    text = "\n".join(map(json.dumps, rows))
    result = read(fl.read_jsonl, text, fill_null=0)
    assert {name: get_column(result, name) for name in result[0]} == {
        "id": [2**53 + 1, 0],
        "hash": [2**64 - 1, 1],
        "day": ["2024-01-02", "007"],
        "mixed": ["1", "x"],
        "user.tags": [["a"], []],
        "user.age": [1, 0],
        "items.n": [[], [1, 2.5]],
    }
    assert read(fl.read_jsonl, text, columns=["user"], fill_null=0)[0] == {"user.tags": ["a"], "user.age": 1}
    declared = {"user": "string", "new.list": "int8[]"}
    assert read(fl.read_jsonl, text, columns=[*declared], schema=declared)[0] == {
        "user": '{"tags": ["a"], "age": 1}',
        "new.list": [],
    }
    assert math.isnan(read(fl.read_jsonl, '{"a": NaN}\n{"a": 1}')[0]["a"])


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ('{"a": 1}\n{"a": \n', fl.DataLossError, "line 2, offset 9: the line is not valid JSON"),
        ('{"a": 1}{"a": 2}\n', fl.DataLossError, "line 1, offset 0: the line is not valid JSON"),
        ('{"a": 1}\nnull\n', fl.InvalidArgumentError, "line 2, .*unsupported.*one object"),
        ('{"a": 0.5}\n{"a": 9007199254740993}', fl.InvalidArgumentError, "line 2, .*'a'.*9007199254740993.*schema="),
    ],
)
def test_invalid_json_error_names_the_cause(read, text, error, message):
    with pytest.raises(error, match=message):
        read(fl.read_jsonl, text)


def test_field_outside_the_inference_sample_is_reported(read, tmp_path):
    with pytest.raises(fl.InvalidArgumentError, match=r"part1, line 1, .*column 'b'.*schema="):
        read(fl.read_jsonl, '{"a": 1}\n', '{"a": 1, "b": 2}\n', server=InProcessServer(tmp_path, max_inference_bytes=9))


def test_skip_drops_corrupt_rows_but_not_type_mismatches(read, caplog):
    with caplog.at_level(logging.WARNING):
        assert read(fl.read_csv, CLEAN + "4\n", CLEAN + '5,"x', on_error="skip") == ROWS * 2
    assert "offset 42: the row has 1 fields" in caplog.text
    assert "skipped at least 2 " in caplog.text
    with pytest.raises(fl.InvalidArgumentError, match="does not fit"):
        read(fl.read_csv, CLEAN, schema={"name": "int64"}, on_error="skip")


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_truncated_stream_is_corrupt_and_skip_keeps_complete_lines(read, tmp_path, codec):
    lines = [str(n * 7919 % 100_003) for n in range(60_000)]
    data = pa.compress("\n".join(lines).encode(), codec, asbytes=True)[:-2000]
    with pytest.raises(fl.DataLossError, match=rf"part0, line \d+, offset [\d,]+ of its decoded bytes: its {codec}"):
        read(fl.read_text, data)
    options = {"on_error": "skip", "max_error_rate": 0.5}
    kept = get_column(read(fl.read_text, data, "end", **options), "text")
    assert len(kept) > 40_000
    assert kept == [*lines[: len(kept) - 1], "end"]
    other = read(fl.read_text, data, "end", server=InProcessServer(tmp_path, block_bytes=9999), **options)
    assert get_column(other, "text") == kept


def test_line_past_the_limit_is_rejected_even_when_skipping(read, tmp_path):
    server = InProcessServer(tmp_path, max_element_bytes=1000, block_bytes=100)
    with pytest.raises(fl.ResourceExhaustedError, match="--max-element-bytes"):
        read(fl.read_text, gzip.compress(bytes(10**7)), on_error="skip", server=server)
