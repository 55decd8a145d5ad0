"""Writes two corpora from Python's manual and source, and a character tokenizer: python make_data.py DIRECTORY"""

import string
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models

output_directory = Path(sys.argv[1])
output_directory.mkdir(parents=True, exist_ok=True)

modules = sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py"))
for name, texts in {"prose": topics.values(), "code": (path.read_text("utf-8") for path in modules)}.items():
    paragraphs = [paragraph for text in texts for paragraph in text.split("\n\n")]
    pq.write_table(pa.table({"text": paragraphs}), output_directory / f"{name}.parquet")

vocabulary = {token: token_id for token_id, token in enumerate(["<unk>", *string.printable])}
tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], unk_token="<unk>"))
tokenizer.add_special_tokens(["<|endoftext|>"])
tokenizer.save(output_directory / "tokenizer.json")
