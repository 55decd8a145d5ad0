"""feedline trace, progress and head --decode"""

import json

import pytest

import feedline as fl
from support.media import build_small_tokenizer


@pytest.fixture
def documents(server):
    build_small_tokenizer().save(str(server.directory / "tokenizer.json"))
    (server.directory / "texts.txt").write_text("a text\nab\ntext of é\n", "utf-8")
    return fl.read_text("texts.txt").tokenize("tokenizer.json")


def test_trace_and_progress_take_a_commit_or_a_state_file(client, server, documents, get_output):
    client.create("ds", documents.repeat().pack("tokens", 4))
    with client.stream("ds", consumer="job") as stream:
        next(stream), next(stream)
        stream.commit()
    path, source = f"{server.directory}/texts.txt", "node 0 (read_text)"
    assert get_output("trace", "ds", 0, "--consumer=job", "--json") == [
        {"source": source, "path": path, "row_index": row} for row in (1, 2)
    ]
    assert [line.split()[-2:] for line in get_output("trace", "ds", 2).splitlines()[1:]] == [[path, "1"], [path, "2"]]
    assert get_output("progress", "ds", "--state=-", "--json", stdin=json.dumps(stream.state_dict())) == {
        source: {"row_count": 4, "token_count": 8, "epoch": 1}
    }
    assert get_output("progress", "ds", "--consumer=job").split()[-5:] == ["4", "100.0%", "8", "100.0%", "1"]


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["progress", "ds"], "", "--consumer"),
        (["progress", "ds", "--state=-"], "{", "is not JSON"),
        (["progress", "ds", "--state=-"], "null", "must hold a state_dict()"),
        (["trace", "ds", 0, "--label=x"], "", "--consumer"),
        (["trace", "ds", 3], "", "there is no element 3"),
        (["head", "ds", "--decode=missing.json"], "", "needs a tokenizer.json on this machine"),
    ],
)
def test_invalid_arguments_are_reported(client, run_command, arguments, stdin, message):
    client.create("ds", fl.range(3))
    result = run_command(*arguments, stdin=stdin)
    assert result.exit_code != 0
    assert message in result.stderr


@pytest.mark.parametrize(
    "finish",
    [
        lambda rows: rows.pack("tokens", 7).batch(1),
        lambda rows: rows.pack("tokens", 7, segments="lengths").batch(1),
        lambda rows: rows.pack("tokens", 7, segments="cu_seqlens").batch(1),
        lambda rows: rows.batch(3, padding_free=True).rename({"input_ids": "tokens"}),
    ],
)
def test_head_decodes_each_document_without_padding(client, server, documents, get_output, finish):
    client.create("ds", finish(documents))
    assert get_output("head", "ds", "--decode", server.directory, "--column=tokens").splitlines() == [
        '0: tokens[0][0]: "a text"',
        '0: tokens[0][1]: "ab"',
        '0: tokens[0][2]: "text of é"',
    ]


def test_head_decodes_labels_and_padded_rows_but_not_class_labels(client, server, documents, get_output):
    arguments = "head", "ds", "--decode", server.directory / "tokenizer.json", "--json", "-n1"
    client.create("ds", documents.pack("tokens", 4, mode="best_fit", labels="tokens"))
    assert get_output(*arguments) == [{"tokens": ["a text"], "labels": ["[1 masked]text"]}]
    client.create("ds", documents.enumerate("label").batch(2, pad=0), replace=True)
    assert get_output(*arguments) == [{"tokens": [["a text"], ["ab"]], "tokens_length": [2, 1], "label": [0, 1]}]
