import json
import random

import numpy as np
import pytest
from tokenizers import normalizers, pre_tokenizers, processors

from feedline_server.columnar.columns import BinaryColumn
from feedline_server.operators.tokenize.encoder import Encoder
from feedline_server.operators.tokenize.joining import SEPARATOR, JoiningEncoder
from support.chat import WORDS, write_tokenizer_directory
from support.media import build_small_tokenizer


def build_tokenizer_json(name, directory):
    if name == "words":
        tokenizer = build_small_tokenizer()
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.TemplateProcessing(single=[{"ids": [5]}, {"seq": "A"}, {"ids": [6, 1]}])
        return tokenizer.to_str().encode()
    model = {"first": "prefix", "strip": "bytes", "prepend": "pieces"}.get(name, name)
    config = json.loads((write_tokenizer_directory(directory, model=model) / "tokenizer.json").read_text())
    if name == "first":
        config["pre_tokenizer"]["prepend_scheme"] = "first"
    elif name == "strip":
        config["normalizer"] = {"type": "Strip", "strip_left": True, "strip_right": True}
    elif name == "prepend":
        config["normalizer"] = {"type": "Prepend", "prepend": "▁"}
    return json.dumps(config).encode()


@pytest.mark.parametrize("splits", [False, True])
@pytest.mark.parametrize("name", ["bytes", "nfc", "pieces", "prefix", "first", "strip", "prepend", "words"])
def test_joined_texts_have_same_ids_as_separate_ones(tmp_path, name, splits):
    options, generator = {"add_special_tokens": True, "split_special_tokens": splits}, random.Random(0)
    tokenizer_json = build_tokenizer_json(name, tmp_path)
    joining, plain = JoiningEncoder(tokenizer_json, **options), Encoder(tokenizer_json, **options)
    assert bool(joining.affixes) == (name != "first")
    words = [*WORDS, " ", "\u0301", "<|im_end|>", "<end>", SEPARATOR[:2], SEPARATOR[2:]]
    for _ in range(100):
        texts = ["".join(generator.choices(words, k=generator.randrange(5))) for _ in range(generator.randrange(1, 9))]
        result = joining.encode_column(BinaryColumn.from_values([text.encode() for text in texts]), 3)
        assert (result is None) == (name == "first" or any(SEPARATOR in text for text in texts)), texts
        if result:
            offsets, ids = plain.encode_texts(texts, 3)
            assert [array.tolist() for array in result] == [np.diff(offsets).tolist(), ids.tolist()], texts
