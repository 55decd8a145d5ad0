"""BMP and GIF, and the base class of the formats that Pillow decodes."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import PIL.ImageFile
from PIL import BmpImagePlugin, GifImagePlugin, Image

from feedline.errors import ResourceExhaustedError
from feedline.schema import Array
from feedline_server.vision.codecs.base import (
    DecodeOptions,
    ImageFile,
    UnsupportedImageError,
    extract_ids,
    make_index_error,
)


class PillowFile(ImageFile):
    pillow_type: ClassVar[type[PIL.ImageFile.ImageFile]]

    def read_header(self) -> tuple[int, int]:
        with self.translate_errors():
            self.image = self.pillow_type(io.BytesIO(self.data))
        return self.image.height, self.image.width

    def has_several_frames(self) -> bool:
        return bool(getattr(self.image, "is_animated", False))

    def decode(self, options: DecodeOptions, reduction: int) -> Array:
        with self.translate_errors():
            if not options.first_frame and self.has_several_frames():
                raise self.make_frames_error()
            return self.load_ids() if options.color == "index" else self.load_colors(options)

    def load_ids(self) -> Array:
        mode = self.image.mode
        if mode in ("CMYK", "YCbCr", "LAB"):
            raise make_index_error(f"a {mode} image")
        if mode == "1":
            return (np.asarray(self.image.convert("L")) > 0).astype(np.uint8)
        pixels = np.asarray(self.image)
        return pixels[..., 0] if mode in ("LA", "PA") else extract_ids(pixels)

    def load_colors(self, options: DecodeOptions) -> Array:
        if options.color == "gray":
            return np.asarray(self.image.convert("RGB").convert("L"))
        pixels = np.asarray(self.image.convert("RGB"))
        return pixels[..., ::-1] if options.color == "bgr" else pixels

    def classify_failure(self, error: Exception) -> Exception:
        return self.make_corruption_error()

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedImageError, MemoryError:
            raise
        except Image.DecompressionBombError as error:
            raise ResourceExhaustedError(f"is too large for the {self.format} decoder: {error}") from None
        except Exception as error:  # Pillow's decoders have no common exception type.
            raise self.classify_failure(error) from None


class BmpFile(PillowFile):
    format = "BMP"
    signature = re.compile(rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0", re.DOTALL)
    pillow_type = BmpImagePlugin.BmpImageFile

    def classify_failure(self, error: Exception) -> Exception:
        if str(error).startswith("Unsupported BMP"):
            return UnsupportedImageError(f"a variant of BMP ({error})")
        return super().classify_failure(error)


class GifFile(PillowFile):
    format = "GIF"
    signature = re.compile(rb"GIF8[79]a")
    pillow_type = GifImagePlugin.GifImageFile
