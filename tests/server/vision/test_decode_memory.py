"""Large image decodes count against --max-memory."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.v1.vision_pb2 import DecodeImage
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.common.settings import MIB, Settings
from feedline_server.media import decode_memory
from feedline_server.media.decode_memory import reserve_decode_memory
from feedline_server.media.stage import StageContext
from feedline_server.runtime.memory_pool import MemoryPool
from feedline_server.vision.decoding import ImageDecoder
from support.in_process import InProcessServer
from support.media import encode_image

#: 12 MiB of pixels.
LARGE_PNG = encode_image(Image.new("L", (2048, 2048)))


def make_decoder(pool, size=()):
    options = {"color": "rgb", "dtype": "uint8", "mean": [0] * 3, "std": [1] * 3, "decoder_version": 2}
    spec = DecodeImage(column="image", output="image", size=size, on_error="error", **options)
    return ImageDecoder(spec, StageContext("decode_image", Settings(), pool))


def decode_images(decoder, count):
    return decoder(Block(count, {"image": BinaryColumn.from_values([LARGE_PNG] * count)}), np.arange(count), 0)


def test_decode_over_max_memory_fails_its_stream(tmp_path):
    dataset = fl.from_arrays({"image": np.array([LARGE_PNG], object)}).decode_image("image", size=4)
    with pytest.raises(fl.ResourceExhaustedError, match=r"row 0 of column 'image' needs .* to decode.*--max-memory"):
        InProcessServer(tmp_path, max_memory=20 * MIB).read(dataset)


def test_decode_in_a_worker_is_not_charged():
    decoder = make_decoder(MemoryPool(Settings(max_memory=20 * MIB)), size=(4, 4))
    assert decode_images(pickle.loads(pickle.dumps(decoder)), 1).row_count == 1


def test_only_images_that_keep_their_size_accumulate():
    pool = MemoryPool(Settings(max_memory=40 * MIB))
    assert decode_images(make_decoder(pool, size=(4, 4)), 3).row_count == 3
    with pytest.raises(fl.ResourceExhaustedError, match="row 2 of column"):
        decode_images(make_decoder(pool), 3)
    assert pool.reserved_bytes == 0


def test_decode_waits_for_memory_of_another_decode(monkeypatch):
    pool, is_waiting = MemoryPool(Settings(max_memory=100)), threading.Event()

    @contextmanager
    def report_wait():
        is_waiting.set()
        yield

    def get_bytes_reserved_during_decode():
        with reserve_decode_memory(pool, 70):
            return pool.reserved_bytes

    monkeypatch.setattr(decode_memory, "blocking", report_wait)
    with ThreadPoolExecutor(1) as executor, reserve_decode_memory(pool, 60):
        future = executor.submit(get_bytes_reserved_during_decode)
        assert is_waiting.wait(60)
    assert future.result() == 70
