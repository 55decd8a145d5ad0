"""Finding, pinning and sandboxing a directory's template."""

import datetime
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import feedline as fl
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.operators.chat import protocol
from support.chat import read_template

MESSAGES = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
CHATML = read_template("chatml")


def update_config(directory, **values):
    path = directory / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def read_prefixes(chat, tokenizer, **options):
    """Returns what precedes the first turn, for a row without tools and for one with tools."""
    dataset = chat.write_rows(MESSAGES, {"messages": MESSAGES, "tools": [{"name": "f"}]})
    return [text.partition("|")[0] for text in chat.read_texts(dataset, tokenizer, **options)]


def create_named_template(name):
    return name + "|{{ tools }}" + CHATML


def test_template_sources_have_precedence_of_transformers(chat):
    tokenizer = chat.write_tokenizer(template=create_named_template("file"))
    entries = [{"name": name, "template": create_named_template(name)} for name in ("default", "tool_use", "rag")]
    update_config(tokenizer, chat_template=entries)
    assert read_prefixes(chat, tokenizer) == ["file", "file"]
    (other := chat.make_path(".jinja")).write_text(create_named_template("other"))
    assert read_prefixes(chat, tokenizer, template=other) == ["other", "other"]
    (tokenizer / "additional_chat_templates").mkdir()
    other.rename(additional := tokenizer / "additional_chat_templates" / "tool_use.jinja")
    assert read_prefixes(chat, tokenizer) == ["file", "other"]
    for path in (additional, tokenizer / "chat_template.jinja"):
        path.unlink()
    assert read_prefixes(chat, tokenizer) == ["default", "tool_use"]
    assert read_prefixes(chat, tokenizer, template="rag") == ["rag", "rag"]
    with pytest.raises(fl.InvalidArgumentError, match="no template named 'x'; give template= one of 'default'"):
        read_prefixes(chat, tokenizer, template="x")
    update_config(tokenizer, chat_template=None)
    with pytest.raises(fl.InvalidArgumentError, match="has no chat template"):
        read_prefixes(chat, tokenizer)


def test_tokens_that_only_configuration_declares_are_added(chat):
    tokenizer = chat.write_tokenizer(template="{{ image_token }}" + CHATML)
    last_id = json.loads((tokenizer / "tokenizer.json").read_text())["added_tokens"][-1]["id"]
    (tokenizer / "special_tokens_map.json").write_text(json.dumps({"image_token": {"content": "<image>"}}))
    (row,) = chat.server.read(chat.write_rows(MESSAGES).tokenize_chat(tokenizer / "tokenizer.json"))
    assert row["tokens"][:2] == [last_id + 1, last_id - 1]


def test_directory_must_exist_under_data_roots(chat, tmp_path):
    dataset, tokenizer = chat.write_rows(MESSAGES), chat.write_tokenizer()
    with pytest.raises(fl.NotFoundError, match=r"not a directory with a tokenizer\.json"):
        chat.server.describe(dataset.tokenize_chat("owner/model"))
    (tokenizer / "chat_template.jinja").rename(outside := tmp_path / "template.jinja")
    (tokenizer / "chat_template.jinja").symlink_to(outside)
    with pytest.raises(fl.PermissionDeniedError, match="outside the data roots"):
        chat.server.describe(dataset.tokenize_chat(tokenizer))


def test_template_is_pinned(chat):
    tokenizer = chat.write_tokenizer()
    dataset = chat.write_rows(MESSAGES).tokenize_chat(tokenizer)
    info = chat.server.describe(dataset)
    (tokenizer / "chat_template.jinja").write_text(CHATML.replace("turn", "item"))
    with pytest.raises(fl.FailedPreconditionError, match="has changed since it was pinned"):
        chat.server.stream(info.name)
    assert chat.server.describe(dataset).fingerprint != info.fingerprint


def test_strftime_now_formats_fixed_date(chat):
    tokenizer = chat.write_tokenizer(template=create_named_template("{{ strftime_now('%d %b %Y') }}"))
    assert read_prefixes(chat, tokenizer)[0] == "01 Jan 2026"
    assert read_prefixes(chat, tokenizer, date=datetime.date(2024, 7, 26))[0] == "26 Jul 2024"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("{% if %}", "invalid at line 1"),
        ("{{ messages | random }}", "No filter named 'random'"),
        ("{{ lipsum() }}", "'lipsum' is undefined"),
        ("{{ messages.__class__.__name__.upper() }}", "unsafe"),
        ("{{ messages[0].update({}) }}", "unsafe"),
        ("{{ dict.update(messages[0], {}) }}", "no attribute 'update'"),
        ("{{ namespace(__html__=1) }}", "cannot have the attribute"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ 'a' * 2000000 }}", "has written 2,000,0.* characters"),
        ("{{ 'a' * 10 ** 10 }}", "memory limit"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "more than 0.3 s"),
    ],
)
def test_create_refuses_template_that_breaks_rules_of_sandbox(chat, monkeypatch, code, message):
    monkeypatch.setattr(protocol, "TIMEOUT_SECONDS", 0.3)
    with pytest.raises(fl.InvalidArgumentError, match=message):
        chat.server.describe(chat.write_rows(MESSAGES).tokenize_chat(chat.write_tokenizer(template=code + CHATML)))


def test_limit_names_row_and_is_never_skipped(chat):
    tokenizer = chat.write_tokenizer(template="{{ 'a' * 2000000 if messages[0].content == 'q' }}" + CHATML)
    with pytest.raises(fl.InvalidArgumentError, match=r"row 0\b.*over the limit"):
        chat.read_texts(chat.write_rows(MESSAGES), tokenizer, on_error="skip")


def test_template_that_ignores_signals_ends_only_its_worker(chat, monkeypatch):
    """Comparing two lists that each nest 2^60 items runs no Python code."""
    monkeypatch.setattr(protocol, "TIMEOUT_SECONDS", 0.1)
    code = (
        "{% set n = namespace(a=[], b=[]) %}{% for _ in range(60) %}"
        "{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}"
    )
    dataset = chat.write_rows(MESSAGES)
    with pytest.raises(fl.FailedPreconditionError, match="timer expired"):
        chat.server.describe(dataset.tokenize_chat(chat.write_tokenizer(template=code + CHATML)))
    assert chat.read_texts(dataset, chat.write_tokenizer())


def test_worker_imports_no_large_library():
    code = "import sys, feedline_server.operators.chat.worker; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "jinja2" in modules
    assert modules.isdisjoint({"feedline", "grpc", "numba", "numpy", "pyarrow", "tokenizers"})


def test_stage_runs_after_pickling(chat):
    """Ray's workers get it that way."""
    node = chat.server.build_plan(chat.write_rows(MESSAGES).tokenize_chat(chat.write_tokenizer())).nodes[-1]
    stage = pickle.loads(pickle.dumps(node._stage_handle.stage))
    columns = {name: BinaryColumn.from_values([None]) for name in node.read_columns}
    columns["messages"] = BinaryColumn.from_values([json.dumps(MESSAGES).encode()])
    labels = stage(Block(1, columns), np.arange(1), 0).columns["labels"].items.values
    assert (labels != -100).sum() == 2
