"""The forms in which files store conversations."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline_server.formats.arrow.json_text import convert_to_json_text
from feedline_server.formats.json import format as json_format
from support.chat import generate_chat

QUESTION, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
ARGUMENTS = {"z": 1, "a": None, "m": [1.0, "007"]}
TOOLS = [
    {"function": {"parameters": {"z": {"default": None}, "a": {}}, "name": "f", "strict": True}, "type": "function"}
]


def create_exchange(arguments=ARGUMENTS, result="r"):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": result},
        ANSWER,
    ]


def create_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.fixture(scope="module")
def llama(chat):
    return chat.write_tokenizer("llama")


@pytest.fixture(scope="module")
def expected(chat, llama):
    (text,) = chat.read_texts(chat.write_rows({"messages": create_exchange(), "tools": TOOLS}), llama)
    return text


def test_tools_and_arguments_stay_intact(expected):
    assert json.dumps(TOOLS[0], indent=2) in expected
    assert f'«<|python_tag|>{{"name": "f", "parameters": {json.dumps(ARGUMENTS)}}}<|eom_id|>»' in expected


def test_other_spellings_give_same_text(chat, llama, expected):
    call = {"name": "f", "arguments": ARGUMENTS}
    share_gpt = [("human", "q"), ("function_call", json.dumps(call)), ("observation", "r"), ("gpt", "a")]
    legacy = [QUESTION, {"role": "Assistant", "function_call": call}, {"role": "function", "content": "r"}, ANSWER]
    rows = [
        {"tools": TOOLS, "messages": create_exchange(json.dumps(ARGUMENTS), create_parts("r", ""))},
        {"messages": json.dumps(create_exchange()), "tools": json.dumps(TOOLS)},
        {"messages": [{"from": role, "value": text} for role, text in share_gpt], "tools": [json.dumps(TOOLS[0])]},
        {"messages": legacy, "functions": TOOLS},
        {"messages": [{"tool_calls": [], "weight": None} | message for message in create_exchange()], "tools": TOOLS},
    ]
    assert chat.read_texts(chat.write_rows(*rows), llama) == [expected] * len(rows)
    assert chat.read_texts(chat.write_rows(create_exchange()), llama, tools=TOOLS) == [expected]
    renamed = chat.write_rows({"turns": create_exchange(), "functions": TOOLS}).rename({"turns": "chat"})
    assert chat.read_texts(renamed.shuffle(window=2), llama, "chat", tools="functions") == [expected]


@pytest.mark.parametrize("style", ["chatml", "llama", "qwen", "gemma"])
def test_text_parts_equal_their_text_but_their_json_stays_text(chat, style):
    parts = create_parts("one", "two")
    rows = [[QUESTION | {"content": content}, ANSWER] for content in (parts, "onetwo", json.dumps(parts))]
    with_parts, with_text, with_json = chat.read_texts(chat.write_rows(*rows), chat.write_tokenizer(style))
    assert with_parts == with_text
    assert json.dumps(parts) in with_json


def test_system_column_gives_first_message(chat, llama):
    messages = [{"role": "system", "content": "s"}, QUESTION, ANSWER]
    rows = [{"system": "s", "messages": messages[1:]}, {"system": "s", "messages": messages}, messages, messages[1:]]
    *with_system, without_system = chat.read_texts(chat.write_rows(*rows), llama)
    assert with_system == [with_system[-1]] * 3 != [without_system] * 3
    pair = chat.write_rows({"system": "s", "prompt": "q", "messages": "a"})
    assert chat.read_texts(pair, llama, prompt="prompt") == with_system[:1]


def test_false_flags_exclude_turn_from_loss(chat, llama):
    flags = [{"weight": 0}, {"train": False}, {"loss": False, "weight": 1}, {"step_loss_mask": 0}, {"train": True}]
    rows = [[QUESTION, ANSWER | flag, QUESTION, ANSWER] for flag in flags]
    assert [text.count("«") for text in chat.read_texts(chat.write_rows(*rows), llama)] == [1, 1, 1, 1, 2]


def test_tables_give_same_text_as_json_lines(chat, llama, expected):
    row = {"messages": create_exchange(json.dumps(ARGUMENTS)), "tools": json.dumps(TOOLS)}
    plain_row = {"messages": [QUESTION, ANSWER | {"weight": 1}], "tools": None}
    json_values = pa.array([*map(json.dumps, create_exchange())], pa.json_())
    tables = [
        pa.Table.from_pylist([row, plain_row]),
        pa.table({"messages": [json.dumps(create_exchange())], "tools": [[json.dumps(TOOLS[0])]]}),
        pa.table(
            {"messages": pa.ListArray.from_arrays([0, 4], json_values), "tools": pa.array([row["tools"]], pa.json_())}
        ),
    ]
    for table in tables:
        pq.write_table(table, parquet_path := chat.make_path(".parquet"))
        pyarrow.feather.write_feather(table, arrow_path := chat.make_path(".arrow"))
        for dataset in (fl.read_parquet(parquet_path), fl.read_arrow(arrow_path)):
            assert chat.read_texts(dataset, llama)[0] == expected


def test_parquet_structs_do_not_gain_keys_of_other_rows(chat, llama):
    rows = [{"messages": create_exchange({"city": "Oslo"})}, {"messages": create_exchange({"days": 3})}]
    pq.write_table(pa.Table.from_pylist(rows), path := chat.make_path(".parquet"))
    both = fl.read_parquet(path).concatenate(chat.write_rows(*rows))
    texts = chat.read_texts(both, llama)
    assert texts[:2] == texts[2:]
    assert '{"days": 3}' in texts[1]


def test_arrow_values_become_equal_json():
    text = 'é"\\\n\t\r\0\x1f'
    values = [[{"a": text, "b": [1.0, None], "c": {"d": True}}, None, {"b": []}], None, []]
    assert [json.loads(item or "null") for item in convert_to_json_text(pa.array(values)).to_pylist()] == values
    maps = pa.array([[("x", 1)], [(text, None), ("a", 2)]], pa.map_(pa.string(), pa.int8()))
    assert json.loads(*convert_to_json_text(maps[1:]).to_pylist()) == {text: None, "a": 2}


def test_fields_that_pipeline_uses_are_assembled(chat, llama):
    rows = [{"messages": create_exchange(), "tools": TOOLS}, {"messages": [QUESTION, ANSWER]}, {"messages": [QUESTION]}]
    dataset = chat.write_rows(*rows).filter("len(col('messages.role')) > 1")
    assert chat.read_texts(dataset, llama) == chat.read_texts(chat.write_rows(*rows[:2]), llama)
    mixed = chat.write_rows([QUESTION | {"content": create_parts("q")}, ANSWER]).filter("len(col('messages.role')) > 1")
    with pytest.raises(fl.InvalidArgumentError, match="may be text or the JSON of content parts"):
        chat.read_texts(mixed, llama)
    arrays = fl.from_arrays({"messages": np.array([json.dumps([QUESTION, ANSWER])], object)})
    assert chat.read_texts(arrays, llama) == chat.read_texts(dataset, llama)[1:]


def test_layouts_of_json_file_give_same_rows(chat, llama):
    generator = random.Random(0)
    rows = [{"id": index, **generate_chat(generator, "llama"), "meta": {"messages": '"}'}} for index in range(30)]
    expected = chat.server.read(chat.write_rows(*rows).tokenize_chat(llama))
    assert [(row["id"], row["meta.messages"]) for row in expected] == [(index, '"}') for index in range(30)]
    for text in [
        json.dumps(rows, indent=2),
        "".join(f"\ufeff {json.dumps(row, ensure_ascii=False, separators=(' , ', ' : '))} \r\n\r\n" for row in rows),
    ]:
        (path := chat.make_path(".json")).write_text(text)
        assert chat.server.read(fl.read_jsonl(path).tokenize_chat(llama)) == expected


def test_tools_that_first_appear_after_inferred_lines_are_read(chat, llama, expected, monkeypatch):
    monkeypatch.setattr(json_format, "_MAX_METADATA_INFERENCE_BYTES", 100)
    dataset = chat.write_rows(*[[QUESTION, ANSWER]] * 20, {"messages": create_exchange(), "tools": TOOLS})
    assert chat.read_texts(dataset, llama)[-1] == expected


def test_unpaired_surrogate_is_replaced(chat, llama):
    assert "«a\ufffd<" in chat.read_texts(chat.write_rows([QUESTION, ANSWER | {"content": "a\ud83d"}]), llama)[0]


@pytest.mark.parametrize("corrupt", ['{"messages": [{"role": "user"', '{"messages": [{role}]}', "{} {}"])
def test_corrupt_line_fails_unless_source_skips_it(chat, llama, corrupt):
    line = json.dumps({"messages": [QUESTION, ANSWER]})
    (path := chat.make_path(".jsonl")).write_text(f"{line}\n{corrupt}\n{line}\n")
    with pytest.raises(fl.FeedlineError, match="not valid JSON") as error:
        chat.read_texts(fl.read_jsonl(path), llama)
    assert path.name in str(error.value)
    assert len(chat.read_texts(fl.read_jsonl(path, on_error="skip"), llama)) == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": None}, "'messages' is None, which is not a list of messages"),
        ({"messages": "hello"}, "not valid JSON"),
        ([{"speaker": "user", "text": "q"}], "needs role and content, or from and value"),
        ([QUESTION, {"role": "assistant"}], "neither content nor tool_calls"),
        ([QUESTION | {"role": "narrator"}, ANSWER], "role 'narrator' is unknown"),
        ([QUESTION | {"content": [{"type": "image_url"}]}, ANSWER], "image_url.*only text"),
        ([QUESTION, ANSWER | {"weight": 0.5}], "must be 0 or 1"),
        ([QUESTION, ANSWER | {"train": "no"}], "train 'no'; it must be 0 or 1"),
        ({"system": "s", "messages": [{"role": "system", "content": "t"}, QUESTION, ANSWER]}, "another system prompt"),
        ([QUESTION, QUESTION, ANSWER], "user and assistant must take turns"),
        (create_exchange()[:2], "omits tool calls"),
        ({"messages": [QUESTION, ANSWER], "tools": TOOLS}, r"omits tool definitions.*tools=\[\]"),
        ({"messages": [QUESTION, ANSWER], "chat_template_kwargs": {"messages": 1}}, "without the keys messages"),
    ],
)
def test_invalid_conversation_is_error_that_names_row(chat, row, message):
    with pytest.raises(fl.InvalidArgumentError, match=rf"row 1\b.*{message}"):
        chat.read_texts(chat.write_rows([QUESTION, ANSWER], row), chat.write_tokenizer("gemma"))


def test_create_rejects_invalid_arguments(chat, llama):
    dataset = chat.write_rows({"conversations": [QUESTION, ANSWER], "id": 1, "labels": 2})
    for column, options, message in [
        ("messages", {}, "no column 'messages'; the columns are 'conversations"),
        ("conversations", {}, "a column 'labels' already"),
        ("conversations", {"tools": "functions"}, "no column 'functions'"),
        (["conversations", "conversations"], {}, "named once"),
        ("conversations", {"train_on": "user"}, "train_on is 'user'"),
        ("conversations", {"max_length": 0}, "max_length is 0"),
        ("conversations", {"date": "today"}, "ISO 8601"),
    ]:
        with pytest.raises(fl.InvalidArgumentError, match=message):
            chat.server.describe(dataset.tokenize_chat(llama, column, **options))
    with pytest.raises(fl.InvalidArgumentError, match="'value' is int64"):
        chat.server.describe(fl.range(3).tokenize_chat(llama, "value"))
