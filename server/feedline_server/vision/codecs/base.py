"""The interface of an image format."""

import re
import struct
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from feedline.schema import Array
from feedline_server.kernels.jit import ByteArray
from feedline_server.media.errors import CorruptMediaError, UnsupportedMediaError
from feedline_server.vision.codecs.orientation import Orientation


class UnsupportedImageError(UnsupportedMediaError):
    def __init__(self, description: str, remedy: str = "convert it to PNG or JPEG") -> None:
        super().__init__(description, remedy)


class DecodeOptions(NamedTuple):
    #: "rgb", "bgr", "gray" or "index".
    color: str
    #: Whether 16-bit samples stay uint16. Otherwise they are scaled to uint8.
    keep_depth: bool
    #: Whether a file of several frames gives its first. Otherwise it is an error.
    first_frame: bool


class ImageFile(ABC):
    format: ClassVar[str]
    signature: ClassVar[re.Pattern[bytes]]

    @classmethod
    def matches(cls, data: ByteArray) -> bool:
        return cls.signature.match(data.data) is not None

    def __init__(self, data: ByteArray) -> None:
        self.data, self.orientation = data, Orientation()
        try:
            self.height, self.width = self.read_header()
        except struct.error:
            raise CorruptMediaError("ends within its header") from None
        if self.height < 1 or self.width < 1:
            raise CorruptMediaError(f"is a {self.format} image without pixels")

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation.swaps_sides else (self.height, self.width)

    @abstractmethod
    def read_header(self) -> tuple[int, int]:
        """Reads the metadata, and returns the height and width as they are stored."""

    @abstractmethod
    def decode(self, options: DecodeOptions, reduction: int) -> Array:
        """The upright pixels, as [height, width] or [height, width, 3]. Only a JPEG gets a `reduction` above 1."""

    def make_corruption_error(self) -> CorruptMediaError:
        return CorruptMediaError(f"is a {self.format} image that is corrupt or truncated")

    def make_frames_error(self) -> UnsupportedImageError:
        return UnsupportedImageError(
            f"a {self.format} file with several frames", "give first_frame=True to decode only the first"
        )


def make_index_error(description: str) -> UnsupportedImageError:
    return UnsupportedImageError(
        f"color='index' needs a lossless palette or gray image, but this is {description}",
        "use color='rgb' or color='gray' to get its colors",
    )


def extract_ids(pixels: Array) -> Array:
    """The ids of a mask that was stored as gray, or as three equal channels."""
    if pixels.ndim == 2:
        return pixels
    if not np.array_equal(pixels[..., 0], pixels[..., 1]) or not np.array_equal(pixels[..., 0], pixels[..., 2]):
        raise make_index_error("an RGB image")
    return pixels[..., 0]


def unscale_gray(pixels: Array, bit_depth: int) -> Array:
    """The stored values of a gray image of 1, 2 or 4 bits, which decoders scale to 8."""
    return pixels // (255 // (2**bit_depth - 1)) if bit_depth < 8 else pixels
