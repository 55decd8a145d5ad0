"""Masks, boxes, color jitter, orientation and aspect-ratio buckets, against Pillow and torchvision."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

import feedline as fl
from reference.randomness import derive_key, generate_random_word
from support.media import encode_image, from_files, load_photo

PHOTO = load_photo("astronaut.png").resize((60, 40))
IDS = np.random.default_rng(0).choice([0, 3, 7, 255], (40, 60)).astype(np.uint8)


def encode_palette_mask(ids):
    (image := Image.fromarray(ids)).putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    return encode_image(image, transparency=0)


def encode_rotated(image, orientation, format="PNG"):
    (exif := Image.Exif())[0x112] = orientation
    return encode_image(image, format, exif=exif)


def test_mask_equals_nearest_resize_of_pillow(local):
    ds = from_files(
        image=[encode_image(PHOTO, "JPEG")] * 2, mask=[encode_palette_mask(IDS), encode_image(Image.fromarray(IDS))]
    )
    for row in local.read_elements(ds.decode_image("image", size=(25, 70), masks="mask", mask_dtype="int64")):
        assert row["mask"].dtype == np.int64
        assert np.array_equal(row["mask"], Image.fromarray(IDS).resize((70, 25), Image.Resampling.NEAREST))


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "normalized_cxcywh"])
def test_image_mask_and_box_stay_aligned_under_random_crops(local, tmp_path, box_format):
    torchvision = pytest.importorskip("torchvision")
    import torch

    def convert(boxes, source, target):
        return torchvision.ops.box_convert(torch.tensor(boxes), source, target).numpy()

    (ids := np.zeros((40, 60), np.uint8))[5:20, 8:30] = 255
    layout, is_normalized = box_format.removeprefix("normalized_"), box_format.startswith("normalized")
    box = convert([[8.0, 5, 30, 20]], "xyxy", layout) / ([60, 40] * 2 if is_normalized else 1)
    png = encode_image(Image.fromarray(ids))
    pq.write_table(
        pa.table({"image": [png] * 2, "mask": [png] * 2, "boxes": [box.tolist(), []]}), tmp_path / "a.parquet"
    )
    options = {"size": (48, 32), "crop": "random", "flip": True, "masks": "mask", "boxes": "boxes"}
    rows = local.read_elements(
        fl.read_parquet("a.parquet").repeat(30).decode_image("image", box_format=box_format, **options)
    )
    assert {row["boxes"].shape for row in rows[1::2]} == {(0, 4)}
    assert {row["boxes_visible"].item() for row in rows[::2]} == {False, True}
    for row in rows[::2]:
        assert ((row["image"][..., 0] > 127) != (row["mask"] > 0)).mean() < 0.04
        if row["mask"].any():
            expected = np.add(torchvision.ops.masks_to_boxes(torch.tensor(row["mask"][None])).numpy(), [0, 0, 1, 1])
            actual = convert(row["boxes"] * ([32, 48] * 2 if is_normalized else 1), layout, "xyxy")
            np.testing.assert_allclose(actual, expected, atol=0.51)


@pytest.mark.parametrize("box", [[30, 20, 5, 5], [0.1, 0.2, 0.5, 0.6], [0, 0, np.nan, 1]])
def test_box_in_another_format_is_an_error(local, box):
    ds = fl.zip(from_files(image=[encode_image(PHOTO)]), fl.from_arrays({"boxes": np.array([[box]], float)}))
    with pytest.raises(fl.InvalidArgumentError, match="does not fit box_format='xyxy'"):
        local.read(ds.decode_image("image", size=8, boxes="boxes"))


def test_bad_mask_is_an_error_or_flags_its_row(local):
    def decode(mask, **options):
        ds = from_files(image=[encode_image(PHOTO)], mask=[mask]).decode_image("image", size=8, masks="mask", **options)
        return local.read_elements(ds)[0]

    with pytest.raises(fl.InvalidArgumentError, match=r"column 'mask' .* it is 60 by 39, but its image is 60 by 40"):
        decode(encode_palette_mask(IDS[1:]))
    with pytest.raises(fl.InvalidArgumentError, match="give mask_dtype='int64'"):
        decode(encode_image(Image.fromarray(IDS.astype(np.uint16) * 2)))
    row = decode(encode_palette_mask(IDS)[:-30], on_error="flag")
    assert (row["image_valid"], row["image"].any(), row["mask"].any()) == (False, False, False)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_orientation_switch_and_header_size_match_pillow(local, format):
    files = [encode_rotated(PHOTO, orientation, format) for orientation in range(1, 9)]
    stored = np.asarray(Image.open(io.BytesIO(files[0])))
    ds = from_files(image=files).probe_image("image").decode_image("image", output="upright", keep=True)
    for data, row in zip(files, local.read_elements(ds.decode_image("image", apply_orientation=False)), strict=True):
        upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert (row["image_height"], row["image_width"], 3) == row["upright"].shape == upright.shape
        np.testing.assert_allclose(row["upright"], upright, atol=1)
        np.testing.assert_allclose(row["image"], stored, atol=1)


def test_rotated_image_with_unrotated_mask_needs_explicit_choice(local):
    ds = from_files(image=[encode_rotated(PHOTO, 3)], mask=[encode_palette_mask(IDS)])
    with pytest.raises(fl.InvalidArgumentError, match=r"EXIF orientation 3.*apply_orientation=False"):
        local.read(ds.decode_image("image", masks="mask"))
    (row,) = local.read_elements(ds.decode_image("image", masks="mask", apply_orientation=False))
    assert np.array_equal(row["image"], PHOTO)
    assert np.array_equal(row["mask"], IDS)


@pytest.mark.parametrize("color", ["rgb", "bgr"])
def test_color_jitter_matches_torchvision(local, color):
    functional = pytest.importorskip("torchvision.transforms.v2.functional")
    amounts = {"brightness": 0.4, "contrast": 0.5, "saturation": 1.5, "hue": 0.3}
    ds = from_files(image=[encode_image(PHOTO)]).repeat(8)
    floats = local.read_elements(
        ds.decode_image("image", color=color, mean=0.5, std=0.25, channels_first=True, **amounts)
    )
    integers = local.read_elements(ds.decode_image("image", color=color, **amounts))
    for index in range(8):
        key = generate_random_word(index, derive_key("decode_image", 0, 0))
        values = [(generate_random_word(position, key) >> 11) / 2**53 for position in range(23, 31)]
        pixels = functional.pil_to_tensor(PHOTO) / 255
        for _, fraction, name in sorted(zip(values[4:], values[:4], amounts, strict=True)):
            low, high = (-0.3, 0.3) if name == "hue" else (max(1 - amounts[name], 0), 1 + amounts[name])
            pixels = getattr(functional, f"adjust_{name}")(pixels, low + (high - low) * fraction)
        expected = pixels.numpy()[:: -1 if color == "bgr" else 1]
        np.testing.assert_allclose(floats[index]["image"], (expected - 0.5) / 0.25, atol=1e-3)
        np.testing.assert_allclose(integers[index]["image"], 255 * expected.transpose(1, 2, 0), atol=0.55)


def test_mixed_formats_are_batched_by_aspect_ratio_before_decoding(local):
    shapes = [(60, 30), (30, 60), (40, 42), (64, 30), (30, 58), (41, 40), (90, 30)]
    files = [encode_image(PHOTO.resize(shape), ("JPEG", "PNG")[index % 2]) for index, shape in enumerate(shapes)]
    ds = from_files(
        **{
            name: [data if index % 2 == parity else None for index, data in enumerate(files)]
            for parity, name in enumerate(["jpg", "png"])
        }
    )
    ds = ds.map({"image": "coalesce(jpg, png)"}).select("image").enumerate("index")
    ds = ds.probe_image("image", sizes=[(16, 16), (12, 24), (24, 12)]).bucket(size=2, by="image_size")
    batches = local.read_elements(ds.decode_image("image", size="image_size", crop="center"))
    assert [(batch["index"].tolist(), batch["image"].shape[1:3]) for batch in batches] == [
        ([0, 3], (12, 24)),
        ([1, 4], (24, 12)),
        ([2, 5], (16, 16)),
        ([6], (12, 24)),
    ]
    (expected,) = local.read_elements(from_files(image=files[4:5]).decode_image("image", size=(24, 12), crop="center"))
    assert np.array_equal(batches[1]["image"][1], expected["image"])


def test_items_of_a_batch_get_different_crops_and_are_named_in_errors(local):
    ds = from_files(image=[encode_image(PHOTO)] * 3 + [b"bad"]).batch(4)
    (batch,) = local.read_elements(ds.decode_image("image", size=8, crop="random", on_error="flag"))
    assert batch["image_valid"].tolist() == [True, True, True, False]
    assert len({image.tobytes() for image in batch["image"]}) == 4
    with pytest.raises(fl.DataLossError, match=r"item 3 of row 0 .*on_error='flag'"):
        local.read(ds.decode_image("image"))
