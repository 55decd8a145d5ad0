"""Calls OpenCV's decoders."""

import cv2

from feedline.schema import Array
from feedline_server.kernels.jit import ByteArray
from feedline_server.vision.codecs.base import DecodeOptions

_COLOR_FLAGS = {
    "rgb": cv2.IMREAD_COLOR_RGB,
    "bgr": cv2.IMREAD_COLOR,
    "gray": cv2.IMREAD_GRAYSCALE,
    "index": cv2.IMREAD_COLOR_RGB,
}
REDUCTION_FLAGS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    1: 0,
}


def decode_with_opencv(
    data: ByteArray, options: DecodeOptions, reduction: int = 1, rotate: bool = False
) -> Array | None:
    """None if the decoder fails. `rotate` applies the orientation, from those EXIF placements that OpenCV knows."""
    flags = _COLOR_FLAGS[options.color] | REDUCTION_FLAGS[reduction]
    flags |= (cv2.IMREAD_ANYDEPTH if options.keep_depth else 0) | (0 if rotate else cv2.IMREAD_IGNORE_ORIENTATION)
    try:
        pixels: Array | None = cv2.imdecode(data, flags)
    except cv2.error:
        return None
    return pixels
