"""decode_image, on real photographs and against Pillow."""

import io
import struct
from itertools import islice

import numpy as np
import pytest
from PIL import Image, ImageOps

import feedline as fl
from feedline_server.vision.crops import RANDOM_VALUE_COUNT, sample_random_box
from support.in_process import InProcessServer
from support.media import encode_image, load_photo

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CAT = load_photo("chelsea.png")
JPEG = encode_image(CAT, "JPEG", quality=90)


def make_dataset(*files):
    return fl.from_arrays({"image": np.array(files, object)})


def decode_with_pillow(data, mode="RGB"):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode)


def compute_errors(actual, expected):
    expected = np.atleast_3d(np.asarray(expected))
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected)


@pytest.fixture
def decode(local):
    return lambda data, **options: local.read_elements(make_dataset(data).decode_image("image", **options))[0]["image"]


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *[("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")],
        ("JPEG", "RGB", {"progressive": True, "subsampling": 0, "comment": b"\xff\xc0\0\x11\x08\xff\xff\xff\xff"}),
        *[("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        ("PNG", "P", {"transparency": 3}),
        *[("WEBP", mode, {"lossless": lossless}) for mode in ("RGB", "RGBA") for lossless in (False, True)],
    ],
)
def test_every_format_and_mode_decodes_as_in_pillow(decode, tmp_path, format, mode, options):
    image = CAT.convert(mode)
    if "A" in mode:
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    data = encode_image(image, format, **options)
    assert compute_errors(decode(data), decode_with_pillow(data)).max() <= 2 * (mode == "CMYK")
    assert compute_errors(decode(data, color="bgr")[..., ::-1], decode_with_pillow(data)).max() <= 2 * (mode == "CMYK")
    assert compute_errors(decode(data, color="gray"), decode_with_pillow(data, "L")).mean() < 1.5
    with pytest.raises(fl.ResourceExhaustedError, match=r"is 451 by 300.*--max-image-pixels"):
        InProcessServer(tmp_path, max_image_pixels=451 * 300 - 1).read_elements(
            make_dataset(data).decode_image("image")
        )


def test_sixteen_bits_are_scaled_to_eight(decode):
    gray = np.asarray(load_photo("camera.png"))
    assert (
        compute_errors(decode(encode_image(Image.fromarray(gray.astype(np.uint16) * 257)), color="gray"), gray).max()
        == 0
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_before_crop(decode, format, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    data = encode_image(CAT.resize((192, 144)), format, exif=exif)
    assert compute_errors(decode(data), decode_with_pillow(data)).max() == 0
    # Small enough for a JPEG to be reduced as it is decoded.
    fitted = ImageOps.fit(decode_with_pillow(data), (12, 12), Image.Resampling.BILINEAR)
    assert compute_errors(decode(data, size=12, crop="center"), fitted).max() <= 3


@pytest.mark.parametrize("name", ["astronaut.png", "rocket.jpg", "camera.png"])
@pytest.mark.parametrize("size", [(224, 224), (97, 301), (700, 650), (1, 1), (3, 900)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_resize_matches_pillow(decode, name, size, interpolation):
    image, filter = load_photo(name), Image.Resampling[interpolation.upper()]
    color = "gray" if image.mode == "L" else "rgb"
    actual = decode(encode_image(image, compress_level=0), size=size, interpolation=interpolation, color=color)
    # In floats, since Pillow otherwise rounds and clips between its two passes.
    exact = np.dstack([band.convert("F").resize(size[::-1], filter) for band in image.split()]).clip(0, 255)
    assert compute_errors(actual, exact).max() < 0.51
    assert compute_errors(actual, image.resize(size[::-1], filter)).mean() <= 1


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (50, 1), (2, 3)])
@pytest.mark.parametrize("options", [{}, {"crop": "center"}, {"crop": "random"}, {"interpolation": "bicubic"}])
def test_tiny_and_thin_images_keep_their_color(decode, shape, options):
    pixels = decode(encode_image(Image.new("RGB", shape, (9, 130, 255))), size=(5, 7), flip=True, **options)
    assert pixels.tolist() == [[[9, 130, 255]] * 7] * 5


def test_antialiasing_is_on_unless_turned_off(decode):
    stripes = encode_image(Image.fromarray(np.tile(np.array([0, 255, 0], np.uint8), (30, 100))))
    assert set(decode(stripes, size=(10, 100))[:, 1:-1].ravel()) == {85}
    assert set(decode(stripes, size=(10, 100), antialias=False).ravel()) == {255}


def test_a_large_jpeg_that_is_reduced_while_decoding_stays_close(decode):
    data = encode_image(load_photo("retina.jpg").crop((0, 0, 1408, 1400)), "JPEG", quality=95)
    for side in (224, 100, 50):
        errors = compute_errors(
            decode(data, size=side), decode_with_pillow(data).resize((side, side), Image.Resampling.BILINEAR)
        )
        assert errors.mean() < 0.5
        assert errors.max() <= 4


def test_center_crop_matches_resize_then_crop(decode):
    resized = decode_with_pillow(JPEG).resize((384, 256), Image.Resampling.BILINEAR)
    assert (
        compute_errors(decode(JPEG, size=224, crop="center", resize=256), resized.crop((80, 16, 304, 240))).max() <= 1
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (np.float16, 2e-3), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("size", [None, (50, 70)])
def test_normalization_applies_in_any_dtype_and_channel_order(decode, dtype, tolerance, channels_first, size):
    unnormalized = decode(JPEG, size=size, dtype="float32")
    assert compute_errors(255 * unnormalized, decode(JPEG, size=size)).max() < 0.51
    actual = decode(JPEG, size=size, mean=MEAN, std=STD, dtype=dtype, channels_first=channels_first)
    assert actual.dtype.name == np.dtype(dtype or "float32").name
    assert (
        compute_errors(np.moveaxis(actual, 0, 2) if channels_first else actual, (unnormalized - MEAN) / STD).max()
        < tolerance
    )


def test_random_crops_are_boxes_of_the_image_and_half_are_flipped(local):
    """Red is x and green is y, so each output pixel encodes its source position."""
    gradient = encode_image(
        Image.fromarray(np.dstack([*np.mgrid[:200, :250][::-1], np.zeros((200, 250))]).astype(np.uint8))
    )
    dataset = (
        make_dataset(gradient)
        .repeat(400)
        .decode_image("image", size=32, crop="random", flip=True, dtype="float32")
        .batch(400)
    )
    images = 255 * local.read_elements(dataset)[0]["image"]
    widths, heights = 2 * (images[:, 0, 24, 0] - images[:, 0, 8, 0]), 2 * (images[:, 24, 0, 1] - images[:, 8, 0, 1])
    areas, aspect_ratios = abs(widths) * heights / (200 * 250), abs(widths) / heights
    assert 170 < (widths < 0).sum() < 230
    assert 0.075 < areas.min() < 0.1
    assert 0.9 < areas.max() < 1.01
    assert 0.73 < aspect_ratios.min() < 0.77
    assert 1.3 < aspect_ratios.max() < 1.37
    assert np.allclose(images[:, 15:17, 15:17, :2].mean((0, 1, 2)), (124.5, 99.5), atol=5)


def test_random_box_matches_golden_values():
    assert sample_random_box(375, 500, (0.08, 1), (3 / 4, 4 / 3), [0.3, 0.6] * (RANDOM_VALUE_COUNT // 2)) == (
        37,
        141,
        251,
        266,
    )
    assert sample_random_box(10, 500, (0.9, 1), (3 / 4, 4 / 3), [0.5] * RANDOM_VALUE_COUNT) == (0, 243, 10, 13)


def test_augmentation_is_the_same_on_any_threads_and_after_a_resume(tmp_path):
    files = [
        encode_image(load_photo(name).convert("RGB"), "JPEG") for name in ("chelsea.png", "coffee.png", "camera.png")
    ]
    options = {"size": 48, "crop": "random", "flip": True, "mean": MEAN, "std": STD, "channels_first": True}
    serial_server, parallel_server = (
        InProcessServer(tmp_path, threads=1),
        InProcessServer(tmp_path, threads=4, block_bytes=200_000),
    )

    def read_images(server, max_batches=None, **stream_options):
        stream = server.stream("ds", **stream_options)
        return [row.tobytes() for batch in islice(stream, max_batches) for row in batch["image"]], stream.state_dict()

    for on_error in ("error", "skip"):  # Parallel blocks, or sequential blocks with parallel slices.
        dataset = (
            make_dataset(*files * 4).shuffle().decode_image("image", on_error=on_error, **options).repeat(3).batch(4)
        )
        for server in (serial_server, parallel_server):
            server.create("ds", dataset, replace=True)
        expected, _ = read_images(serial_server)
        assert len(set(expected)) == 36
        assert read_images(parallel_server)[0] == expected
        before, state = read_images(parallel_server, 4)
        assert before + read_images(serial_server, state=state)[0] == expected
        assert not set(read_images(parallel_server, epoch=1)[0]) & set(expected)


def test_different_seeds_give_different_crops_of_one_image(local):
    view = {"size": 16, "crop": "random"}
    dataset = (
        make_dataset(JPEG)
        .decode_image("image", output="a", keep=True, **view)
        .decode_image("image", output="b", seed=1, **view)
    )
    (element,) = local.read(dataset)
    assert sorted(element) == ["a", "b"]
    assert element["a"] != element["b"]


def test_the_pixel_limit_is_checked_before_decoding(local):
    frame = JPEG.index(b"\xff\xc0")
    huge = JPEG[: frame + 5] + struct.pack(">HH", 30_000, 30_000) + JPEG[frame + 9 :]
    local.create("ds", make_dataset(huge).decode_image("image", size=8, on_error="skip"))
    with pytest.raises(fl.ResourceExhaustedError, match=r"row 0 .* 900,000,000, over the limit of 100,000,000"):
        list(local.stream("ds"))


CORRUPT_FILES = [
    None,
    b"",
    b"GIF89a",
    JPEG[:40],
    JPEG[:-5000],
    encode_image(CAT)[:20],
    encode_image(CAT)[:9000],
    encode_image(CAT, "WEBP")[:900],
]


@pytest.mark.parametrize("data", CORRUPT_FILES, ids=range(len(CORRUPT_FILES)))
def test_corrupt_image_error_names_row_and_path(local, data):
    dataset = fl.from_arrays({"image": np.array([JPEG, data], object), "path": np.array(["a.jpg", "b.jpg"])})
    with pytest.raises(fl.DataLossError, match=r"decode_image.*row 1 of column 'image' \(path 'b.jpg'\).*on_error"):
        local.read(dataset.decode_image("image", size=4))


@pytest.mark.parametrize("size", [None, 4])
def test_corrupt_images_can_be_skipped(local, caplog, size):
    dataset = (
        make_dataset(JPEG, *CORRUPT_FILES, JPEG)
        .enumerate()
        .decode_image("image", size=size, on_error="skip", max_error_rate=1)
    )
    assert [element["index"] for element in local.read_elements(dataset)] == [0, len(CORRUPT_FILES) + 1]
    assert f"{len(CORRUPT_FILES)} skipped" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (0, 4)}, "size is"),
        ({"size": (4, 4, 3)}, "size is"),
        ({"crop": "random"}, "crop only applies with size="),
        ({"size": 4, "crop": "middle"}, "'center', 'random'"),
        ({"size": 4, "scale": (0.5, 1)}, "scale only applies with crop='random'"),
        ({"size": 4, "crop": "random", "scale": (0.5, 2)}, "scale is"),
        ({"size": 4, "crop": "random", "ratio": (float("nan"), 2)}, "ratio is"),
        ({"size": 8, "crop": "center", "resize": 4}, "resize is 4; it must be at least 8"),
        ({"mean": (123.7, 116.3, 103.5)}, "divided by 255"),
        ({"std": 0}, "std is"),
        ({"mean": MEAN, "color": "gray"}, "each of the 1 channels"),
        ({"mean": MEAN, "dtype": "uint8"}, "a float dtype"),
        ({"keep": True}, "column 'image' already"),
    ],
)
def test_invalid_spec_is_rejected_at_creation(local, options, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.describe(make_dataset(JPEG).decode_image("image", **options))


def test_explicit_defaults_do_not_change_fingerprint(local):
    implicit = make_dataset(JPEG).decode_image("image", size=8, crop="random", mean=0.5)
    defaults = {"scale": (0.08, 1), "mean": [0.5] * 3, "std": 1, "dtype": "float32", "output": "image"}
    explicit = make_dataset(JPEG).decode_image("image", size=(8, 8), crop="random", **defaults)
    assert local.describe(implicit).fingerprint == local.describe(explicit).fingerprint
