"""Valid compressed files are read, other valid files are unsupported, and only corrupt data is skipped."""

import bz2
import gzip
import io
import lzma
import random
import struct
import zipfile
from compression import zstd

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import feedline as fl
from support import writers
from support.in_process import InProcessServer
from support.text_files import create_file_reader, write_files
from support.values import get_column

DATA = b"".join(b'{"x": %d}\n' % n for n in range(20_000)).rstrip()
SKIPPABLE_FRAME = struct.pack("<II", 0x184D2A50, 4) + b"size"
SKIP_ALL_ERRORS = {"on_error": "skip", "max_error_rate": 1.0}


def compress_long(data):
    """As `zstd --long=31` does from a pipe."""
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


def join_halves(compress_first, compress_second, separator=b""):
    return lambda data: compress_first(data[:100_001]) + separator + compress_second(data[100_001:])


CODECS = {
    "long window": compress_long,
    "zstd frames": join_halves(zstd.compress, zstd.compress, SKIPPABLE_FRAME + zstd.compress(b"")),
    "long frames": join_halves(compress_long, zstd.compress, SKIPPABLE_FRAME),
    "pzstd": lambda data: SKIPPABLE_FRAME + zstd.compress(data) + SKIPPABLE_FRAME,
    "lz4": lambda data: SKIPPABLE_FRAME + pa.compress(data, "lz4", asbytes=True),
    "xz": lzma.compress,
    "xz streams": join_halves(lzma.compress, lzma.compress, bytes(8)),
    "gzip members": join_halves(gzip.compress, gzip.compress, gzip.compress(b"")),
    "padded gzip": lambda data: gzip.compress(data) + bytes(512),
    "bzip2 streams": join_halves(bz2.compress, bz2.compress),
}


@pytest.fixture
def read(local, tmp_path):
    return create_file_reader(local, tmp_path)


def open_record_reader(server, dataset):
    """Returns the `SplitReader` of a dataset that consists of one source."""
    return server.build_plan(dataset).output._split_reader


def read_numbers(server, dataset):
    return np.concatenate([batch["x"] for batch in server.read_elements(dataset.batch(10_000))]).tolist()


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("options", [{}, SKIP_ALL_ERRORS])
def test_valid_stream_is_read(local, tmp_path, codec, options):
    dataset = fl.read_jsonl(write_files(tmp_path, b'{"x": -1}\n', CODECS[codec](DATA)), **options)
    assert read_numbers(local, dataset) == [*range(-1, 20_000)]


@pytest.mark.parametrize("compress", [compress_long, lzma.compress, CODECS["pzstd"]])
def test_binary_formats_take_the_same_codecs(read, compress):
    assert read(fl.read_tfrecord, compress(writers.encode_tfrecord([b"a"])), **SKIP_ALL_ERRORS) == [{"record": b"a"}]
    assert read(fl.read_webdataset, compress(writers.encode_tar([("k.x", b"a")]))) == [{"__key__": "k", "x": b"a"}]


def test_long_window_in_a_later_frame_is_read_but_never_skipped(local, tmp_path):
    directory = write_files(tmp_path, join_halves(zstd.compress, compress_long)(DATA))
    assert read_numbers(local, fl.read_jsonl(directory)) == [*range(20_000)]
    with pytest.raises(fl.InvalidArgumentError, match=r"long zstd window.*unsupported with on_error='skip'"):
        local.read(fl.read_jsonl(directory, **SKIP_ALL_ERRORS))


def test_windows_count_against_the_memory_limit(tmp_path):
    server = InProcessServer(tmp_path, max_memory=4 << 20, block_bytes=1 << 16, threads=1)
    data = (b"x" * 9999 + b"\n") * 600
    assert len(server.read(fl.read_text(write_files(tmp_path, compress_long(data[:100_000]))))) == 10
    for compress in (compress_long, lzma.compress):
        with pytest.raises(fl.ResourceExhaustedError, match="--max-memory"):
            server.read(fl.read_text(write_files(tmp_path, compress(data)), **SKIP_ALL_ERRORS))


@pytest.mark.parametrize("codec", ["long window", "xz", "xz streams"])
def test_truncated_stream_is_corrupt(local, tmp_path, codec):
    directory = write_files(tmp_path, CODECS[codec](DATA)[:-100])
    with pytest.raises(fl.DataLossError, match="corrupt or truncated"):
        local.read(fl.read_jsonl(directory))
    numbers = read_numbers(local, fl.read_jsonl(directory, **SKIP_ALL_ERRORS))
    assert 5000 < len(numbers) < 20_000
    assert numbers == [*range(len(numbers))]


def test_zstd_dictionary_is_unsupported(read):
    dictionary = zstd.train_dict(DATA.splitlines()[:2000], 1000)
    with pytest.raises(fl.InvalidArgumentError, match="unsupported zstd dictionary"):
        read(fl.read_text, zstd.compress(DATA, zstd_dict=dictionary), **SKIP_ALL_ERRORS)


@pytest.mark.parametrize("compress", [bytes, gzip.compress, compress_long])
def test_lost_bytes_are_the_stored_bytes_after_the_last_row(local, tmp_path, compress):
    generator = random.Random(0)
    rows = [b"1,%s\n" % generator.randbytes(100).hex().encode() for _ in range(20_000)]
    data = compress(b"".join([b"id,text\n", *rows[:5000], b'1,"open\n', *rows[5000:]]))
    reader = open_record_reader(local, fl.read_csv(write_files(tmp_path, data), **SKIP_ALL_ERRORS))
    (small,), (large,) = (
        [skipped.lost_bytes for result in reader.read_split(0, 0, target_bytes) for skipped in result.skipped]
        for target_bytes in (9999, 1 << 23)
    )
    assert small == large == pytest.approx(0.75 * len(data), rel=0.001 if compress is bytes else 0.1)


@pytest.mark.parametrize(
    ("compress", "min_bytes"), [(gzip.compress, 1 << 19), (zstd.compress, 2 << 20), (lzma.compress, 4 << 20)]
)
def test_open_decompressor_is_charged_to_the_memory_pool(tmp_path, compress, min_bytes):
    server = InProcessServer(tmp_path, threads=1)
    reader = open_record_reader(server, fl.read_text(write_files(tmp_path, compress((b"x" * 9999 + b"\n") * 600))))
    pool, results = server.dataset_manager.environment.memory_pool, reader.read_split(0, 0, 5 << 20)
    next(results)
    assert min_bytes <= pool.reserved_bytes <= 2 * min_bytes + (1 << 20)
    results.close()
    assert pool.reserved_bytes == 0


def write_to_bytes(write):
    write(output := io.BytesIO())
    return output.getvalue()


def write_zip(output):
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")


FRAME = pd.DataFrame({"x": [1, 2]})
OTHER_FILES = {
    "zip": write_to_bytes(write_zip),
    "read_parquet": write_to_bytes(FRAME.to_parquet),
    "Parquet": gzip.compress(write_to_bytes(FRAME.to_parquet)),
    "read_arrow": write_to_bytes(FRAME.to_feather),
    "read_npy": write_to_bytes(lambda output: np.save(output, [1])),
    "tar": gzip.compress(writers.encode_tar([("a.csv", b"x\n1\n")])),
    "encoding='utf-16'": "x\n1\n2\n".encode("utf-16"),
    "encoding='utf-16-be'": "x\n1\n2\n".encode("utf-16-be"),
    "encoding='utf-32'": "x\n1\n2\n".encode("utf-32"),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
}


@pytest.mark.parametrize("expected", OTHER_FILES)
@pytest.mark.parametrize(("reader", "text"), [(fl.read_csv, "x\n1\n"), (fl.read_jsonl, '{"x": 1}'), (fl.read_text, "")])
def test_file_of_another_type_is_unsupported_and_never_skipped(read, reader, text, expected):
    with pytest.raises(fl.InvalidArgumentError, match=f"part1 has the unsupported .*{expected}"):
        read(reader, text, OTHER_FILES[expected], **SKIP_ALL_ERRORS)


def test_json_is_not_read_as_csv(read):
    with pytest.raises(fl.InvalidArgumentError, match=r"unsupported.*read_jsonl"):
        read(fl.read_csv, '{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n')


def test_text_may_begin_like_a_signature(read):
    words = ["PAR1,PAR2", "ORC army", "ARROW1", "GIF89a", "PK"]
    assert get_column(read(fl.read_text, *words), "text") == words
