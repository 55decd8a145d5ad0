"""The JSON fast path must return what the parser does, and must decline any line that it cannot verify."""

import json
import random

import pytest

import feedline as fl
from feedline_server.formats.json.fast_path import FastPathDecoder

SCHEMA = {"id": "int64", "x": "float64", "m.ok": "bool", "m.name": "string", "small": "uint8"}
REGULAR_VALUES = {
    "id": ["0", "-0", "7", "-9223372036854775808", "null"],
    "x": ["0.1", "-0.0", "1e3", "2E-7", "1.5e+300", "3", "null", "0." + "1" * 40],
    "ok": ["true", "false", "null"],
    "name": ['""', '"a"', '"é, }"', '"null"', '"' + "long: " * 30 + '"', "null"],
    "small": ["0", "255"],
}
IRREGULAR_VALUES = [
    *("007", "-", "+1", ".5", "5.", "1.e3", "1e", "1e+", "0x1f", "1.5", "256", "1" * 70, "1e999", "--1", "1 ", ""),
    *("NaN", "nan", "Infinity", "nul", "nulll", "True", "tru", "falsey", "true", "1", '"1"', "[1]", "{}", '{"a":1}'),
    *('"a\\nb"', '"a\\"b"', '"a\tb"', '"open', '"\udcff"', "'a'", '1,"id":2', '1,"other":2', "1}\n{"),
]


def generate_line(generator, comma, colon, irregular_value=None):
    values = {name: generator.choice(choices) for name, choices in REGULAR_VALUES.items()}
    if irregular_value is not None:
        values[generator.choice([*values])] = irregular_value
    text = '{"id":%(id)s,"x":%(x)s,"m":{"ok":%(ok)s,"name":%(name)s},"small":%(small)s}'
    return text.replace(",", comma).replace('":', '"' + colon) % values


@pytest.fixture
def read_both_ways(local, tmp_path, monkeypatch):
    """Returns the outcomes with and without the fast path, and whether the fast path decoded any block."""

    def read_outcome(path, options):
        try:
            return repr(local.read(fl.read_jsonl(path, **options)))
        except fl.FeedlineError as error:
            return repr(error)

    def read_both_ways(text, **options):
        path, blocks, decode = tmp_path / "rows.jsonl", [], FastPathDecoder.decode
        path.write_bytes(text.encode(errors="surrogateescape"))
        with monkeypatch.context() as patch:
            patch.setattr(
                FastPathDecoder, "decode", lambda *arguments: blocks.append(block := decode(*arguments)) or block
            )
            fast_outcome = read_outcome(path, options)
            patch.setattr(FastPathDecoder, "decode", lambda *arguments: None)
            return fast_outcome, read_outcome(path, options), any(block is not None for block in blocks)

    return read_both_ways


@pytest.mark.parametrize("seed", range(12))
def test_uniform_lines_take_the_fast_path_and_match_the_parser(read_both_ways, seed):
    generator = random.Random(seed)
    style, terminator = generator.choice([(",", ":"), (", ", ": "), (" ,\t", " : ")]), generator.choice(["\n", " \r\n"])
    text = terminator.join(
        generate_line(generator, *style) for _ in range(generator.randrange(1, 60))
    ) + generator.choice(["", terminator])
    columns = generator.sample([*SCHEMA], generator.randint(1, 5)) if seed % 2 else None
    fast, parsed, used_fast_path = read_both_ways(text, schema=SCHEMA, columns=columns, fill_null=0)
    assert used_fast_path
    assert fast == parsed
    assert fast.startswith("[{")


@pytest.mark.parametrize("irregular_value", IRREGULAR_VALUES)
def test_irregular_value_matches_the_parser(read_both_ways, irregular_value):
    generator = random.Random(irregular_value.encode(errors="replace"))
    for _ in range(2):
        lines = [generate_line(generator, ",", ":") for _ in range(3)]
        lines[generator.randrange(3)] = generate_line(generator, ",", ":", irregular_value)
        columns, fill = generator.choice([None, ["x", "m.ok"]]), generator.choice([0, 0, None])
        fast, parsed, _ = read_both_ways(
            "\n".join(lines), schema=SCHEMA, columns=columns, fill_null=fill, on_error="skip"
        )
        assert fast == parsed


@pytest.mark.parametrize(
    "first_line",
    ['{"a":1,"b":2,"a":3}', '{"a":{},"b":2}', '{"b":2,"a":1}', '{"b":2}', '{"a":1,"b":2} 3', '{"a":1,"b":2}{}'],
)
def test_irregular_first_line_matches_the_parser(read_both_ways, first_line):
    for second_line in (first_line, json.dumps({"a": 5, "b": 6}, separators=(",", ":"))):
        fast, parsed, _ = read_both_ways(
            f"{first_line}\n{second_line}\n", schema={"a": "int64", "b": "int64"}, fill_null=0
        )
        assert fast == parsed
