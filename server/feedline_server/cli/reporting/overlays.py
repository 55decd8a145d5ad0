"""Draws masks and boxes on a thumbnail."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from feedline.schema import Array
from feedline_server.media.box_formats import to_corners

_MASK_OPACITY, _BOX_COLOR = 0.55, (255, 230, 0)
#: Consecutive ids get distant hues.
_HUE_STEP = 0.618034


class Overlay(NamedTuple):
    masks: Sequence[Array] = ()
    boxes: Sequence[Array] = ()
    box_format: str = "xyxy"

    def draw(self, image: Image.Image, original_size: tuple[int, int]) -> Image.Image:
        """`original_size` is the width and height that the boxes refer to. Pixels with the id 0 keep their color."""
        pixels = np.array(image.convert("RGB"))
        for mask in (mask for mask in self.masks if mask.ndim == 2 and mask.size):
            rows, columns = (np.arange(new) * old // new for new, old in zip(pixels.shape, mask.shape, strict=False))
            ids = mask[np.ix_(rows, columns)]
            distinct_ids, inverse = np.unique(ids, return_inverse=True)
            colors = 255 * np.array([colorsys.hsv_to_rgb(int(value) * _HUE_STEP % 1, 1, 1) for value in distinct_ids])
            pixels[ids != 0] = (_MASK_OPACITY * colors[inverse] + (1 - _MASK_OPACITY) * pixels)[ids != 0]
        canvas = ImageDraw.Draw(image := Image.fromarray(pixels))
        scale = np.divide(image.size, 1 if self.box_format.startswith("normalized_") else original_size)
        for boxes in (boxes for boxes in self.boxes if boxes.shape[1:] == (4,)):
            for start, stop in zip(*to_corners(boxes.astype(np.float64), self.box_format), strict=True):
                if np.isfinite([start, stop]).all() and (stop > start).all():
                    corners = np.clip([start * scale, np.maximum(stop * scale - 1, start * scale)], 0, image.size)
                    canvas.rectangle(corners.ravel().tolist(), outline=_BOX_COLOR, width=2)
        return image
