"""On generated conversations, ids and masks equal those of transformers, on both release lines of tokenizers."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import feedline as fl
from support.chat import generate_chat, get_smollm2_directory, read_template
from support.servers import ROOT, require

OVERLAY = ROOT / ".venv" / "trainers"
#: For each case: its template's style, its tokenizer's model, and its number of conversations.
CASES = {
    "smollm2": ("chatml", None, 1000),
    "llama": ("llama", "bytes", 1000),
    "qwen": ("qwen", "nfc", 1000),
    "gemma": ("gemma", "pieces", 1000),
    "prefix space": ("chatml", "prefix", 200),
}


def copy_smollm2(chat):
    """Returns a copy of its snapshot directory, whose links are kept."""
    snapshot = get_smollm2_directory()
    return shutil.copytree(snapshot.parents[1], chat.make_path(), symlinks=True) / "snapshots" / snapshot.name


@pytest.fixture(scope="module")
def cases(chat):
    """For each case: its chat file, its directories without and with generation tags, and the reference's result."""
    require("transformers", (OVERLAY / "transformers").exists())
    cases = {}
    for name, (style, model, row_count) in CASES.items():
        generator, path = random.Random(name), chat.make_path(".jsonl")
        path.write_text("".join(json.dumps(generate_chat(generator, style)) + "\n" for _ in range(row_count)))
        plain, tagged = (chat.write_tokenizer(style, model=model) if model else copy_smollm2(chat) for _ in range(2))
        template = read_template(style, has_tags=True)
        if not model:  # SmolLM2's own template differs from ours only in its default system prompt.
            source = json.loads((plain / "tokenizer_config.json").read_text())["chat_template"]
            system_turn = source[source.index("'<|im_start|>system") :].partition(" }}")[0]
            template = f"{{{{- {system_turn} if messages[0].role != 'system' else '' -}}}}{template}"
        (tagged / "chat_template.jinja").write_text(template)
        cases[name] = {"path": path, "plain": plain, "tagged": tagged}
    pairs = [[str(case["tagged"]), str(case["path"])] for case in cases.values()]
    pairs.append([str(cases["smollm2"]["plain"]), str(cases["smollm2"]["path"])])
    (pairs_path := chat.make_path(".json")).write_text(json.dumps(pairs))
    command = [sys.executable, Path(__file__).with_name("transformers_reference.py"), chat.directory, pairs_path]
    python_path = os.pathsep.join(map(str, [OVERLAY, ROOT / "tests", ROOT / "client", ROOT / "server"]))
    output = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": python_path}))
    assert output["version"].startswith("0.")
    *results, own_template_result = output["results"]
    assert own_template_result["ids"] == results[0]["ids"]
    assert own_template_result["chat_rows"] == results[0]["chat_rows"]
    return {name: case | result for (name, case), result in zip(cases.items(), results, strict=True)}


@pytest.mark.parametrize("variant", ["plain", "tagged"])
@pytest.mark.parametrize("name", CASES)
def test_ids_and_masks_equal_those_of_transformers(chat, cases, name, variant):
    case = cases[name]
    rows = chat.server.read(fl.read_jsonl(case["path"]).tokenize_chat(case[variant]))
    assert len(rows) == CASES[name][2]
    for row, ids, mask, other_release_row in zip(rows, case["ids"], case["masks"], case["chat_rows"], strict=True):
        assert row["tokens"] == ids
        assert row["labels"] == [token if is_trained else -100 for token, is_trained in zip(ids, mask, strict=True)]
        assert row == other_release_row


@pytest.mark.parametrize("name", CASES)
def test_tokenize_gives_same_ids_on_both_release_lines(chat, cases, name):
    case = cases[name]
    dataset = fl.read_text(case["path"]).take(100).tokenize(case["tagged"] / "tokenizer.json", **case["options"])
    assert chat.server.read(dataset) == case["text_rows"]
