"""Writes conversations about arithmetic, and a character tokenizer with a template: python make_data.py DIRECTORY"""

import json
import random
import string
import sys
from pathlib import Path

SPECIAL_TOKENS = ["<unk>", "<|start|>", "<|end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

output_directory = Path(sys.argv[1])
tokenizer_directory = output_directory / "sums-tokenizer"
tokenizer_directory.mkdir(parents=True, exist_ok=True)
generator = random.Random(0)


def generate_conversation() -> str:
    messages = []
    for _ in range(generator.randint(1, 3)):
        left, right = generator.randrange(100), generator.randrange(100)
        messages.append({"role": "user", "content": f"What is {left} plus {right}?"})
        messages.append({"role": "assistant", "content": f"It is {left + right}."})
    return json.dumps({"messages": messages}) + "\n"


for name, conversation_count in {"sums-train": 200, "sums-test": 25}.items():
    (output_directory / f"{name}.jsonl").write_text("".join(generate_conversation() for _ in range(conversation_count)))

# This is the format of the tokenizers that models ship with. transformers cannot read what tokenizers 1.0 saves.
vocabulary = {token: token_id for token_id, token in enumerate([*SPECIAL_TOKENS, *string.printable])}
flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
tokenizer = {
    "version": "1.0",
    "added_tokens": [{"id": vocabulary[token], "content": token, **flags} for token in SPECIAL_TOKENS],
    "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "<unk>"},
    "decoder": {"type": "Fuse"},
}
(tokenizer_directory / "tokenizer.json").write_text(json.dumps(tokenizer))
configuration = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": CHAT_TEMPLATE}
(tokenizer_directory / "tokenizer_config.json").write_text(json.dumps(configuration))
