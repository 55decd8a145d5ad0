"""Leaving conforming samples out of inference changes neither the pins nor the errors."""

import pytest

import feedline as fl
from feedline_server.formats.json import format as json_format
from feedline_server.formats.json.conformance import conforms_to_structure
from support.text_files import write_files

VALUES = [
    *(b"null", b"true", b"1", b"-1", b"-0", b"1.0", b"1e2", b"1e400", b"NaN", b"-Infinity", b"01"),
    *(b"9223372036854775807", b"9223372036854775808", b"18446744073709551616", b"-9223372036854775809"),
    *(b'"a"', b'"1"', b'"\\u0000"', b'"\\ud83d"', b'"\\udc00"', b'"\\ud83d\\ude00"', b'"\xff"', b'"\t"'),
    *(b"[]", b"[null]", b"[1]", b"[1.5]", b"[NaN]", b"[[1]]", b"[{}]", b'[{"b": 1}]'),
    *(b"{}", b'{"b": null}', b'{"b": 1}', b'{"b": {}}', b'{"B": 1}', b'{"b": 1, "b": "x"}', b'1, "c": 2'),
]
KNOWN_VALUES = [b"null", b"1", b"1.5", b"9223372036854775808", b'"a"', b"[]", b"[1.5]", b'[{"b": 1}]', b'{"b": 1}']


def infer_pins(server, directory):
    try:
        return dict(server.build_plan(fl.read_jsonl(directory, fill_null=0)).pins[0].inferred)
    except fl.FeedlineError as error:
        return str(error)


@pytest.mark.parametrize("known_value", KNOWN_VALUES)
def test_conforming_value_leaves_pins_unchanged(local, tmp_path, monkeypatch, known_value):
    known_line, verdicts = b'{"a": %s}\n' % known_value, []
    expected = infer_pins(local, write_files(tmp_path, known_line))

    def record_verdict(*arguments):
        verdicts.append(conforms_to_structure(*arguments))
        return False

    monkeypatch.setattr(json_format, "conforms_to_structure", record_verdict)
    conforming_count = 0
    for value in VALUES:
        verdicts.clear()
        pins = infer_pins(local, write_files(tmp_path, known_line, b'{"a": %s}\n' % value))
        if any(verdicts):
            conforming_count += 1
            assert pins == expected, value
    assert conforming_count
