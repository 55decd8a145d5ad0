"""on_error="skip": the limit on the fraction of skipped rows, and their count on the client."""

import gzip
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import feedline as fl
from support.in_process import InProcessServer
from support.media import encode_image
from support.values import flatten_batches
from support.writers import encode_tar, encode_tfrecord

IMAGE = encode_image(Image.new("L", (2, 2)))


@pytest.fixture(params=["jsonl", "images"])
def make_dataset(request, tmp_path):
    """Creates a dataset of `row_count` rows, of which those at `corrupt_rows` are corrupt."""

    def make(row_count, corrupt_rows, **options):
        if request.param == "images":
            images = np.array([IMAGE[:20] if row in corrupt_rows else IMAGE for row in range(row_count)], object)
            rows = fl.from_arrays({"value": np.arange(row_count), "image": images})
            return rows.decode_image("image", on_error="skip", **options).select("value")
        lines = ('{"value": \n' if row in corrupt_rows else f'{{"value": {row}}}\n' for row in range(row_count))
        (tmp_path / "rows.jsonl").write_text("".join(lines))
        return fl.read_jsonl("rows.jsonl", schema={"value": "int64"}, on_error="skip", **options)

    return make


@pytest.mark.parametrize(
    ("row_count", "corrupt_count", "max_error_rate", "is_allowed"),
    [
        (400, 20, None, True),
        (400, 21, None, False),
        (400, 399, None, False),
        (4, 2, None, True),
        (4, 3, None, False),
        (100, 30, 0.3, True),
        (100, 31, 0.3, False),
        (100, 1, 0, False),
    ],
)
def test_stream_fails_past_the_error_rate(local, make_dataset, row_count, corrupt_count, max_error_rate, is_allowed):
    dataset = make_dataset(row_count, range(1, 1 + corrupt_count), max_error_rate=max_error_rate)
    stream = local.stream(local.describe(dataset).name)
    if is_allowed:
        assert (len([*stream]), stream.skipped_row_count) == (row_count - corrupt_count, corrupt_count)
    else:
        with pytest.raises(fl.DataLossError, match="max_error_rate"):
            list(stream)


def test_infinite_stream_of_corrupt_rows_fails(local):
    rows = fl.from_arrays({"image": [IMAGE[:20]]}).repeat().decode_image("image", on_error="skip")
    with pytest.raises(fl.DataLossError, match="max_error_rate"):
        local.read(rows)


def test_count_is_the_same_on_every_rank_and_after_a_resume(tmp_path, make_dataset):
    local = InProcessServer(tmp_path, block_bytes=100)
    local.create("ds", make_dataset(200, {3, 50, 199}).repeat(2).batch(10))
    ranks = [local.stream("ds", rank=rank, world_size=2, tail="uneven") for rank in range(2)]
    assert sum(len(flatten_batches(stream)) for stream in ranks) == 394
    assert [stream.skipped_row_count for stream in ranks] == [6, 6]
    first = local.stream("ds")
    assert len([*islice(first, 10)]) == 10
    resumed = local.stream("ds", state=first.state_dict())
    assert (len(flatten_batches(resumed)), resumed.skipped_row_count) == (294, 6)


def test_count_survives_a_restart_of_the_server(start_server, make_dataset):
    server = start_server("--block-bytes=100")
    with server.client() as client:
        client.create("ds", make_dataset(2000, {3, 1999}))
        stream = client.stream("ds")
        assert len([*islice(stream, 20)]) == 20
        server.restart()
        assert (len([*stream]), stream.skipped_row_count) == (1978, 2)


def test_higher_rate_keeps_positions_valid(local, make_dataset):
    local.create("ds", make_dataset(100, range(50, 100)))
    state = local.stream("ds", start=2).state_dict()
    local.create("ds", make_dataset(100, range(50, 100), max_error_rate=0.5))
    assert len([*local.stream("ds", state=state)]) == 48


def test_unreadable_files_count_by_their_size(local, tmp_path):
    for index in range(10):
        pq.write_table(pa.table({"value": range(1000)}), path := tmp_path / f"{index}.parquet")
        if index < 3:
            path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(fl.DataLossError, match="max_error_rate"):
        local.read(fl.read_parquet("*.parquet", on_error="skip").batch(1000))
    assert len(local.read(fl.read_parquet("*.parquet", on_error="skip", max_error_rate=0.35).batch(1000))) == 7


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_unreadable_remainder_of_a_file_counts_by_its_size(local, tmp_path, compress):
    records = [np.random.default_rng(seed).bytes(1000) for seed in range(3000)]
    (tmp_path / "rows").write_bytes(
        compress(encode_tfrecord(records[:100]) + bytes(12) + encode_tfrecord(records[100:]))
    )
    with pytest.raises(fl.DataLossError, match="max_error_rate"):
        local.read(fl.read_tfrecord("rows", on_error="skip").batch(1000))


@pytest.mark.parametrize("options", [{"max_error_rate": 0.1}, {"on_error": "skip", "max_error_rate": 1.5}])
def test_invalid_rate_is_refused(local, tmp_path, options):
    (tmp_path / "a.txt").write_bytes(IMAGE)
    for dataset in (fl.read_text("a.txt", **options), fl.read_files("a.txt").decode_image("data", **options)):
        with pytest.raises(fl.InvalidArgumentError, match="max_error_rate"):
            local.describe(dataset)


def test_explicit_default_does_not_change_the_fingerprint(local, tmp_path):
    (tmp_path / "a.png").write_bytes(IMAGE)
    explicit = fl.read_files("a.png", on_error="error").decode_image("data", on_error="error")
    assert (
        local.describe(explicit).fingerprint == local.describe(fl.read_files("a.png").decode_image("data")).fingerprint
    )


def test_padding_of_a_tar_file_is_not_counted_as_lost_rows(local, tmp_path):
    data = bytearray(encode_tar([(f"{index}.txt", b"text") for index in range(6)]))
    data[5 * 1024] ^= 1
    (tmp_path / "a.tar").write_bytes(data)
    assert len(local.read(fl.read_webdataset("a.tar", on_error="skip"))) == 4
