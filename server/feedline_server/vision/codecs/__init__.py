"""Image file formats. Opening a file reads its header, so that limits can be checked before it is decoded."""

from feedline_server.kernels.jit import ByteArray
from feedline_server.vision.codecs.base import ImageFile
from feedline_server.vision.codecs.jpeg import JpegFile
from feedline_server.vision.codecs.other_formats import classify_unknown_file
from feedline_server.vision.codecs.pillow import BmpFile, GifFile
from feedline_server.vision.codecs.png import PngFile
from feedline_server.vision.codecs.tiff import TiffFile
from feedline_server.vision.codecs.webp import WebpFile


def open_image(data: ByteArray) -> ImageFile:
    """Raises CorruptMediaError or UnsupportedImageError."""
    for file_type in (JpegFile, PngFile, WebpFile, BmpFile, GifFile, TiffFile):
        if file_type.matches(data):
            return file_type(data)
    raise classify_unknown_file(data)
