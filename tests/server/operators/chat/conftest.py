import itertools
import json

import pytest

import feedline as fl
from support.chat import decode_labels, write_tokenizer_directory
from support.in_process import InProcessServer


class ChatFixture:
    """One server and data root for all tests."""

    def __init__(self, directory):
        self.directory, self._indices = directory, itertools.count()
        self.server = InProcessServer(directory, threads=1)

    def make_path(self, suffix=""):
        return self.directory / f"file{next(self._indices)}{suffix}"

    def write_tokenizer(self, style="chatml", **options):
        return write_tokenizer_directory(self.make_path(), style, **options)

    def write_rows(self, *rows, **options):
        """A row that is a list is a conversation. Returns the Dataset that reads them."""
        lines = [json.dumps({"messages": row} if isinstance(row, list) else row) + "\n" for row in rows]
        (path := self.make_path(".jsonl")).write_text("".join(lines))
        return fl.read_jsonl(path, **options)

    def read_texts(self, dataset, tokenizer, *arguments, **options):
        """Returns the text of each conversation, with the loss in «»."""
        rows = self.server.read(dataset.tokenize_chat(tokenizer, *arguments, **options))
        return [decode_labels(tokenizer, row) for row in rows]


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    return ChatFixture(tmp_path_factory.mktemp("chat"))
