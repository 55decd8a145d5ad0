"""The client's handling of arguments, and the text form of column types."""

import pytest

import feedline as fl
from feedline._transport.credentials import read_tokens
from feedline.plugins import parse_types

DATASET = fl.range(100).shuffle().batch(4)


def test_peek_accepts_single_column_name_and_node_index(client):
    client.create("ds", DATASET)
    assert client.peek("ds", columns="value", node=0, limit=1) == [{"value": 0}]


def test_stream_rejects_dataset_object_as_name(client):
    for name in (DATASET, client.create("ds", DATASET)):
        with pytest.raises(fl.InvalidArgumentError, match=r"create\(name, ds\)"):
            client.stream(name)


def test_create_rejects_dict_of_split_parts(client):
    with pytest.raises(fl.InvalidArgumentError, match=r"as in parts\['train'\]"):
        client.create("parts", DATASET.split({"train": 0.5, "test": 0.5}))


def test_token_file_may_have_bom_and_crlf(tmp_path):
    (tmp_path / "tokens").write_bytes(f"# équipe\r\n{'a' * 16}\r\n{'b' * 16}".encode("utf-8-sig"))
    assert read_tokens(tmp_path / "tokens") == ["a" * 16, "b" * 16]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("string", "string"),
        ("string[]", "string"),
        ("int64 (timestamp[us])", "int64 (timestamp[us])"),
        ("int64[] (timestamp[us])", "int64 (timestamp[us])"),
        ("ragged int32[4,?]", "ragged int32[4,?]"),
        ("float32[unknown rank]", "float32[unknown rank]"),
    ],
)
def test_parsed_column_type_prints_scalar_without_brackets(text, expected):
    assert str(parse_types({"x": text})["x"]) == expected
