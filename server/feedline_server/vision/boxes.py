"""Moves bounding boxes into the coordinates of a cropped, resized and flipped image."""

from collections.abc import Sequence

import numpy as np

from feedline.schema import Array
from feedline_server.columnar.columns import Column, ListColumn, get_numeric_values
from feedline_server.columnar.layout import flatten_rows
from feedline_server.media.box_formats import from_corners, to_corners
from feedline_server.media.errors import UnsupportedMediaError
from feedline_server.vision.crops import Crop

#: Annotation tools let a box extend somewhat past the image.
_MAX_NORMALIZED_COORDINATE = 1.5


def read_boxes(column: Column, row: int) -> Array:
    """Returns the boxes of one row as float64 [?, 4]."""
    column = column.slice(row, row + 1)
    values = get_numeric_values(flatten_rows(column).items).astype(np.float64)
    is_nested = isinstance(column, ListColumn) and isinstance(column.items, ListColumn)
    if len(values) % 4 or (is_nested and (column.items.counts != 4).any()):  # type: ignore[attr-defined]
        raise UnsupportedMediaError("a box does not have four numbers", "select them with map")
    return values.reshape(-1, 4)


def transform_boxes(
    boxes: Array, box_format: str, sides: Sequence[int], crop: Crop, size: Sequence[int]
) -> tuple[Array, Array]:
    """Returns the boxes in the same format, and whether each has an area within the output.

    `sides` and `size` are the input's and the output's height and width.
    """
    is_normalized = box_format.startswith("normalized_")
    starts, stops = to_corners(boxes, box_format)
    _require_plausible(boxes, starts, stops, box_format)
    (top, left, height, width), output_size = crop.box, np.array(size[::-1])
    corners = np.stack([starts, stops]) * (sides[::-1] if is_normalized else 1)
    corners = ((corners - (left, top)) / (width, height)).clip(0, 1)
    if crop.is_flipped:
        corners[..., 0] = 1 - corners[::-1, :, 0]
    starts, stops = corners * (1 if is_normalized else output_size)
    return from_corners(starts, stops, box_format).astype(np.float32), (stops > starts).all(axis=1)


def _require_plausible(boxes: Array, starts: Array, stops: Array, box_format: str) -> None:
    """Boxes in another format would otherwise be moved to wrong positions without an error."""
    is_invalid = ~(starts <= stops).all(axis=1)
    if box_format.startswith("normalized_"):
        is_invalid |= (boxes > _MAX_NORMALIZED_COORDINATE).any(axis=1)
    elif len(boxes) and boxes.max() <= 1:
        is_invalid |= (boxes % 1 != 0).any(axis=1)
    if is_invalid.any():
        raise UnsupportedMediaError(
            f"the box {boxes[is_invalid][0].tolist()} does not fit box_format={box_format!r}",
            "give the format of the boxes, such as 'xywh' for COCO or 'normalized_cxcywh' for YOLO",
        )
