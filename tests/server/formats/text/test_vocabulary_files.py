"""A vocabulary file must have one entry on each line."""

import gzip
import json

import pandas as pd
import pytest

import feedline as fl
from support.values import get_column

IDS = {"cat": 0, "dog": 1}
FRAME = pd.DataFrame({"token": [*IDS], "id": [*IDS.values()]})


def look_up_words(local, path, data, words):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    (path.parent / "words").write_text("\n".join(words))
    return get_column(local.read(fl.read_text("words").vocabulary("text", path)), "text")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("vocab.json", json.dumps(IDS), "is JSON"),
        ("vocab", json.dumps([*IDS], indent=1), "is JSON"),
        ("vocab", FRAME.to_json(orient="records", lines=True), "is JSON"),
        ("vocab.csv", FRAME[["token"]].to_csv(index=False), "is a table"),
        ("vocab.txt", FRAME.to_csv(index=False), "has a comma"),
        ("spm.vocab", "cat\t0\ndog\t-1.5\n", "has a tab"),
        ("dict.txt", "cat 120\ndog 7\n", "a count"),
        ("vocab.txt", "cat \ndog\n", "trailing whitespace after the entry 'cat'"),
        ("vocab.txt", "cat\ndog\n\n\n", "several blank lines"),
        ("vocab.txt", "café\ndog\n".encode("cp1252"), "not UTF-8"),
        ("vocab.txt", "cat\ndog\n".encode("utf-16"), "UTF-16"),
        ("vocab.txt.gz", gzip.compress(b"cat\ndog\n", mtime=0), "compressed"),
    ],
)
def test_other_formats_are_rejected(local, tmp_path, name, data, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        look_up_words(local, tmp_path / name, data, IDS)


@pytest.mark.parametrize(
    "entries",
    [["[PAD]", "{", ",", "1,000", "}", " the", "a", "a "], ["Paris, France", "Oslo, Norway"], ["class 1", "class 2"]],
)
def test_entries_may_contain_punctuation(local, tmp_path, entries):
    assert look_up_words(local, tmp_path / "vocab.txt", "\n".join(entries), entries) == [*range(len(entries))]
