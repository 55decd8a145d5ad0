"""decode_image on each format: masks, 16 bits, orientation, and the difference between corrupt and unsupported."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import feedline as fl
from support.in_process import InProcessServer
from support.media import encode_image, load_photo
from support.stored_plans import store_as_format_1

CAT = load_photo("chelsea.png").resize((40, 24))
CAT.info.clear()
JPEG, PNG = encode_image(CAT, "JPEG"), encode_image(CAT)
IDS = np.array([[0, 1], [15, 255]], np.uint8)
LEVELS = np.arange(65536, dtype=np.uint16).reshape(128, 512)
COLOR_LEVELS = np.dstack([LEVELS, LEVELS[::-1], LEVELS[:, ::-1]])


def make_dataset(*files):
    return fl.from_arrays({"image": np.array(files, object), "index": np.arange(len(files))})


@pytest.fixture
def decode(local):
    return lambda data, **options: local.read_elements(make_dataset(data).decode_image("image", **options))[0]["image"]


def decode_with_pillow(data, mode="RGB"):
    return np.atleast_3d(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode))


def encode_tiff(array, **options):
    tifffile.imwrite(buffer := io.BytesIO(), array, **options)
    return buffer.getvalue()


def make_png_chunk(chunk_type, body):
    return len(body).to_bytes(4) + chunk_type + body + zlib.crc32(chunk_type + body).to_bytes(4)


def make_jpeg_segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def make_palette_image(ids, color_count=256):
    image = Image.fromarray(ids)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 3 * color_count).tolist())
    return image


def encode_animation(format):
    return encode_image(CAT, format, save_all=True, append_images=[CAT.rotate(30)], lossless=True)


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *[(format, mode, {}) for format in ("BMP", "GIF", "TIFF") for mode in ("1", "L", "P", "RGB", "RGBA")],
        *[("TIFF", mode, {}) for mode in ("LA", "CMYK")],
        *[("TIFF", "RGB", {"compression": name}) for name in ("tiff_lzw", "tiff_adobe_deflate", "jpeg", "zstd")],
        ("TIFF", "1", {"compression": "group4"}),
        ("TIFF", "RGB", {"big_tiff": True}),
        ("GIF", "P", {"transparency": 3, "interlace": True}),
        ("MPO", "RGB", {"save_all": True, "append_images": [CAT.rotate(30)]}),
    ],
)
def test_bmp_gif_and_tiff_are_decoded(decode, tmp_path, format, mode, options):
    image = CAT.convert(mode)
    if "A" in mode:
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    data = encode_image(image, format, **options)
    expected = decode_with_pillow(data)
    assert np.array_equal(decode(data), expected)
    assert np.array_equal(decode(data, color="bgr", channels_first=True), expected.transpose(2, 0, 1)[::-1])
    assert np.abs(decode(data, color="gray").astype(int) - decode_with_pillow(data, "L")).mean() < 1
    assert decode(data, size=(5, 7), color="bgr").shape == (5, 7, 3)
    with pytest.raises(fl.ResourceExhaustedError, match="is 40 by 24"):
        InProcessServer(tmp_path, max_image_pixels=40 * 24 - 1).read_elements(make_dataset(data).decode_image("image"))


def encode_4_bit_gray_png():
    header = make_png_chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 2, 4, 0, 0, 0, 0))
    return PNG[:8] + header + make_png_chunk(b"IDAT", zlib.compress(b"\0\x01\0\x7f")) + PNG[-12:]


MASKS = {
    **{f"palette {format}": (encode_image(make_palette_image(IDS), format), IDS) for format in ("PNG", "BMP", "TIFF")},
    **{f"gray {format}": (encode_image(Image.fromarray(IDS), format), IDS) for format in ("PNG", "BMP", "TIFF")},
    **{
        f"1-bit {format}": (encode_image(Image.fromarray(IDS > 1), format), IDS > 1)
        for format in ("PNG", "BMP", "TIFF")
    },
    "palette GIF": (encode_image(make_palette_image(IDS), "GIF", optimize=False), IDS),
    "transparent palette": (encode_image(make_palette_image(IDS), transparency=15), IDS),
    "2-bit palette": (encode_image(make_palette_image(IDS % 4, 4)), IDS % 4),
    "4-bit gray": (encode_4_bit_gray_png(), [[0, 1], [7, 15]]),
    "gray with alpha": (encode_image(Image.fromarray(IDS).convert("LA")), IDS),
    "equal channels": (encode_image(Image.fromarray(IDS).convert("RGB")), IDS),
    "lossless WebP": (encode_image(Image.fromarray(IDS), "WEBP", lossless=True), IDS),
    "white is zero": (encode_tiff(IDS, photometric="miniswhite"), IDS),
    "16-bit PNG": (encode_image(Image.fromarray(IDS.astype(np.uint16))), IDS),
    "big-endian 16-bit TIFF": (encode_tiff(IDS.astype(np.uint16), byteorder=">"), IDS),
    "int32 TIFF": (encode_tiff(IDS.astype(np.int32)), IDS),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("dtype", [None, "int64"])
def test_color_index_gives_the_stored_ids(decode, name, dtype):
    data, expected = MASKS[name]
    ids = decode(data, color="index", dtype=dtype)
    assert (ids.dtype, ids.tolist()) == (dtype or "uint8", np.atleast_3d(expected).tolist())


@pytest.mark.parametrize("size", [(7, 5), (12, 20), (24, 40), (36, 60), (100, 33)])
def test_nearest_resize_matches_pillow(decode, size):
    mask = make_palette_image(np.random.default_rng(0).choice(IDS.ravel(), (24, 40)))
    for image, options in ((mask, {"color": "index"}), (CAT, {"interpolation": "nearest"})):
        expected = np.atleast_3d(image.resize(size[::-1], Image.Resampling.NEAREST))
        assert np.array_equal(decode(encode_image(image), size=size, **options), expected)
        assert np.array_equal(
            decode(encode_image(image), size=size, channels_first=True, **options)[0], expected[..., 0]
        )


def test_a_mask_gets_the_crop_and_flip_of_its_image(local):
    ids = np.kron(np.arange(0, 240, 10, np.uint8).reshape(4, 6), np.ones((25, 25), np.uint8))
    files = {"image": encode_image(Image.fromarray(ids)), "mask": encode_image(make_palette_image(ids))}
    options = {"size": 32, "crop": "random", "flip": True, "seed": 3, "antialias": False}
    dataset = fl.from_arrays({name: np.array([data] * 20, object) for name, data in files.items()})
    rows = local.read_elements(
        dataset.decode_image("image", color="gray", **options).decode_image("mask", color="index", **options)
    )
    assert all(np.isin(row["mask"], ids).all() and np.mean(row["mask"] == row["image"]) > 0.7 for row in rows)
    assert {row["mask"][0, 0, 0] > row["mask"][0, -1, 0] for row in rows} == {False, True}


def test_ids_over_255_need_a_wider_dtype(decode):
    data = encode_image(Image.fromarray(LEVELS))
    assert np.array_equal(decode(data, color="index", dtype="uint16")[..., 0], LEVELS)
    assert decode(encode_tiff(np.array([[2**31]], np.uint32)), color="index", dtype="int64").item() == 2**31
    with pytest.raises(fl.InvalidArgumentError, match="the id 65535, which does not fit uint8; give dtype="):
        decode(data, color="index", on_error="skip")


@pytest.mark.parametrize(
    "data",
    [PNG, encode_image(CAT, "BMP"), encode_image(CAT.convert("L"), "JPEG"), encode_image(CAT, "WEBP")],
    ids=range(4),
)
def test_color_index_rejects_an_image_without_ids(decode, data):
    with pytest.raises(fl.InvalidArgumentError, match="color='index' needs a lossless palette or gray image"):
        decode(data, color="index", on_error="skip")


UINT16_IMAGES = {
    "gray PNG": (encode_image(Image.fromarray(LEVELS)), "gray", LEVELS[..., None]),
    "gray PNG as RGB": (encode_image(Image.fromarray(LEVELS)), "rgb", np.dstack([LEVELS] * 3)),
    "RGB PNG": (cv2.imencode(".png", COLOR_LEVELS[..., ::-1])[1].tobytes(), "rgb", COLOR_LEVELS),
    "gray TIFF": (encode_tiff(LEVELS, byteorder=">"), "gray", LEVELS[..., None]),
    "gray TIFF as RGB": (encode_tiff(LEVELS, tile=(32, 32)), "rgb", np.dstack([LEVELS] * 3)),
    "RGB TIFF": (encode_tiff(COLOR_LEVELS, compression="zlib"), "bgr", COLOR_LEVELS[..., ::-1]),
    "RGBA TIFF": (encode_tiff(np.dstack([COLOR_LEVELS, LEVELS]), photometric="rgb"), "rgb", COLOR_LEVELS),
}


@pytest.mark.parametrize("name", UINT16_IMAGES)
def test_16_bit_images_keep_every_level(decode, name):
    data, color, expected = UINT16_IMAGES[name]
    assert np.array_equal(decode(data, color=color, dtype="uint16"), expected)
    assert np.array_equal(decode(data, color=color, dtype="uint16", size=(128, 512), interpolation="bicubic"), expected)
    assert np.array_equal(np.rint(decode(data, color=color, dtype="float32") * 65535), expected)
    assert np.allclose(decode(data, color=color, mean=0.5, std=0.25), (expected / 65535 - 0.5) / 0.25, atol=1e-6)
    assert np.array_equal(decode(data, color=color), expected >> 8)


def test_a_16_bit_image_is_resized_at_full_depth(decode):
    depths = np.random.default_rng(0).integers(0, 4096, (30, 50), np.uint16)
    expected = Image.fromarray(depths.astype(np.float32)).resize((21, 13), Image.Resampling.BILINEAR)
    resized = decode(encode_image(Image.fromarray(depths)), color="gray", dtype="uint16", size=(13, 21))
    assert np.abs(resized[..., 0] - np.asarray(expected)).max() < 0.51


def test_uint16_scales_an_8_bit_image_to_its_range(decode):
    assert np.array_equal(decode(PNG, dtype="uint16"), np.asarray(CAT, np.uint16) * 257)


def make_oriented_files(orientation):
    """Yields pairs of a file without metadata and the same file with the orientation in one metadata location."""
    tags = Image.Exif()
    tags[0x112] = orientation
    big_endian = tags.tobytes()
    little_endian = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, orientation, 0)
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="%d"/></x:xmpmeta>' % orientation
    hexadecimal = f"\nexif\n{len(big_endian):8}\n{big_endian.hex()}\n".encode()
    scan = JPEG.index(b"\xff\xda")
    xmp_segment = make_jpeg_segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + xmp)
    stale_xmp_segment = xmp_segment.replace(b'="%d"' % orientation, b'="3"')
    for data in [
        JPEG[:2] + make_jpeg_segment(0xE1, little_endian) + JPEG[2:],
        JPEG[:2] + make_jpeg_segment(0xE1, b"Exif\0\0" + big_endian) + JPEG[2:],
        JPEG[:2] + stale_xmp_segment + make_jpeg_segment(0xE1, big_endian) + JPEG[2:],
        JPEG[:scan] + make_jpeg_segment(0xE1, big_endian) + JPEG[scan:],
        JPEG[:2] + xmp_segment + JPEG[2:],
    ]:
        yield JPEG, data
    for chunk in [
        make_png_chunk(b"eXIf", big_endian),
        make_png_chunk(b"eXIf", little_endian[6:]),
        make_png_chunk(b"tEXt", b"Raw profile type exif\0" + hexadecimal),
        make_png_chunk(b"zTXt", b"Raw profile type APP1\0\0" + zlib.compress(hexadecimal)),
        make_png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp),
    ]:
        yield from ((PNG, PNG[:offset] + chunk + PNG[offset:]) for offset in (33, -12))
    # Pillow removes one prefix.
    for metadata in ({"exif": big_endian}, {"exif": b"Exif\0\0" + big_endian}, {"xmp": xmp}):
        yield PNG, encode_image(CAT, "WEBP", lossless=True, **metadata)
    yield PNG, encode_image(CAT, "TIFF", exif=tags)
    yield PNG, encode_image(CAT, "TIFF", exif=tags, compression="tiff_lzw")
    yield PNG, encode_tiff(np.asarray(CAT, np.uint16) * 257, extratags=[(0x112, "H", 1, orientation)])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_orientation_applies_wherever_it_is_stored(local, orientation):
    originals, files = zip(*make_oriented_files(orientation), strict=True)
    assert any(b"EXIF" in data and b"Exif\0\0" in data for data in files)
    for row in local.read_elements(make_dataset(*files).decode_image("image")):
        expected = Image.open(io.BytesIO(originals[row["index"]]))
        expected.getexif()[0x112] = orientation
        assert np.array_equal(row["image"], ImageOps.exif_transpose(expected)), row["index"]


def test_a_mask_is_rotated_like_an_image(decode):
    tags = Image.Exif()
    tags[0x112] = 6
    assert decode(encode_image(make_palette_image(IDS), exif=tags), color="index")[..., 0].tolist() == [
        [15, 0],
        [255, 1],
    ]


FRAME = JPEG.index(b"\xff\xc0")
UNSUPPORTED = {
    **{format: encode_image(CAT, format) for format in ("AVIF", "JPEG2000", "PPM", "TGA", "ICO", "QOI", "PCX", "PDF")},
    **{f"animated {format}": encode_animation(format) for format in ("GIF", "PNG", "WEBP", "TIFF")},
    "HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "JPEG XL": b"\xff\x0a\xfa\x7f\x01\x90\x08",
    "SVG": b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "12-bit JPEG": JPEG[: FRAME + 4] + b"\x0c" + JPEG[FRAME + 5 :],
    "hierarchical JPEG": JPEG[: FRAME + 1] + b"\xc5" + JPEG[FRAME + 2 :],
    "JPEG-LS": JPEG[: FRAME + 1] + b"\xf7" + JPEG[FRAME + 2 :],
    "wide PNG": encode_image(Image.new("1", (1_000_001, 1))),
    "BMP of a PNG": (bmp := encode_image(CAT, "BMP"))[:30] + b"\5" + bmp[31:54] + PNG,
    "PNG with a large private chunk": PNG[:33] + make_png_chunk(b"prVt", bytes(8_000_001)) + PNG[33:],
    "3-band gray TIFF": encode_tiff(
        np.zeros((3, 4, 4), np.uint8), photometric="minisblack", planarconfig="separate", compression="zlib"
    ),
    "float TIFF": encode_tiff(IDS.astype(np.float32)),
    "signed TIFF": encode_tiff(IDS.astype(np.int16)),
    "multispectral TIFF": encode_tiff(np.zeros((4, 4, 13), np.uint8), photometric="minisblack", planarconfig="contig"),
    "planar 16-bit TIFF": encode_tiff(np.zeros((3, 4, 4), np.uint16), photometric="rgb", planarconfig="separate"),
    "big-endian BigTIFF": encode_tiff(IDS, bigtiff=True, byteorder=">"),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
@pytest.mark.parametrize("on_error", ["error", "skip"])
def test_unsupported_image_is_neither_reported_as_corrupt_nor_skipped(local, name, on_error):
    with pytest.raises(fl.InvalidArgumentError, match=r"row 1 of column 'image' is unsupported: ") as caught:
        local.read(make_dataset(JPEG, UNSUPPORTED[name]).decode_image("image", on_error=on_error))
    assert "corrupt" not in str(caught.value)
    assert "skip" not in str(caught.value)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_first_frame_decodes_an_animation(decode, format):
    data = encode_animation(format)
    assert np.array_equal(decode(data, first_frame=True), decode_with_pillow(data))


def test_a_thumbnail_in_a_tiff_is_not_a_frame(decode):
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        writer.write(np.asarray(CAT))
        writer.write(np.asarray(CAT)[::2, ::2], subfiletype=1)
    assert np.array_equal(decode(buffer.getvalue()), CAT)


VALID_FILES = {
    **{format: encode_image(CAT, format) for format in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")},
    "LZW TIFF": encode_image(CAT, "TIFF", compression="tiff_lzw"),
    "16-bit TIFF": encode_tiff(COLOR_LEVELS[:20, :20]),
    "palette PNG": encode_image(CAT.convert("P")),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", VALID_FILES)
def test_truncated_file_is_corrupt(decode, name):
    data = VALID_FILES[name]
    for length in (1, 3, 9, 17, 30, 60, 150, len(data) // 2, len(data) - 40):
        with pytest.raises(fl.DataLossError):
            decode(data[:length])


SCAN_MIDDLE = (JPEG.index(b"\xff\xda") + len(JPEG)) // 2
CORRUPT_JPEGS = {
    "truncated and closed": JPEG[:SCAN_MIDDLE] + JPEG[-2:],
    "bytes lost": JPEG[:SCAN_MIDDLE] + JPEG[SCAN_MIDDLE + 60 :],
    "bytes repeated": JPEG[:SCAN_MIDDLE] + JPEG[SCAN_MIDDLE - 100 :],
}


@pytest.mark.parametrize("name", CORRUPT_JPEGS)
def test_corruption_that_libjpeg_tolerates_is_reported(local, decode, name):
    data = CORRUPT_JPEGS[name]
    assert not np.array_equal(decode(data, decoder_version=1), decode(JPEG))
    with pytest.raises(fl.DataLossError, match="Corrupt JPEG data"):
        decode(data)
    rows = local.read_elements(make_dataset(data, *[JPEG] * 200).decode_image("image", size=2, on_error="skip"))
    assert [row["index"] for row in rows] == list(range(1, 201))


@pytest.mark.parametrize(
    "data",
    [
        JPEG + b"trailing bytes",
        JPEG[:-2] + bytes(100) + JPEG[-2:],
        JPEG[:-2] + b"\xff" * 100 + JPEG[-2:],
        JPEG[:-2] + b"abc" + JPEG[-2:],
        JPEG[:20] + b"stray bytes in the header" + JPEG[20:],
        JPEG[:11] + b"\x07" + JPEG[12:],
    ],
    ids=range(6),
)
def test_harmless_jpeg_irregularity_is_accepted(decode, data):
    assert np.array_equal(decode(data), decode(JPEG))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"subsampling": 1}, {"subsampling": 2, "progressive": True}])
def test_decoder_versions_agree_on_valid_jpeg(decode, mode, options):
    data = encode_image(CAT.resize((192, 144)).convert(mode), "JPEG", **options)
    tiny = encode_image(CAT.resize((3, 2)).convert(mode), "JPEG", **options)
    assert np.array_equal(decode(tiny), decode(tiny, decoder_version=1))
    for color in ("rgb", "bgr", "gray"):
        for size in (None, 6, 12, 24):
            expected = decode(data, color=color, size=size, decoder_version=1)
            assert np.array_equal(decode(data, color=color, size=size), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", VALID_FILES)
@pytest.mark.parametrize("color", ["rgb", "index"])
def test_fuzzed_header_causes_no_internal_error(tmp_path, name, color):
    local, generator = InProcessServer(tmp_path, max_image_pixels=10**6), np.random.default_rng(0)
    for _ in range(40):
        data = np.frombuffer(VALID_FILES[name], np.uint8).copy()
        data[generator.integers(-150, 200, 3)] = generator.integers(0, 256, 3)
        try:
            (row,) = local.read_elements(make_dataset(data.tobytes()).decode_image("image", size=4, color=color))
        except fl.DataLossError, fl.InvalidArgumentError, fl.ResourceExhaustedError:
            continue
        assert row["image"].shape[:2] == (4, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"color": "index", "interpolation": "bilinear"}, "would blend the ids"),
        ({"color": "index", "dtype": "float32"}, "dtype is 'float32'"),
        ({"color": "index", "mean": 0.5}, "mean only applies with a color other than 'index'"),
        ({"dtype": "uint16", "std": 0.5}, "a float dtype"),
        ({"dtype": "int64"}, "dtype is 'int64'"),
        ({"decoder_version": 3}, "must be 1 or 2"),
        ({"decoder_version": 1, "color": "index"}, "decoder_version=1 supports neither"),
    ],
)
def test_contradictory_options_are_rejected(local, options, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.describe(make_dataset(PNG).decode_image("image", **options))


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_a_hugging_face_image_column_is_decoded_by_its_name(local, tmp_path, format):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"image": [CAT, CAT.rotate(30)], "label": [3, 4]})
    if format == "parquet":
        table.to_parquet(tmp_path / "data.parquet")
        source = fl.read_parquet("data.parquet")
    else:
        table.save_to_disk(tmp_path / "data")
        source = fl.read_arrow("data")
    (batch,) = local.read_elements(source.decode_image("image").batch(2))
    assert list(batch) == ["image", "image.path", "label"]
    assert np.array_equal(batch["image"], [CAT, CAT.rotate(30)])
    (row, _) = local.read_elements(source.decode_image("image", output="pixels", keep=True))
    assert list(row) == ["image.bytes", "pixels", "image.path", "label"]


def test_a_hugging_face_image_with_only_a_path_is_not_skipped(local, tmp_path):
    datasets = pytest.importorskip("datasets")
    pq = pytest.importorskip("pyarrow.parquet")
    CAT.save(tmp_path / "cat.png")
    table = datasets.Dataset.from_dict({"image": [None, str(tmp_path / "cat.png")]})
    pq.write_table(table.cast_column("image", datasets.Image()).data.table, tmp_path / "data.parquet")
    source = fl.read_parquet("data.parquet")
    with pytest.raises(fl.DataLossError, match=r"row 0 of column 'image\.bytes' is missing"):
        local.read(source.decode_image("image"))
    with pytest.raises(fl.InvalidArgumentError, match=r"cat.png'\) is unsupported: it has a path but no bytes"):
        local.read(source.decode_image("image", on_error="skip"))


def test_a_format_1_dataset_keeps_its_rows_and_pixels(local):
    tags = Image.Exif()
    tags[0x112] = 6
    prefixed = encode_image(CAT, "WEBP", lossless=True, exif=b"Exif\0\0" + tags.tobytes())
    depths = encode_image(Image.fromarray(np.array([[200, 4095]], np.uint16)))
    files = [encode_image(CAT, "BMP"), prefixed, UNSUPPORTED["AVIF"], depths, encode_animation("PNG"), JPEG]
    store_as_format_1(local, "old", make_dataset(*files).decode_image("image", dtype="float32", on_error="skip"))
    images = {row["index"]: np.rint(255 * row["image"]) for row in local.stream("old")}
    assert list(images) == [1, 3, 4, 5]
    assert np.array_equal(images[1], CAT)
    assert images[3][0, :, 0].tolist() == [0, 15]
    assert np.array_equal(images[4], CAT)


def test_a_state_does_not_resume_on_a_decoder_that_skips_other_rows(local):
    dataset = make_dataset(encode_image(CAT, "BMP"), JPEG, PNG)
    local.create("old", dataset.decode_image("image", on_error="skip", decoder_version=1))
    local.create("new", dataset.decode_image("image", on_error="skip"))
    with pytest.raises(fl.FailedPreconditionError, match="does not fit"):
        local.stream("new", state=local.stream("old").state_dict())
