"""The CSV tokenizer must find the same fields as Arrow's reader."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from feedline.errors import DataLossError
from feedline_server.formats.csv.fields import Dialect
from feedline_server.formats.text.converter import RowMajorFields
from feedline_server.formats.text.field_buffers import FieldGroup

DIALECTS = [Dialect(",", '"', ""), Dialect("\t", "", ""), Dialect(";", "'", "\\"), Dialect("|", "", "\\")]
NULLS = ["", "NA", "a" * 70]


def generate_field(generator, dialect):
    delimiter, quote, escape = dialect
    plain = ["a", "é", " ", "NA", "7", "a" * 35, "\ufeff", *({'"', "'", "\\", ","} - {*dialect})]
    if escape:
        plain += [escape + character for character in (*dialect, "\n", "\r", "N") if character]
    if quote and generator.random() < 0.3:
        inside = [*plain, delimiter, "\n", "\r\n", 2 * quote]
        return quote + "".join(generator.choices(inside, k=generator.randrange(6))) + quote
    text = "".join(generator.choices(sorted(plain), k=generator.randrange(4)))
    return text + quote if text and generator.random() < 0.1 else text


def read_with_arrow(data, dialect, width):
    names = [*map(str, range(width))]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(b"\n" + data),
        pyarrow.csv.ReadOptions(column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=dialect.quote or False,
            escape_char=dialect.escape or False,
            newlines_in_values=True,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=NULLS,
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return [column.to_pylist() for column in table.columns]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("seed", range(25))
def test_fields_equal_those_of_arrow(dialect, seed):
    generator = random.Random(seed)
    width, terminator = generator.choice([1, 2, 5, 90]), generator.choice(["\n", "\r\n", "\r"])
    rows = [[generate_field(generator, dialect) for _ in range(width)] for _ in range(generator.randrange(1, 40))]
    for row in rows:
        row[generator.randrange(width)] = "x"  # Otherwise the row might be blank.
    data = (terminator.join(map(dialect.delimiter.join, rows)) + generator.choice(["", terminator])).encode()
    expected, array = read_with_arrow(data, dialect, width), np.frombuffer(data, np.uint8)
    records, selected = dialect.split_records(array, True), generator.sample(range(width), generator.randint(1, width))

    groups = [FieldGroup(sorted(selected[first::3]), len(NULLS)) for first in range(min(3, len(selected)))]
    columns = {}
    for group, fields in zip(
        groups, dialect.tokenize_records(array, records.starts, records.stops, width, groups, NULLS), strict=True
    ):
        fields.validate(full=True)
        columns |= RowMajorFields(group.column_indices, fields).split_columns()
    assert {index: fields.to_pylist() for index, fields in columns.items()} == {
        index: expected[index] for index in selected
    }
    last_row = dialect.parse_row(array[records.starts[-1] : records.stops[-1]])
    assert [None if column[-1] is None else field for field, column in zip(last_row, expected, strict=True)] == [
        column[-1] for column in expected
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"1,2\n1,2,3\n1,2\n", "has 3 fields"),
        (b"1,2\n1\n", "has 1 fields"),
        (b'1,"2"x\n', "text follows a closing quote"),
        (b"1,\xc3\n1,\xa9\n", "not UTF-8"),
    ],
)
def test_malformed_record_error_names_the_cause(data, message):
    array = np.frombuffer(data, np.uint8)
    records = DIALECTS[0].split_records(array, True)
    with pytest.raises(DataLossError, match=message):
        DIALECTS[0].tokenize_records(array, records.starts, records.stops, 2, [FieldGroup([0, 1], 0)], [])
