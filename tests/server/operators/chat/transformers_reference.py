"""Runs with transformers and its release of tokenizers on the path: python transformers_reference.py DATA_ROOT CASES

CASES is a JSON file of [tokenizer directory, chat file] pairs. It prints the ids and masks that transformers gives for
them, and the rows that Feedline gives with this release of tokenizers.
"""

import json
import sys
from pathlib import Path

sys.modules["torch"] = None  # transformers would import it, which takes longer than everything else here.

import tokenizers  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402

import feedline as fl  # noqa: E402
from support.in_process import InProcessServer  # noqa: E402

data_root, results = Path(sys.argv[1]), []
server = InProcessServer(data_root / "reference", data_root=[str(data_root)], threads=1)
for directory, path in json.loads(Path(sys.argv[2]).read_text()):
    tokenizer, rows = AutoTokenizer.from_pretrained(directory), map(json.loads, Path(path).read_text().splitlines())
    outputs = [
        tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), return_assistant_tokens_mask=True)
        for row in rows
    ]
    options = {"end_token": tokenizer.eos_token, "max_length": 100}
    results.append(
        {
            "ids": [output["input_ids"] for output in outputs],
            "masks": [output["assistant_masks"] for output in outputs],
            "chat_rows": server.read(fl.read_jsonl(path).tokenize_chat(directory)),
            "text_rows": server.read(fl.read_text(path).take(100).tokenize(f"{directory}/tokenizer.json", **options)),
            "options": options,
        }
    )
print(json.dumps({"version": tokenizers.__version__, "results": results}))
