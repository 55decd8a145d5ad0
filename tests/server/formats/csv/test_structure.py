"""A CSV table is either read as its writer intended, or rejected with the options that read it."""

import gzip
import math
import re

import numpy as np
import pandas as pd
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.text_files import assert_resumes_everywhere, create_file_reader, write_files
from support.values import get_column

SALES = "region,units,price\nnorth,3,1.5\nsouth,4,2.5\neast,5,3.5\n"
SALES_ROWS = [
    {"region": "north", "units": 3, "price": 1.5},
    {"region": "south", "units": 4, "price": 2.5},
    {"region": "east", "units": 5, "price": 3.5},
]
STRAY_QUOTES = 'id,text\n1,plain\n2,"Opening line\n3,middle\n4,closing line"\n5,last\n'
SKIP_ALL_ERRORS = {"on_error": "skip", "max_error_rate": 1.0}


@pytest.fixture
def read(local, tmp_path):
    read_files = create_file_reader(local, tmp_path)
    return lambda *texts, **options: read_files(fl.read_csv, *texts, **options)


@pytest.mark.parametrize("values", [["Action|Drama", "Comedy|Romance", "Crime|Drama"], ["A", "B|C", "D|E|F", "G|H"]])
@pytest.mark.parametrize("options", [{}, {"header": True}])
def test_single_column_keeps_its_pipes(read, values, options):
    text = pd.DataFrame({"genres": values}).to_csv(index=False)
    assert read(text, text.replace("\n", "\r\n"), **options) == [{"genres": value} for value in values] * 2


@pytest.mark.parametrize("delimiter", ";\t,")
def test_title_above_text_is_ambiguous(read, delimiter):
    text = "tags\na,b\nc,d\ne,f\n".replace(",", delimiter)
    with pytest.raises(fl.InvalidArgumentError, match="skip_rows=1; if the file has one column") as error:
        read(text)
    unused = re.search(r"pass delimiter='(.+)'$", str(error.value))[1].replace("\\t", "\t")
    assert get_column(read(text, delimiter=unused), "tags") == text.splitlines()[1:]
    assert read(text, skip_rows=1) == [{"a": "c", "b": "d"}, {"a": "e", "b": "f"}]
    assert read(text.replace("\n", "\n\n", 1)) == read(text, skip_rows=1)


@pytest.mark.parametrize("delimiter", ",\t;|")
@pytest.mark.parametrize("title", ["Quarterly report\n", "Report\nfor May\n\n"])
def test_error_for_title_and_footer_names_the_options(read, delimiter, title):
    text = title + SALES.replace(",", delimiter) + "\nExported on Monday\n"
    skip_rows = title.count("\n")
    with pytest.raises(fl.InvalidArgumentError, match=f"skip_rows={skip_rows}, skip_footer=1"):
        read(text, **SKIP_ALL_ERRORS)
    assert read(text, delimiter=delimiter, skip_rows=skip_rows, skip_footer=1) == SALES_ROWS
    assert read(text, skip_footer=1) == SALES_ROWS


@pytest.mark.parametrize("footer", ["Total,12,7.5\n", "Grand total:,12,", "Exported on Monday,,\r\n\r\n"])
@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_footer_as_wide_as_the_table_is_rejected(read, footer, encode):
    data = encode((SALES + footer).encode())
    for files in ([data], [SALES, data]):
        with pytest.raises(fl.InvalidArgumentError, match=rf"part{len(files) - 1}: .*skip_footer=1"):
            read(*files)
    assert read(data, data, skip_footer=1) == SALES_ROWS * 2
    assert len(read(data, skip_footer=0, fill_null=0)) == 4


def test_footer_is_found_past_the_sample(read, tmp_path):
    with pytest.raises(fl.InvalidArgumentError, match="skip_footer=1"):
        read("id,n\n" + "1,2\n" * 50_000 + "Yhteensä,\n", server=InProcessServer(tmp_path, max_inference_bytes=100))


def test_margins_of_a_pivot_table_are_rejected(read):
    with pytest.raises(fl.InvalidArgumentError, match="skip_footer=1"):
        read(pd.crosstab(pd.Series([*"aab"], name="k"), pd.Series([*"xyx"]), margins=True).to_csv())


def test_category_named_total_is_data(read):
    assert get_column(read("kind,n\nmen,1\nTotal,2\nmen,3\nTotal,4\n"), "n") == [1, 2, 3, 4]


@pytest.mark.parametrize("block_bytes", [1, 20, 1 << 20])
def test_footer_is_dropped_at_any_block_size(tmp_path, block_bytes):
    dataset = fl.read_csv(write_files(tmp_path, SALES + 'Total,12,7.5\n\nA "note\n \n'), skip_footer=2)
    assert_resumes_everywhere(InProcessServer(tmp_path, block_bytes=block_bytes), dataset, SALES_ROWS)


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("region,units,price\n,pieces,EUR\n", ["region", "units.pieces", "price.EUR"]),
        ("Area,Sales,\nregion,units,price\n", ["Area.region", "Sales.units", "Sales.price"]),
        (",Sales,\nregion,units,price\n", ["region", "Sales.units", "Sales.price"]),
    ],
)
def test_two_row_header_requires_header_rows(read, header, names):
    text = header + SALES.split("\n", 1)[1]
    for options in ({}, {"header": True}):
        with pytest.raises(fl.InvalidArgumentError, match="header_rows=2"):
            read(text, **options)
    assert read(text, header_rows=2) == [dict(zip(names, row.values(), strict=True)) for row in SALES_ROWS]
    assert len(read(text, header_rows=1)) == 4


@pytest.mark.parametrize(("index_name", "row_count"), [(None, 2), ("id", 3)])
def test_pandas_multi_index_requires_header_rows(read, index_name, row_count):
    frame = pd.DataFrame([[1, 2], [3, 4]], columns=pd.MultiIndex.from_product([["a"], ["x", "y"]]))
    text = frame.rename_axis(index_name).to_csv()
    with pytest.raises(fl.InvalidArgumentError, match=f"header_rows={row_count}"):
        read(text)
    assert read(text, header_rows=row_count)[1] == {index_name or "column0": 1, "a.x": 3, "a.y": 4}


@pytest.mark.parametrize("delimiter", "\t|,")
@pytest.mark.parametrize("options", [{}, SKIP_ALL_ERRORS])
def test_quotes_that_enclose_whole_rows_are_ambiguous(read, delimiter, options):
    text = STRAY_QUOTES.replace(",", delimiter)
    with pytest.raises(fl.InvalidArgumentError, match="quote=''"):
        read(text, **options)
    assert get_column(read(text, quote=""), "id") == [1, 2, 3, 4, 5]
    assert get_column(read(text, quote='"'), "id") == [1, 2, 5]


@pytest.mark.parametrize("rows", ['2\t"a\n3\tb"\n', '2\t"Hi," she said\n', '2\t"open\n3\tb\n'])
def test_plain_quotes_late_in_a_tsv_file_are_never_skipped(read, rows):
    text = "id\ttext\n" + f"1\t{'x' * 99}\n" * 1000 + rows
    with pytest.raises(fl.InvalidArgumentError, match=r"line 1002, .*quote=''"):
        read(text, **SKIP_ALL_ERRORS)
    assert len(read(text, quote="")) == 1000 + rows.count("\n")


def test_quoted_and_unquoted_quotes_in_one_tsv_file_are_ambiguous(read):
    with pytest.raises(fl.InvalidArgumentError, match="quote=''"):
        read('id\ttext\n1\t"Hello"\n2\tshe said "no"\n')


def test_backslash_escapes_are_never_skipped(read):
    with pytest.raises(fl.InvalidArgumentError, match="escape="):
        read('a,b\n"x,\\"y",2\n', **SKIP_ALL_ERRORS)


@pytest.mark.parametrize("delimiter", ",\t;|")
def test_quoted_fields_from_pandas_need_no_option(read, delimiter):
    texts = ['say "x"', '"quoted"', "two\nlines", "one\nand, two", "a\tb|c;d", "end\n"]
    text = pd.DataFrame({"id": range(6), "text": texts}).to_csv(index=False, sep=delimiter)
    assert get_column(read(text), "text") == texts


@pytest.mark.parametrize("missing_index", [0, 1, 2])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("delimiter", ",\t")
def test_row_of_missing_values_is_never_dropped_silently(read, missing_index, header, delimiter):
    frame = pd.DataFrame({"a": [1.5, 2.5, 3.5], "b": [4.5, 5.5, 6.5]})
    frame.loc[missing_index] = np.nan
    text = frame.to_csv(index=False, header=header, sep=delimiter)
    with pytest.raises(fl.InvalidArgumentError, match=rf"line {missing_index + header + 1}, .*skip_blank=False"):
        read(text, header=header, **SKIP_ALL_ERRORS)
    np.testing.assert_array_equal([[*row.values()] for row in read(text, header=header, skip_blank=False)], frame)
    assert len(read(text, header=header, skip_blank=True)) == 2


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("block_bytes", [1, 2, 3, 1 << 20])
def test_blank_line_in_a_single_column_requires_skip_blank(read, tmp_path, line_end, block_bytes):
    polars = pytest.importorskip("polars")
    text = polars.DataFrame({"word": ["a", None, "bc", None]}).write_csv(line_terminator=line_end)
    server = InProcessServer(tmp_path, block_bytes=block_bytes)
    with pytest.raises(fl.InvalidArgumentError, match=r"line 3, .*skip_blank="):
        read(text, server=server)
    dataset = fl.read_csv(write_files(tmp_path, text), skip_blank=False)
    assert_resumes_everywhere(server, dataset, [{"word": word} for word in ("a", None, "bc", None)])


def test_unnamed_pandas_index_column_is_read(read):
    frame = pd.DataFrame({"text": ["good film", "bad film"], "label": ["pos", "neg"]})
    assert read(frame.to_csv())[1] == {"column0": 1, "text": "bad film", "label": "neg"}
    assert read(pd.DataFrame([[5, 6], [7, 8]]).to_csv())[1] == {"column0": 1, "0": 7, "1": 8}
    with pytest.raises(fl.InvalidArgumentError, match="header=False"):
        read(",0.5,a\n2,0.7,b\n")


def test_numbers_separated_by_spaces_are_not_one_column(read):
    text = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}).to_csv(index=False, sep=" ")
    with pytest.raises(fl.InvalidArgumentError, match="delimiter=' '"):
        read(text)
    assert read(text, delimiter=" ") == [{"a": 1, "b": 0.5}, {"a": 2, "b": 1.5}]


def test_detected_delimiter_cannot_be_the_escape(read):
    with pytest.raises(fl.InvalidArgumentError, match="detected delimiter"):
        read("word\na\n", escape=",")


def test_wider_file_without_a_header_is_rejected(read):
    with pytest.raises(fl.InvalidArgumentError, match="part1 has a column 'column2'"):
        read("1,2\n", "3,4,5\n", header=False)


@pytest.mark.parametrize(
    ("fields", "options", "expected"),
    [
        (["1,234", "12,345.5", "7"], {"thousands": ","}, [1234.0, 12345.5, 7.0]),
        (["1,234", " -12,34,567", "NA"], {"thousands": ",", "fill_null": 0}, [1234, -1234567, 0]),
        (["1.234", "1.234,5"], {"thousands": ".", "decimal": ","}, [1234.0, 1234.5]),
        (["1 234", "1\u202f234,5"], {"thousands": " ", "decimal": ","}, [1234.0, 1234.5]),
        (["1'234", "5"], {"thousands": "'", "schema": {"amount": "int16"}}, [1234, 5]),
        (["1,234", "a,b"], {"thousands": ","}, ["1,234", "a,b"]),
    ],
)
def test_thousands_separator_is_removed(read, fields, options, expected):
    rows = read(pd.DataFrame({"item": "x,y", "amount": fields}).to_csv(index=False), **options)
    assert [(type(value), value) for value in get_column(rows, "amount")] == [
        (type(value), value) for value in expected
    ]
    assert rows[0]["item"] == "x,y"


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "thousands="), ({"thousands": ","}, "'1,5'"), ({"thousands": "."}, "differ from decimal")],
)
def test_digits_that_are_not_grouped_are_rejected(read, options, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        read('item,amount\na,"1,5"\nb,"1,234"\n', **options)


@pytest.mark.parametrize("marker", ["None", "<NA>"])
def test_python_markers_among_numbers_are_missing(read, marker):
    rows = read(f"x,n,word\n1.5,1,a\n{marker},{marker},{marker}\n2.5,3,b\n", fill_null=-1)
    assert math.isnan(rows[1]["x"])
    assert (rows[0]["x"], get_column(rows, "n"), rows[1]["word"]) == (1.5, [1, -1, 3], marker)


def test_time_columns_carry_their_unit(local, tmp_path):
    schema = {"t": "timestamp[ms]", "d": "date32"}
    for reader, text in [
        (fl.read_csv, "t,d\n2024-01-01T10:00:00Z,2024-01-01\n2023-01-01T10:00:00Z,2023-01-01\n"),
        (fl.read_jsonl, '{"t": "2024-01-01T10:00:00Z", "d": "2024-01-01"}\n{"t": "2023-01-01", "d": "2023-01-01"}'),
    ]:
        dataset = reader(write_files(tmp_path, text), schema=schema)
        assert [column_type.unit for column_type in local.describe(dataset).schema.values()] == [
            "timestamp[ms]",
            "date32[day]",
        ]
        assert get_column(local.read(dataset.filter("t >= '2024-01-01'")), "d") == [19723]


def test_header_repeated_among_the_rows_is_rejected(local, tmp_path):
    (tmp_path / "joined.csv").write_text("id,name\n1,id\n2,b\n" * 2 + "3,c\n" * 20)
    with pytest.raises(fl.InvalidArgumentError, match="repeats the header"):
        local.describe(fl.read_csv("joined.csv"))
    assert len(local.read(fl.read_csv("joined.csv", schema={"id": "string", "name": "string"}))) == 25
