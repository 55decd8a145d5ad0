"""Strings are concatenated lazily and may be sent NUL-terminated. Neither may change them."""

import pickle
import random

import numpy as np
import pytest

import feedline as fl
from feedline._wire.strings import StringDecoder
from feedline.schema import ColumnType
from feedline.v1 import service_pb2 as pb
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.wire.frame_encoder import encode_frame
from feedline_server.wire.messages import encode_messages
from feedline_server.wire.nul_terminated import with_nul_terminated_strings
from support.in_process import InProcessServer


def generate_values(generator, count, max_repeats, alphabet):
    return [
        None
        if generator.random() < 0.05
        else bytes(generator.choices(alphabet, k=3)) * generator.randrange(max_repeats)
        for _ in range(count)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_chunked_strings_survive_slicing_and_framing(seed):
    generator = random.Random(seed)
    max_repeats, alphabet = generator.choice([4, 300, 20_000]), generator.choice([b"ab\n\xff", b"a\0"])
    column, values = BinaryColumn.from_values([]), []
    for _ in range(generator.randrange(2, 8)):
        count = 2 * generator.randrange(1, 200 if max_repeats < 1000 else 9)
        new_values = generate_values(generator, count, max_repeats, alphabet)
        order = generator.sample(range(count), count) if generator.random() < 0.5 else range(count)
        column = BinaryColumn.concat([column, BinaryColumn.from_values(new_values).take(np.array(order))])
        values += [new_values[index] for index in order]
        start = generator.randrange(len(values) // 8 + 1)
        column, values = column.reshape(-1, 2).slice(start, len(values) // 2).reshape(-1), values[2 * start :]
    schema = {"x": ColumnType("bytes")}
    block = Block(len(values), {"x": column})
    for variant in (block, with_nul_terminated_strings(block, schema), pickle.loads(pickle.dumps(block))):
        frame = encode_frame(variant, schema, b"", compact=seed % 2)
        assert [element["x"] for element in frame.decode_elements(schema)] == values
        data = b"".join(pb.ReadResponse.FromString(message).data for message in encode_messages(frame))
        wire_bytes = data[-frame.header.buffers[0] % 64 + frame.header.buffers[0] :][: frame.header.buffers[1]]
        assert wire_bytes in (b"".join(filter(None, values)), b"".join((value or b"") + b"\0" for value in values))


@pytest.mark.parametrize("special_value", ["é", "\0", "", None])
@pytest.mark.parametrize(("size", "drop"), [(1, False), (200, False), (200, True)])
def test_short_strings_arrive_unchanged(tmp_path, special_value, size, drop):
    texts = [special_value if index % 97 == 0 else f"ü{index}" for index in range(1100)]
    dataset = fl.from_arrays({"text": np.array(texts, object), "n": np.arange(1100)}).batch(size, drop_remainder=drop)
    batches = InProcessServer(tmp_path).read_elements(dataset)
    assert [text for batch in batches for text in batch["text"]] == texts[: 1000 if drop else 1100]
    assert all(batch["text"].dtype == object and batch["text"].shape == batch["n"].shape for batch in batches)


def test_strings_are_nul_terminated_only_on_request(client):
    client.create("words", fl.from_arrays({"text": ["ab", "c"]}))
    for is_requested, expected in ((False, b"abc"), (True, b"ab\0c\0")):
        read = client._get_channel().unary_stream("/feedline.v1.Feedline/Read")
        responses = map(
            pb.ReadResponse.FromString, read(pb.ReadRequest(name="words", ended_texts=is_requested).SerializeToString())
        )
        assert (
            b"".join(response.data[64:][: response.frame.buffers[1]] for response in responses if response.data)
            == expected
        )


def test_stream_continues_after_interrupt_during_string_decoding(tmp_path, monkeypatch):
    local, calls, split = InProcessServer(tmp_path), iter(range(10**6)), StringDecoder._split_at_nul

    def split_or_interrupt(*arguments):
        if next(calls) % 7 == 3:
            raise KeyboardInterrupt
        return split(*arguments)

    monkeypatch.setattr(StringDecoder, "_split_at_nul", split_or_interrupt)
    numbers = np.arange(200 * 12)
    local.create("ds", fl.from_arrays({"n": numbers, "text": numbers.astype(str)}).batch(200))
    stream, batches, interrupt_count = local.stream("ds"), [], 0
    for _ in range(40):
        try:
            batches.append(next(stream))
        except KeyboardInterrupt:
            interrupt_count += 1
        except StopIteration:
            break
    assert interrupt_count > 0
    assert [int(text) for batch in batches for text in batch["text"]] == numbers.tolist()
    assert [n for batch in batches for n in batch["n"]] == numbers.tolist()
