import json
import pickle
import shutil

import numpy as np
import pytest
from tokenizers import Padding, Tokenizer, Truncation, models, processors

import feedline as fl
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.common.validation import ColumnReplacement
from feedline_server.operators.tokenize.stage import TokenizeStage
from support.media import build_small_tokenizer, get_gpt2_path
from support.values import get_column

TEXTS = fl.from_arrays({"text": np.array(["a ab é of text", "a ab", "", None], object)})


@pytest.fixture
def tokenizer_file(tmp_path):
    """Its template puts 0 before the text and 1 after it."""
    tokenizer = build_small_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(single=[{"ids": [0]}, {"seq": "A"}, {"ids": [1]}])
    tokenizer.save(tmp_path / "tokenizer.json")


def test_gpt2_tokens_match_reference(local, write_table, tmp_path):
    shutil.copy(get_gpt2_path(), tmp_path / "gpt2.json")
    reference = Tokenizer.from_file(get_gpt2_path()).compile()
    texts = ["Hello world", "", None, "naïve 日本語 🙂\0\r\n", "a<|endoftext|>b", *[json.__doc__ * 40] * 5]
    dataset = write_table(text=texts)
    tokens = get_column(local.read_elements(dataset.tokenize("gpt2.json", end_token="<|endoftext|>")), "tokens")
    assert tokens[:3] == [[15496, 995, 50256], [50256], []]
    assert tokens[3:] == [[*reference.encode(text).ids, 50256] for text in texts[3:]]
    assert tokens[4].count(50256) == 2
    literal = get_column(local.read_elements(dataset.tokenize("gpt2.json", split_special_tokens=True)), "tokens")[4]
    assert reference.decode(literal) == texts[4]


def test_tokenizer_keeps_special_tokens_but_not_padding_or_truncation(local, write_table, tmp_path):
    tokenizer = build_small_tokenizer()
    tokenizer.padding, tokenizer.truncation = Padding(length=9), Truncation(2)
    tokenizer.post_processor = processors.TemplateProcessing(single=[{"ids": [1]}, {"seq": "A"}])
    tokenizer.save(tmp_path / "tokenizer.json")
    dataset = write_table(body=["a ab é"])
    assert local.read(dataset.tokenize(".", column="body")) == [{"tokens": [1, 2, 3, 4]}]
    bare = dataset.tokenize("tokenizer.json", column="body", output="ids", keep=True, add_special_tokens=False)
    assert local.read(bare) == [{"body": "a ab é", "ids": [2, 3, 4]}]


def test_any_change_of_tokenizer_file_is_detected(local, write_table, tmp_path):
    path = tmp_path / "t.json"
    Tokenizer(models.WordLevel({f"w{number}": number for number in range(50_000)}, "w0")).save(path)
    local.create("ds", write_table(text=["w1"]).tokenize(path))
    path.write_text(path.read_text().replace('"w3000"', '"x3000"'))
    with pytest.raises(fl.FailedPreconditionError, match="has changed since it was pinned"):
        local.stream("ds")


def test_tokenize_rejects_invalid_tokenizer_or_column(local, write_table, tmp_path):
    build_small_tokenizer().save(tmp_path / "t.json")
    (tmp_path / "config.json").write_text("{}")
    Tokenizer(models.BPE({"a": 0}, [], dropout=0.1)).save(tmp_path / "dropout.json")
    dataset = write_table(text=["a"], data=[b"a \xff"], number=[1])
    for invalid, error, message in [
        (dataset.tokenize("openai-community/gpt2"), fl.NotFoundError, "no file matches"),
        (dataset.tokenize("../t.json"), fl.PermissionDeniedError, "outside the data roots"),
        (dataset.tokenize("*.json"), fl.InvalidArgumentError, "matches 3 files"),
        (dataset.tokenize("config.json"), fl.InvalidArgumentError, "not a usable tokenizer.json"),
        (dataset.tokenize("dropout.json"), fl.InvalidArgumentError, "dropout"),
        (
            dataset.tokenize("t.json", end_token="</s>"),
            fl.InvalidArgumentError,
            "'</s>' is not in the vocabulary.*<end>",
        ),
        (dataset.tokenize("t.json", column="number"), fl.InvalidArgumentError, "is int64"),
        (dataset.tokenize("t.json", column="data"), fl.DataLossError, "row 0 of column 'data' is not UTF-8"),
    ]:
        with pytest.raises(error, match=message):
            local.read(invalid)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0, 2, 3, 1], [0, 2, 3, 1], [0, 1], []]),
        ({"end_token": "text"}, [[0, 2, 1, 6], [0, 2, 1, 6], [0, 1, 6], []]),
        ({"add_special_tokens": False}, [[2, 3, 4, 5], [2, 3], [], []]),
        ({"add_special_tokens": False, "end_token": "<end>"}, [[2, 3, 4, 1], [2, 3, 1], [1], []]),
    ],
)
def test_max_length_keeps_special_tokens_and_end_token(local, tokenizer_file, options, expected):
    assert get_column(local.read(TEXTS.tokenize("tokenizer.json", max_length=4, **options)), "tokens") == expected


def test_max_length_changes_fingerprint(local, tokenizer_file):
    datasets = [TEXTS.tokenize("tokenizer.json", max_length=length) for length in (None, 4, 5)]
    assert len({str(local.describe(dataset).fingerprint) for dataset in datasets}) == 3


def test_truncating_stage_is_picklable(tmp_path, tokenizer_file):
    source = (tmp_path / "tokenizer.json").read_bytes()
    stage = pickle.loads(
        pickle.dumps(
            TokenizeStage(
                source,
                ColumnReplacement("text", "tokens", False),
                end_token="",
                add_special_tokens=True,
                split_special_tokens=False,
                max_length=3,
            )
        )
    )
    block = stage(Block(1, {"text": BinaryColumn.from_values([b"a ab of"])}), np.arange(1), 0)
    assert block.columns["tokens"].counts.tolist() == [3]


@pytest.mark.parametrize("max_length", [-1, 0, 3])
def test_max_length_without_space_for_text_is_rejected(local, tokenizer_file, max_length):
    with pytest.raises(fl.InvalidArgumentError, match=f"max_length is {max_length}; it must be at least 4"):
        local.describe(TEXTS.tokenize("tokenizer.json", end_token="<end>", max_length=max_length))


def test_pad_to_error_suggests_max_length(local, tokenizer_file):
    with pytest.raises(fl.InvalidArgumentError, match=r"tokenize\(max_length=4\)"):
        local.read(TEXTS.tokenize("tokenizer.json").batch(2, pad_to=4))
