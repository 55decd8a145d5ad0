"""Corrupt files produce rows or a FeedlineError: no crash, no hang and no excessive allocation.

FUZZ_EXAMPLES makes the run longer, and random.
"""

import contextlib
import gzip
import os
import struct
import tarfile
import tracemalloc

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.v1 import formats_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.formats.tfrecord.example import ExampleParser, infer_features
from support import writers
from support.in_process import InProcessServer

fuzzing = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "20")),
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
TOKENS = [b'"', b"\n", b"\r", b",", b"\\", b"{", b"[", b"\0", b"\xff" * 8, b"\x80", b"77777777777", b"null", b"\x7f"]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 5000), st.sampled_from([None, None, 0, 1, 600]), st.sampled_from(TOKENS) | st.binary(max_size=8)
    ),
    min_size=1,
    max_size=4,
)
EXAMPLE = {"a": [1, -2, 300], "b": [0.5, 1.5], "long name of a feature": [b"x", b""]}
MEMBERS = [("a.x", b"1"), ("a.y", b""), ("é" * 60 + ".x", b"2"), ("é" * 60 + ".y", b"3")]


def apply_edits(data, edits):
    """An edit replaces `size` bytes at an offset, or as many bytes as it inserts if `size` is None."""
    for offset, size, replacement in edits:
        offset %= len(data) + 1
        data = data[:offset] + replacement + data[offset + (len(replacement) if size is None else size) :]
    return data


def fix_tar_checksums(data):
    """Recomputes the header checksums, so that corruption reaches the later checks."""
    blocks = [data[offset : offset + 512] for offset in range(0, len(data), 512)]
    for index, block in enumerate(blocks):
        if b"ustar" in block:
            blocks[index] = block[:148] + b"%06o\0 " % (sum(block[:148] + block[156:]) + 256) + block[156:]
    return b"".join(blocks)


def fix_length_checksum(data):
    return writers.append_checksum(data[:8]) + data[12:]


SAMPLES = {
    "tfrecord": (fl.read_tfrecord, writers.encode_tfrecord([b"abc", b"", b"de"]), fix_length_checksum),
    "gzip": (fl.read_tfrecord, gzip.compress(writers.encode_tfrecord([b"abc" * 9] * 9), mtime=0), bytes),
    "pax": (fl.read_webdataset, writers.encode_tar(MEMBERS)[:7168], fix_tar_checksums),
    "gnu": (fl.read_webdataset, writers.encode_tar(MEMBERS, tarfile.GNU_FORMAT)[:7168], fix_tar_checksums),
    "csv": (fl.read_csv, b'a,b,c\r\n1,"x\n""y""",0.5\n\n2,z,\n3,"",1\n', bytes),
    "jsonl": (fl.read_jsonl, b'{"a": 1, "b": {"c": [0.5]}}\n{"a": 2, "d": "x"}\n{"a": 3}\n', bytes),
    "text": (fl.read_text, "é\r\n\nab\ncd".encode(), bytes),
}


@pytest.fixture
def servers(tmp_path):
    return [InProcessServer(tmp_path), InProcessServer(tmp_path, block_bytes=7)]


def read_outcome(server, dataset):
    tracemalloc.start()
    try:
        return repr(server.read(dataset))
    except (fl.DataLossError, fl.InvalidArgumentError) as error:
        return type(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 32 << 20


@pytest.mark.parametrize("name", SAMPLES)
def test_corrupt_file_has_the_same_outcome_at_any_block_size(servers, tmp_path, name):
    read, data, fix_checksums = SAMPLES[name]
    (path := tmp_path / "sample").write_bytes(data)
    assert servers[0].read(read(path))

    @fuzzing
    @given(EDITS, st.sampled_from(["fail", "skip"]))
    def check_edits(edits, on_error):
        path.write_bytes(fix_checksums(apply_edits(data, edits)))
        first, other = (read_outcome(server, read(path, on_error=on_error)) for server in servers)
        assert first == other

    check_edits()


@fuzzing
@given(edits=EDITS, length=st.sampled_from([None, 2]))
def test_corrupt_megatron_index_has_the_same_outcome_at_any_block_size(servers, tmp_path, edits, length):
    writers.write_megatron(tmp_path / "a", [[[1, 2], [3]], [], [[4]]])
    (tmp_path / "a.idx").write_bytes(apply_edits((tmp_path / "a.idx").read_bytes(), edits))
    first, other = (read_outcome(server, fl.read_megatron("a", length=length)) for server in servers)
    assert first == other


@settings(fuzzing, max_examples=20 * fuzzing.max_examples)
@given(edits=EDITS, packed=st.booleans())
def test_corrupt_example_is_rejected_or_parsed_as_protobuf_does(edits, packed):
    record = apply_edits(writers.serialize_example(EXAMPLE, packed), edits)
    records = BinaryColumn.from_values([record])
    with contextlib.suppress(fl.DataLossError, fl.InvalidArgumentError, DecodeError, UnicodeDecodeError):
        features = [
            formats_pb2.Feature(name=feature.name, dtype=feature.dtype, shape=[-1])
            for feature in infer_features(records)
        ]
        block = ExampleParser(features, "record", True)(Block(1, {"record": records}), np.arange(1), 0)
        columns = {name: column.items for name, column in block.columns.items()}
        for name, values in writers.parse_features(record).items():
            if isinstance(columns[name], BinaryColumn):
                assert columns[name].concat_values().tobytes() == b"".join(values)
            else:
                np.testing.assert_array_equal(columns[name].values, values)


def test_huge_length_allocates_nothing(servers, tmp_path):
    for size in (2**40, 2**63 - 1, 2**64 - 1):
        (tmp_path / "a").write_bytes(writers.append_checksum(struct.pack("<Q", size)) + bytes(100))
        assert read_outcome(servers[0], fl.read_tfrecord("a")) is fl.DataLossError
