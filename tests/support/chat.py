"""Tokenizer directories, chat templates and random conversations."""

import json
import re
from pathlib import Path

from support.servers import require

WORDS = [
    "the",
    "weather",
    "in",
    "Oslo",
    "is",
    "42",
    "naïve",
    "日本語",
    "🙂",
    "e\u0301",
    '"quoted"',
    "<b>",
    "\n",
    "\n\n",
    "",
]
#: The special tokens of each style. The first two are its bos_token and eos_token.
SPECIAL_TOKENS = {
    "chatml": ["<|im_start|>", "<|im_end|>"],
    "qwen": ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"],
    "llama": ["<|begin|>", "<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"],
    "gemma": ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"],
}
_PRINTABLE_BYTES = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_BYTE_CHARACTERS = {byte: chr(byte) for byte in _PRINTABLE_BYTES} | {
    byte: chr(256 + index) for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE_BYTES}))
}


def read_template(style, has_tags=False):
    source = (Path(__file__).parent / "chat_templates" / f"{style}.jinja").read_text()
    return source if has_tags else re.sub(r"\{%- (end)?generation -%\}", "{#- -#}", source)


def write_tokenizer_directory(path, style="chatml", template=None, model="bytes"):
    """`model` is "bytes", "nfc" (bytes after normalization), "pieces" (SentencePiece), or "prefix".

    "prefix" is "pieces" with a space before each text, and with special tokens that strip the whitespace after them.
    """
    path.mkdir(parents=True, exist_ok=True)
    bos_token, eos_token, *_ = SPECIAL_TOKENS[style]
    (path / "tokenizer.json").write_text(json.dumps(_build_tokenizer(SPECIAL_TOKENS[style], model)))
    config = {"bos_token": bos_token, "eos_token": eos_token, "tokenizer_class": "PreTrainedTokenizerFast"}
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    (path / "chat_template.jinja").write_text(template or read_template(style))
    return path


def _build_tokenizer(special_tokens, model):
    """A BPE tokenizer.json with a few merges, in the format that both release lines of tokenizers read."""
    words = ["\n\n", "assistant", "user", " the", " weather", " is", ": ", '{"']
    if model in ("bytes", "nfc"):
        vocabulary = [_BYTE_CHARACTERS[byte] for byte in range(256)]
        words = [word.translate(_BYTE_CHARACTERS) for word in words]
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        components = {"pre_tokenizer": byte_level, "decoder": byte_level}
        components["normalizer"] = {"type": "NFC"} if model == "nfc" else None
    else:
        vocabulary = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", *map(chr, range(33, 127))]
        words = [word.replace(" ", "▁") for word in words]
        scheme = "always" if model == "prefix" else "never"
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        components = {"normalizer": None, "pre_tokenizer": metaspace, "decoder": metaspace}
    merges = [*dict.fromkeys((word[:index], word[index]) for word in words for index in range(1, len(word)))]
    vocabulary += map("".join, merges)
    flags = {"single_word": False, "lstrip": False, "rstrip": model == "prefix", "normalized": False, "special": True}
    return components | {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": token, **flags} for id, token in enumerate(special_tokens, len(vocabulary))
        ],
        "post_processor": None,
        "model": {
            "type": "BPE",
            "vocab": {token: id for id, token in enumerate(vocabulary)},
            "merges": merges,
            "byte_fallback": model in ("pieces", "prefix"),
        },
    }


def decode_labels(directory, row, prefix=""):
    """Returns the text of a row of a "bytes" tokenizer, with each run of labeled tokens in «»."""
    config = json.loads((directory / "tokenizer.json").read_text())
    characters = {character: byte for byte, character in _BYTE_CHARACTERS.items()}
    pieces = {id: bytes(map(characters.get, token)) for token, id in config["model"]["vocab"].items()}
    pieces |= {token["id"]: token["content"].encode() for token in config["added_tokens"]}
    pairs = zip(row[prefix + "tokens"], row[prefix + "labels"], strict=True)
    text = b"".join({-100: b"%s", token: "«%s»".encode()}[label] % pieces[token] for token, label in pairs)
    return text.replace("»«".encode(), b"").decode()


def get_smollm2_directory():
    """In the Hugging Face cache, where `hf download` puts it. Its files are links to ../../blobs."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer_config.json")
    return Path(require("SmolLM2's tokenizer", isinstance(path, str) and path)).parent


def generate_chat(random, style):
    """Returns a row with `messages`, and possibly `tools`, that uses everything that the style's template supports."""
    has_tools = style in ("llama", "qwen") and random.random() < 0.5

    def generate_text():
        text = " ".join(random.choices(WORDS, k=random.randrange(8)))
        if random.random() < 0.1:  # It imitates the end of a turn and the beginning of an assistant's.
            text += "".join(random.choices([*SPECIAL_TOKENS[style], "assistant\n", "model\n"], k=4))
        return text

    def generate_content():
        has_parts = style == "gemma" and random.random() < 0.3
        return [{"type": "text", "text": generate_text()} for _ in range(2)] if has_parts else generate_text()

    def generate_value(depth=0):
        keys = random.sample(["z", "city", "a", "type"], random.randrange(4))
        choices = [None, True, 1, 1.0, 2**70, "007", generate_text(), [], [1, "x"]]
        return {
            key: generate_value(depth + 1) if random.random() < 0.3 - depth / 10 else random.choice(choices)
            for key in keys
        }

    def generate_call():
        arguments = generate_value()
        if style == "qwen" and random.random() < 0.5:
            arguments = json.dumps(arguments, separators=(",", ":"))
        return {"type": "function", "function": {"name": "search", "arguments": arguments}}

    def generate_answer():
        message = {"role": "assistant", "content": generate_content()}
        if style == "qwen" and random.random() < 0.3:
            message[random.choice(["reasoning_content", "thinking"])] = generate_text()
        elif style == "qwen" and random.random() < 0.3:
            message["content"] = f"<think>\n{generate_text()}\n</think>\n\n{generate_text()}"
        return message

    messages = [{"role": "system", "content": generate_content()}] if random.random() < 0.3 else []
    for _ in range(random.randrange(1, 5)):
        messages.append({"role": "user", "content": generate_content()})
        if has_tools and random.random() < 0.6:
            calls = [generate_call() for _ in range(random.randrange(1, 3))]
            messages.append({"role": "assistant", "content": random.choice([None, ""]), "tool_calls": calls})
            messages += [{"role": "tool", "content": generate_text()} for _ in calls]
        messages.append(generate_answer())
    if random.random() < 0.1:
        messages.append({"role": "user", "content": generate_content()})
    fields = [("name", "search"), ("parameters", generate_value()), *([("strict", True)] * random.randrange(2))]
    tools = [{"type": "function", "function": dict(random.sample(fields, len(fields)))}]
    return {"messages": messages} | ({"tools": tools} if has_tools else {})
