import numpy as np
import pytest
from PIL import Image

import feedline as fl
from support.media import encode_image
from support.values import get_column

NUMBERS = fl.range(100)


PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)


IMAGES = fl.from_arrays(dict.fromkeys(["image", "mask"], [encode_image(Image.fromarray(PIXELS))] * 20))


CROP = {"size": 4, "crop": "random", "flip": True}


def rename_value(dataset):
    return dataset.rename({"value": "other"})


def test_zipped_shuffles_need_seeds(local):
    with pytest.raises(fl.InvalidArgumentError, match="give each a seed"):
        local.describe(fl.zip(NUMBERS.shuffle(), rename_value(NUMBERS.shuffle())))
    shared = NUMBERS.shuffle()
    for first, second, is_aligned in [
        (shared, shared, True),
        (NUMBERS.shuffle(seed=0), NUMBERS.shuffle(seed=0), True),
        (NUMBERS.shuffle(), NUMBERS.shuffle(seed=1), False),
    ]:
        rows = local.read(fl.zip(first, rename_value(second)))
        assert (get_column(rows) == get_column(rows, "other")) == is_aligned


@pytest.mark.parametrize(
    "make_views",
    [
        lambda **seed: IMAGES.decode_image("image", output="a", keep=True, **CROP).decode_image(
            "image", output="b", **CROP, **seed
        ),
        lambda **seed: (
            IMAGES.map({"a": "image", "b": "image"}).decode_image("a", **CROP).decode_image("b", **CROP, **seed)
        ),
        lambda **seed: fl.zip(
            IMAGES.decode_image("image", output="a", **CROP).select("a"),
            IMAGES.decode_image("image", output="b", **CROP, **seed).select("b"),
        ),
    ],
)
def test_two_random_views_need_seeds(local, make_views):
    with pytest.raises(fl.InvalidArgumentError, match="give each a seed"):
        local.describe(make_views())
    rows = local.read(make_views(seed=1))
    assert get_column(rows, "a") != get_column(rows, "b")


def test_seeded_function_applied_twice_needs_seeds(local):
    once = NUMBERS.apply("draw_row", {"below": 9})
    with pytest.raises(fl.InvalidArgumentError, match="give each a seed"):
        local.describe(once.apply("draw_row", {"below": 9}))


def test_image_and_mask_stay_aligned_or_are_rejected(local):
    rows = local.read(IMAGES.decode_image("image", **CROP).decode_image("mask", on_error="skip", **CROP))
    assert get_column(rows, "image") == get_column(rows, "mask")
    for first in (
        IMAGES.decode_image("image", on_error="skip", **CROP),
        IMAGES.decode_image("image", **CROP).shuffle(),
    ):
        with pytest.raises(fl.InvalidArgumentError, match="cropped and flipped differently"):
            local.describe(first.decode_image("mask", on_error="skip", **CROP))


def test_zip_with_skipping_input_is_rejected(local):
    with pytest.raises(fl.InvalidArgumentError, match="skip after the zip"):
        local.describe(fl.zip(IMAGES.decode_image("image", on_error="skip"), NUMBERS))
    assert len(local.read(fl.zip(IMAGES, NUMBERS).decode_image("image", on_error="skip"))) == 20
