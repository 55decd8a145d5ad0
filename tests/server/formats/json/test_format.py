"""JSON as Python, pandas and chat exports write it."""

import gzip
import json
import math

import pandas as pd
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.text_files import assert_resumes_everywhere, create_file_reader, write_files
from support.values import get_column

ROWS = [{"id": n, "text": text, "tags": ["]"] * n} for n, text in enumerate(['a "},{" b', "é\n\\", "[,", ""])]
DOCUMENTS = {
    "compact": json.dumps(ROWS, separators=(",", ":")),
    "indented": "\ufeff\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n") + "\n\n",
    "pandas": pd.DataFrame(ROWS).to_json(orient="records"),
    "one element a line": "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]",
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}
SKIP_ALL_ERRORS = {"on_error": "skip", "max_error_rate": 1.0}


def format_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def read(local, tmp_path):
    read_files = create_file_reader(local, tmp_path)
    return lambda *texts, **options: read_files(fl.read_jsonl, *texts, **options)


@pytest.mark.parametrize("style", DOCUMENTS)
@pytest.mark.parametrize("options", [{}, SKIP_ALL_ERRORS])
def test_document_yields_one_row_for_each_object(read, style, options):
    text = DOCUMENTS[style]
    assert read(text, "[]", text, gzip.compress(text.encode()), text, format_lines(ROWS), **options) == ROWS * 5


@pytest.mark.parametrize("style", DOCUMENTS)
@pytest.mark.parametrize("block_bytes", [1, 50, 1 << 20])
def test_document_resumes_at_every_row(tmp_path, style, block_bytes):
    dataset = fl.read_jsonl(write_files(tmp_path, DOCUMENTS[style]))
    assert_resumes_everywhere(InProcessServer(tmp_path, block_bytes=block_bytes), dataset, ROWS)


def test_array_is_streamed(read, tmp_path):
    server = InProcessServer(tmp_path, max_element_bytes=2000, block_bytes=500, max_inference_bytes=500)
    assert get_column(read(json.dumps([{"n": n} for n in range(3000)]), server=server), "n") == [*range(3000)]


@pytest.mark.parametrize("style", ["compact", "indented"])
def test_array_truncated_anywhere_is_corrupt(read, style):
    data = DOCUMENTS[style].encode().rstrip()
    for size in [*range(len(data) - 4, len(data)), data.index(b"},", 40) + 1, data.index(b"},", 40) + 2]:
        with pytest.raises(fl.DataLossError, match="ends in the middle"):
            read(data[:size])
    assert read(data[:-1], **SKIP_ALL_ERRORS) == ROWS[:-1]


@pytest.mark.parametrize(
    "text",
    ['{"a": 1}\n[1, 2]\n', '{"a": 1}\n"text"\n', "[1, 2]", "[\n1,\n2]", '[{"a": 1}]\n[{"a": 2}]\n', "a,b\n1,2\n"],
)
def test_valid_input_without_objects_is_never_skipped(read, text):
    with pytest.raises(fl.InvalidArgumentError, match="unsupported"):
        read('{"a": 0}\n', text, **SKIP_ALL_ERRORS)


@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize(("value", "missing"), [("a", None), (True, False), ([1, 2], []), ("NaN", None)])
def test_nan_is_missing_in_any_column(read, value, missing, one_file):
    lines = [format_lines([row]) for row in pd.DataFrame({"t": [value, math.nan]}).to_dict("records")]
    result = get_column(read(*(["".join(lines)] if one_file else lines), fill_null=0), "t")
    assert repr(result) == repr([value, missing])


def test_nan_among_numbers_stays_a_float(read):
    rows = read(format_lines([{"n": 1, "t": "a", "only": math.nan}] + [dict.fromkeys(["n", "t"], math.nan)] * 300))
    assert repr(rows[:2]) == "[{'n': 1.0, 't': 'a', 'only': nan}, {'n': nan, 't': None, 'only': nan}]"


@pytest.mark.parametrize("options", [{}, SKIP_ALL_ERRORS])
def test_unpaired_surrogate_becomes_the_replacement_character(read, options):
    text = format_lines({"t": value} for value in ["ok 😀", "cut \ud83d", "\ude00 \\ud83d"])
    assert get_column(read(text, **options), "t") == ["ok 😀", "cut \ufffd", "\ufffd \\ud83d"]


@pytest.mark.parametrize(
    ("value", "option", "expected"), [(math.nan, "nan_as_null", None), ("\ud83d", "replace_surrogates", "\ufffd")]
)
def test_value_that_the_fingerprint_does_not_cover_is_rejected(read, tmp_path, value, option, expected):
    files, server = ['{"t": "a"}\n', format_lines([{"t": value}])], InProcessServer(tmp_path, max_inference_bytes=5)
    with pytest.raises(fl.InvalidArgumentError, match=f"part1, line 1, .*{option}=True"):
        read(*files, server=server, **SKIP_ALL_ERRORS)
    assert get_column(read(*files, server=server, **{option: True}, **SKIP_ALL_ERRORS), "t") == ["a", expected]


ARGUMENTS = [{"city": "Oslo", "days": 2}, {"query": "é", "filters": {"limit": 3}}, {}]


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (
            lambda call: {"tool_calls": [{"function": {"name": "f", "arguments": call}}]},
            "tool_calls.function.arguments",
        ),
        (lambda call: {"content": [{"type": "tool_use", "name": "f", "input": call}]}, "content.input"),
        (lambda call: {"answers": [{"arguments": call}]}, "answers.arguments"),
    ],
)
def test_tool_arguments_stay_json(read, wrap, name):
    text = format_lines({"messages": [{"role": "assistant", **wrap(call)}]} for call in ARGUMENTS)
    rows = read(text, fill_null=0)
    assert [json.loads(row[f"messages.{name}"][0][0]) for row in rows] == ARGUMENTS
    assert rows[0]["messages.role"] == ["assistant"]
    assert not [column for column in rows[0] if column.startswith(f"messages.{name}.")]


@pytest.mark.parametrize("row_count", [40, 25_000])
def test_map_stays_json(local, tmp_path, row_count):
    rows = [{"id": n, "meta": {"lang": "en", "votes": {f"user{n}": n}}} for n in range(row_count)]
    result = local.read(fl.read_jsonl(write_files(tmp_path, format_lines(rows))).take(2))
    assert result[1] == {"id": 1, "meta.lang": "en", "meta.votes": '{"user1": 1}'}


def test_naming_a_field_expands_a_free_form_object(read):
    text = format_lines({"arguments": call} for call in ARGUMENTS)
    assert get_column(read(text, columns=["arguments.city"]), "arguments.city") == ["Oslo", None, None]


def test_records_keep_their_dotted_columns(read):
    wide = {f"f{n}": n for n in range(300)}
    rows = [
        {"wide": wide, "meta": {"a": 1}, "input": {"q": "x"}},
        {"wide": wide, "meta": {"b": 2}, "input": {"r": "y"}},
    ]
    result = read(format_lines(rows), fill_null=0)[1]
    assert (len(result), result["wide.f299"], result["meta.b"], result["input.r"]) == (304, 299, 2, "y")


def test_string_type_returns_the_json_of_an_object(read):
    rows = read(format_lines([{"x": {"a": [1]}, "list": [{"y": {"b": 2}}]}]), schema={"x": str, "list.y": str})
    assert rows == [{"x": '{"a": [1]}', "list.y": ['{"b": 2}']}]
