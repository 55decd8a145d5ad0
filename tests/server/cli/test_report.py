"""`feedline report`. One test renders its page in a real browser."""

import base64
import datetime
import io
import os
import subprocess
import wave
from collections import Counter
from html.parser import HTMLParser

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import feedline as fl
from feedline.schema import BINARY_DTYPES, DTYPES, ColumnType, to_numpy_dtype
from feedline_server.cli.reporting import graph
from feedline_server.cli.reporting.histograms import summarize_column
from feedline_server.cli.reporting.sample import Sample
from feedline_server.cli.reporting.thumbnails import create_thumbnails
from support.media import encode_audio, encode_gray_video, encode_image, from_files
from support.servers import require_program

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

MARKUP = "</title></style></svg><script>document.title='run'</script><img src=x>\"'`{{7*7}}\x1b[2J"
RED, GREEN = (250, 10, 10), (10, 250, 10)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = Counter(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def create_report(get_output, client, tmp_path):
    def create_report(ds, name="ds", seconds=200):
        client.create(name, ds, replace=True)
        get_output("report", name, "-o", tmp_path / "report.html", "--seconds", seconds)
        return Page((tmp_path / "report.html").read_text())

    return create_report


def render_in_chromium(directory):
    """Returns the page's DOM and a screenshot."""
    offline_flags = [
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags = ["--headless", "--disable-gpu", "--disable-sync", *offline_flags, *["--no-sandbox"] * (os.geteuid() == 0)]
    flags += [f"--user-data-dir={directory}/browser", "--window-size=1280,2400", f"--screenshot={directory}/page.png"]
    command = [require_program("chromium"), *flags, "--dump-dom", (directory / "report.html").as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)
    return Page(result.stdout), np.asarray(Image.open(directory / "page.png").convert("RGB")).astype(int)


def count_pixels(color, pixels):
    return int((np.abs(pixels - color).max(axis=-1) < 8).sum())


def test_page_shows_images_and_escapes_data_in_chromium(create_report, tmp_path):
    red, green = (encode_image(Image.new("RGB", (96, 96), color)) for color in (RED, GREEN))
    ds = fl.from_arrays({MARKUP: [MARKUP] * 2, "file": [red] * 2, "pixels": [green] * 2, "svg": [b"<svg/>"] * 2})
    pipeline = ds.decode_image("pixels", size=96, color="bgr").batch(2).to_proto()
    pipeline.nodes[-1].id = MARKUP
    written_page = create_report(pipeline, name="<i>ds<br>")
    assert all(source.startswith(("data:", "#")) for source in written_page.sources)

    page, pixels = render_in_chromium(tmp_path)
    assert [page.tags[tag] for tag in ("script", "br", "img", "style")] == [0, 0, 4, 1]
    assert page.text.count(MARKUP.replace("\x1b", r"\x1b")) >= 5
    assert "<i>ds<br> · Feedline report" in page.text
    assert count_pixels(RED, pixels) == pytest.approx(2 * 96 * 96, rel=0.05)
    assert count_pixels(GREEN, pixels) == pytest.approx(2 * 96 * 96, rel=0.05)


def test_page_shows_annotations_audio_video_and_dates_in_chromium(create_report, server, tmp_path):
    (ids := np.zeros((96, 96), np.uint8))[:48] = 1
    time = datetime.datetime(2026, 3, 1, 12, 30, 10, tzinfo=datetime.UTC)
    pq.write_table(
        pa.table({"time": [time], "day": [time.date()], "boxes": [[[8, 60, 40, 90]]]}), server.directory / "t.parquet"
    )
    files = from_files(
        image=[encode_image(Image.new("RGB", (96, 96)))],
        mask=[encode_image(Image.fromarray(ids))],
        speech=[encode_audio(np.full(8000, 0.5), 8000)],
        video=[encode_gray_video([40, 0, 0, 90, 0, 0, 140, 0, 0, 190])],
    )
    ds = fl.zip(fl.read_parquet("t.parquet"), files).decode_image("image", masks="mask", boxes="boxes")
    ds = ds.decode_audio("speech").decode_video("video", frame_count=10, size=32)
    written_page = create_report(
        ds.select("image", "video", "speech", "speech_sample_rate", "time", "day", "mask", "boxes")
    )
    (uri,) = [source for source in written_page.sources if source.startswith("data:audio/wav")]
    with wave.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))) as audio:
        assert (audio.getframerate(), audio.getnframes(), audio.readframes(1)) == (
            8000,
            8000,
            (16384).to_bytes(2, "little"),
        )

    page, pixels = render_in_chromium(tmp_path)
    assert page.tags["audio"] == 1
    assert page.text.count("2026-03-01 12:30:10 UTC") >= 2
    assert "20513" not in page.text.replace(",", "")  # The date's integer.
    assert count_pixels((0, 41, 140), pixels) == pytest.approx(48 * 96, rel=0.1)  # The mask's color on black.
    assert count_pixels((255, 230, 0), pixels) == pytest.approx(4 * (32 + 30) - 16, rel=0.2)
    assert all(count_pixels((level,) * 3, pixels) > 3500 for level in (40, 90, 140, 190))


def create_extreme_values(dtype):
    if dtype in BINARY_DTYPES:
        return np.array(["", "é\0", None] if dtype == "string" else [b"", b"\xff\0", None], object)
    if dtype == "bool":
        return np.array([True, False, True])
    numpy_dtype = to_numpy_dtype(dtype)
    if numpy_dtype.kind in "iu":
        return np.array([np.iinfo(numpy_dtype).min, np.iinfo(numpy_dtype).max, 1], numpy_dtype)
    return np.array([ml_dtypes.finfo(numpy_dtype).min, ml_dtypes.finfo(numpy_dtype).max, np.nan], numpy_dtype)


@pytest.mark.parametrize("is_batched", [False, True])
def test_report_summarizes_every_dtype_and_layout(create_report, is_batched):
    ds = fl.from_arrays({dtype: create_extreme_values(dtype) for dtype in DTYPES})
    lists = fl.from_arrays({f"{dtype} list": np.resize(create_extreme_values(dtype), 5) for dtype in DTYPES}).batch(2)
    nested = fl.from_arrays({"nested": np.arange(11)}).batch(2).batch(2)
    shaped = fl.from_arrays({"grid": np.ones((2, 2, 3))}).concatenate(fl.from_arrays({"grid": np.ones((1, 4, 1))}))
    sparse = fl.from_sparse([[0, 1], [0, 10**11], [2, 5]], [1.5, np.inf, 2], (3, 10**12))
    ds = fl.zip(ds, lists, nested, sparse)
    page = create_report(ds.batch(2) if is_batched else fl.zip(ds, shaped))
    assert page.tags["article"] == 2 * len(DTYPES) + 2 + (not is_batched)
    for expected_text in (
        "-9,223,372,036,854,775,808 to 9,223,372,036,854,775,807",
        "1 NaN",
        "1 infinite",
        "1 missing",
    ):
        assert expected_text in page.text
    for expected_text in ("entries in a row 0 to 2", "length 1 to 2", "values in a row 3 to 4", "first 3 rows"):
        assert expected_text in page.text


def test_report_stays_small_for_2000_columns_and_200_nodes(create_report, tmp_path):
    ds = fl.from_arrays({f"c{index}": np.arange(20.0) for index in range(2000)})
    for _ in range(198):
        ds = ds.skip(0)
    page = create_report(ds.batch(8))
    assert (page.tags["article"], page.tags["rect"]) == (2000, 200)
    assert (tmp_path / "report.html").stat().st_size < 5 << 20


def test_report_handles_empty_infinite_and_stalled_datasets(create_report):
    assert "The dataset is empty." in create_report(fl.range(0).batch(3)).text
    assert "first 10,000 rows" in create_report(fl.range(7).repeat(5000).batch(4096)).text
    assert "infinite length" in create_report(fl.range(7).repeat().batch(4096), seconds=0.1).text
    assert "No row arrived in time" in create_report(fl.range(2**60).filter("value < 0"), seconds=0.1).text


def test_missing_output_directory_is_rejected_before_reading(run_command, tmp_path):
    assert "does not exist" in run_command("report", "any", "-o", tmp_path / "none/report.html").stderr


def test_sample_of_large_rows_is_bounded_by_bytes(local):
    sample = Sample(local.describe(fl.from_arrays({"x": np.zeros((1, 1 << 20), np.uint8)})))
    assert [sample.add({"x": np.zeros(1 << 20, np.uint8)}) for _ in range(64)] == [True] * 63 + [False]


@pytest.mark.parametrize(
    ("values", "counts"),
    [
        (np.array([1, 1, 3], np.int8), [2, 0, 1]),
        (np.arange(-128, 128).astype(np.int8), [8] * 32),
        (np.array([2**64 - 1, 2**64 - 2, 2**64 - 1], np.uint64), [1, 2]),
        (np.array([-1.7e308, 1.7e308, np.nan]), [1, *[0] * 30, 1]),
        (np.array([0, 5e-324]), [1, *[0] * 30, 1]),
        (np.full(3, 0.1, np.float16), [3]),
        (np.array([np.nan, np.inf]), None),
    ],
)
def test_histogram_bins_extreme_values(values, counts):
    summary = summarize_column([*values], ColumnType(values.dtype.name), ())
    assert [histogram.counts for histogram in summary.histograms] == [counts] * bool(counts)


def get_thumbnail_colors(value):
    data = (base64.b64decode(thumbnail.uri.partition(",")[2]) for thumbnail in create_thumbnails(value))
    return [Image.open(io.BytesIO(encoded)).convert("RGB").getpixel((0, 0)) for encoded in data]


def test_thumbnails_are_created_only_for_image_values():
    image = np.full((8, 9, 3), RED, np.uint8)
    normalized = np.where(image > 100, 2.5, -2.5).astype(ml_dtypes.bfloat16)
    for value in (image, image.transpose(2, 0, 1), image / 255, encode_image(Image.fromarray(image), "TIFF")):
        assert get_thumbnail_colors(value) == [RED]
    assert get_thumbnail_colors(normalized) == [(255, 0, 0)]
    assert get_thumbnail_colors(np.stack([image] * 9)) == [RED] * 4
    assert get_thumbnail_colors(image[..., 0]) == [(250, 250, 250)]
    assert get_thumbnail_colors(np.full((8, 8), np.nan)) == [(0, 0, 0)]
    noise = encode_image(Image.effect_noise((64, 64), 50))
    huge = encode_image(Image.new("1", (10_000, 10_000)))
    for value in (np.ones((32, 100)), np.ones((9, 9), int), image[:2], image[:0], noise[:200], huge, b"", "text", None):
        assert get_thumbnail_colors(value) == []


@pytest.mark.parametrize("seed", range(20))
def test_layout_has_no_overlap_and_edges_point_down(seed):
    random = np.random.default_rng(seed)
    inputs = [random.integers(index, size=random.integers(3)).tolist() if index else [] for index in range(30)]
    inputs.append(sorted(set(range(30)).difference(*inputs)))
    layout = graph.compute_layout(inputs)
    assert len(set(layout.corners)) == len(inputs)
    assert all(
        layout.corners[input_index][1] < y
        for node_inputs, (_, y) in zip(inputs, layout.corners, strict=True)
        for input_index in node_inputs
    )
    assert all(x + graph.BOX_WIDTH <= layout.width and y < layout.height for x, y in layout.corners)
