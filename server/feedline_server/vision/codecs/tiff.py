"""TIFF. Both decoders apply its orientation tag themselves."""

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import TiffImagePlugin as tiff

from feedline.schema import Array
from feedline_server.media.errors import CorruptMediaError
from feedline_server.vision.codecs.base import (
    DecodeOptions,
    UnsupportedImageError,
    extract_ids,
    make_index_error,
    unscale_gray,
)
from feedline_server.vision.codecs.opencv import decode_with_opencv
from feedline_server.vision.codecs.orientation import ORIENTATION_TAG
from feedline_server.vision.codecs.pillow import PillowFile

_NEW_SUBFILE_TYPE, _REDUCED_RESOLUTION = 254, 1
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK = 0, 1, 2, 3, 5
_COLOR_COUNTS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _PALETTE: 1, _CMYK: 4}
_UNSIGNED, _FLOAT = 1, 3
#: None, LZW, Deflate (two codes) and PackBits.
_OPENCV_COMPRESSIONS = frozenset({1, 5, 8, 32946, 32773})
_JPEG_COMPRESSION = 7
#: Also the three CCITT codes, JPEG, LZMA and Zstandard.
_PILLOW_COMPRESSIONS = _OPENCV_COMPRESSIONS | {2, 3, 4, _JPEG_COMPRESSION, 34925, 50000}


class TiffFile(PillowFile):
    format = "TIFF"
    signature = re.compile(rb"II[*+]\0|MM\0[*+]")
    pillow_type = tiff.TiffImageFile

    def read_header(self) -> tuple[int, int]:
        """Checks the first directory itself: Pillow's errors do not distinguish corruption from an unknown layout."""
        if self.data[:4].tobytes() == b"MM\0+":
            raise UnsupportedImageError("a big-endian BigTIFF image")
        with self.translate_errors():
            self._directories = _read_directories(self.data.tobytes())
            self._tags = tags = next(self._directories)
            self._require_complete()
            self._bit_depth = max(self._get_values(tiff.BITSPERSAMPLE, 1))
            self._sample_format = max(self._get_values(tiff.SAMPLEFORMAT, _UNSIGNED))
            self._photometric = tags.get(tiff.PHOTOMETRIC_INTERPRETATION, _WHITE_IS_ZERO)
            self._compression = tags.get(tiff.COMPRESSION, 1)
            self._require_supported()
        try:
            height, width = super().read_header()
        except CorruptMediaError:
            raise self._make_layout_error() from None
        self.orientation.exif_value = self._get_values(ORIENTATION_TAG, 1)[0]
        return (width, height) if self.orientation.swaps_sides else (height, width)  # Pillow gives the upright size.

    def _get_values(self, tag: int, default: int) -> tuple[Any, ...]:
        value = self._tags.get(tag, default)
        return value if isinstance(value, tuple) else (value,)

    def _require_complete(self) -> None:
        tags = self._tags
        offsets = tags.get(tiff.STRIPOFFSETS) or tags[tiff.TILEOFFSETS]
        lengths = tags.get(tiff.STRIPBYTECOUNTS) or tags.get(tiff.TILEBYTECOUNTS) or [0]
        end = max(offset + length for offset, length in zip(offsets, lengths, strict=False))
        if min(tags[tiff.IMAGEWIDTH], tags[tiff.IMAGELENGTH]) < 1 or end > len(self.data):
            raise self.make_corruption_error()

    def _require_supported(self) -> None:
        if _is_thumbnail(self._tags):
            raise UnsupportedImageError("a TIFF or camera raw file whose first image is a thumbnail")
        is_deep_color = self._bit_depth > 8 and self._photometric != _BLACK_IS_ZERO
        if self._compression not in (_OPENCV_COMPRESSIONS if is_deep_color else _PILLOW_COMPRESSIONS):
            raise UnsupportedImageError(f"a {self._bit_depth}-bit TIFF image with Compression={self._compression}")
        is_planar = self._tags.get(tiff.PLANAR_CONFIGURATION) == 2
        color_count = _COLOR_COUNTS.get(self._photometric, 3)
        has_alpha = self._get_values(tiff.EXTRASAMPLES, 0)[0] != 0
        # Pillow writes RGBX, whose fourth sample is not marked as alpha.
        max_sample_count = color_count + (has_alpha or self._photometric == _RGB)
        if (
            self._tags.get(tiff.SAMPLESPERPIXEL, 1) > max_sample_count
            or self._sample_format >= _FLOAT
            or self._bit_depth not in (1, 2, 4, 8, 16, 32)
            or (self._sample_format != _UNSIGNED and self._bit_depth < 16)
            or (is_deep_color and (self._photometric != _RGB or is_planar))
        ):
            raise self._make_layout_error()

    def _make_layout_error(self) -> UnsupportedImageError:
        return UnsupportedImageError(
            f"a TIFF image with BitsPerSample={self._bit_depth}, SampleFormat={self._sample_format}, "
            f"SamplesPerPixel={self._tags.get(tiff.SAMPLESPERPIXEL, 1)}, Photometric={self._photometric} and "
            f"PlanarConfiguration={self._tags.get(tiff.PLANAR_CONFIGURATION, 1)}",
            "decode it in a plugin with apply",
        )

    def has_several_frames(self) -> bool:
        """Thumbnails and the levels of a pyramid are not frames."""
        return not all(map(_is_thumbnail, self._directories))

    def load_ids(self) -> Array:
        if self._compression == _JPEG_COMPRESSION:
            raise make_index_error("a JPEG-compressed TIFF image")
        if self._bit_depth > 8 and self._photometric == _RGB:
            return extract_ids(self._load_deep_color(DecodeOptions("rgb", keep_depth=True, first_frame=True)))
        ids = super().load_ids()
        if self.image.mode == "I" and self._sample_format == _UNSIGNED:
            ids = ids.view(np.uint32)
        if self.image.mode == "L":
            ids = unscale_gray(ids, self._bit_depth)
        return 2**self._bit_depth - 1 - ids if self._photometric == _WHITE_IS_ZERO else ids

    def load_colors(self, options: DecodeOptions) -> Array:
        if self._sample_format != _UNSIGNED or self._bit_depth > 16:
            raise self._make_layout_error()
        if self._bit_depth <= 8:
            return super().load_colors(options)
        if self._photometric == _RGB:
            pixels = self._load_deep_color(options._replace(keep_depth=True))
        else:
            pixels = np.asarray(self.image).astype(np.uint16)
            pixels = pixels if options.color == "gray" else np.dstack([pixels] * 3)
        return pixels if options.keep_depth else (pixels >> 8).astype(np.uint8)

    def _load_deep_color(self, options: DecodeOptions) -> Array:
        """Pillow would drop the low 8 bits of each sample."""
        pixels = decode_with_opencv(self.data, options, rotate=True)
        if pixels is None:
            raise self.make_corruption_error()
        return pixels


def _read_directories(data: bytes) -> Iterator[tiff.ImageFileDirectory_v2]:
    header, file, visited_offsets = data[: 16 if data[2:3] == b"+" else 8], io.BytesIO(data), set()
    offset = tiff.ImageFileDirectory_v2(header).next
    while offset and offset not in visited_offsets:
        visited_offsets.add(offset)
        tags = tiff.ImageFileDirectory_v2(header)
        file.seek(offset)
        tags.load(file)
        if not tags:
            raise EOFError(f"no directory at offset {offset}")
        yield tags
        offset = tags.next


def _is_thumbnail(tags: tiff.ImageFileDirectory_v2) -> bool:
    return bool(tags.get(_NEW_SUBFILE_TYPE, 0) & _REDUCED_RESOLUTION)
