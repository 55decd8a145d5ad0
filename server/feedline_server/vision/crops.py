"""Crop boxes. Stored positions depend on how the random numbers are used."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from feedline.v1 import vision_pb2

#: Each attempt uses two random numbers, the box's position uses two more, and the flip uses the last.
_MAX_ATTEMPTS = 10
RANDOM_VALUE_COUNT = 2 * _MAX_ATTEMPTS + 3


class Box(NamedTuple):
    """In pixels, whose edges are at integer coordinates."""

    top: float
    left: float
    height: float
    width: float


class Crop(NamedTuple):
    #: The region that is resized to the output.
    box: Box
    #: Whether the output is mirrored horizontally.
    is_flipped: bool


def choose_crop(
    spec: vision_pb2.DecodeImage, sides: Sequence[int], size: Sequence[int], random_values: Sequence[float]
) -> Crop:
    """`sides` and `size` are the input's and the output's height and width."""
    if spec.crop == "center":
        box = compute_center_box(sides[0], sides[1], size, spec.resize)
    elif spec.crop == "random":
        box = sample_random_box(sides[0], sides[1], spec.scale, spec.ratio, random_values)
    else:
        box = Box(0, 0, sides[0], sides[1])
    return Crop(box, spec.flip and random_values[RANDOM_VALUE_COUNT - 1] < 0.5)


def compute_center_box(height: int, width: int, size: Sequence[int], shorter_side: int) -> Box:
    """Returns the input region that remains after a resize to `shorter_side` and a center crop to `size`.

    If `shorter_side` is 0, the resized image just covers `size`.
    """
    if shorter_side:
        resized_height, resized_width = (side * shorter_side // min(height, width) for side in (height, width))
    else:
        resized_height, resized_width = max(size[0], height * size[1] // width), max(size[1], width * size[0] // height)
    y_scale, x_scale = height / resized_height, width / resized_width
    top, left = round((resized_height - size[0]) / 2), round((resized_width - size[1]) / 2)
    return Box(top * y_scale, left * x_scale, size[0] * y_scale, size[1] * x_scale)


def sample_random_box(
    height: int, width: int, scale: Sequence[float], ratio: Sequence[float], random_values: Sequence[float]
) -> Box:
    """Samples boxes of uniform area and log-uniform aspect ratio, and returns the first that fits.

    If none does, it returns the largest central box. `random_values` are RANDOM_VALUE_COUNT numbers in [0, 1).
    """
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * random_values[2 * attempt])
        aspect_ratio = ratio[0] * (ratio[1] / ratio[0]) ** random_values[2 * attempt + 1]
        box_height, box_width = round(math.sqrt(area / aspect_ratio)), round(math.sqrt(area * aspect_ratio))
        if 0 < box_height <= height and 0 < box_width <= width:
            return Box(
                int(random_values[0] * (height - box_height + 1)),
                int(random_values[1] * (width - box_width + 1)),
                box_height,
                box_width,
            )
    box_height, box_width = max(min(height, round(width / ratio[0])), 1), max(min(width, round(height * ratio[1])), 1)
    return Box((height - box_height) // 2, (width - box_width) // 2, box_height, box_width)
