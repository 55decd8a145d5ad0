"""decoder_version=1: JPEG, PNG and WebP as OpenCV decodes them by default. Any other file counts as corrupt."""

import contextlib

from feedline.schema import Array
from feedline_server.kernels.jit import ByteArray
from feedline_server.media.errors import CorruptMediaError
from feedline_server.vision.codecs.base import DecodeOptions, ImageFile, UnsupportedImageError
from feedline_server.vision.codecs.jpeg import JpegFile
from feedline_server.vision.codecs.opencv import decode_with_opencv
from feedline_server.vision.codecs.png import PngFile
from feedline_server.vision.codecs.webp import WebpFile


def open_image(data: ByteArray) -> ImageFile:
    for file_type in (JpegFile, PngFile, WebpFile):
        if file_type.matches(data):
            with contextlib.suppress(UnsupportedImageError):
                return file_type(data)
    raise CorruptMediaError(f"is not a JPEG, PNG or WebP image: it begins with {data[:12].tobytes()!r}")


def decode_image(image: ImageFile, options: DecodeOptions, reduction: int) -> Array:
    pixels = decode_with_opencv(image.data, options._replace(keep_depth=False), reduction, rotate=True)
    if pixels is None:
        raise image.make_corruption_error()
    return pixels
