"""The formats of bounding boxes."""

import numpy as np

from feedline.schema import Array

BOX_FORMATS = [prefix + layout for prefix in ("", "normalized_") for layout in ("xyxy", "xywh", "cxcywh")]


def to_corners(boxes: Array, box_format: str) -> tuple[Array, Array]:
    """Returns the x and y of the top left corners, and those of the bottom right corners, in the boxes' unit."""
    first, second = boxes[:, :2], boxes[:, 2:]
    if box_format.endswith("xyxy"):
        return first, second
    starts = first - second / 2 if box_format.endswith("cxcywh") else first
    return starts, starts + second


def from_corners(starts: Array, stops: Array, box_format: str) -> Array:
    if box_format.endswith("xyxy"):
        return np.hstack([starts, stops])
    return np.hstack([(starts + stops) / 2 if box_format.endswith("cxcywh") else starts, stops - starts])
