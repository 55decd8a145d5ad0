"""The orientation tag of EXIF and XMP metadata."""

import contextlib
import re
import struct

import cv2
import numpy as np

from feedline.schema import Array

EXIF_PREFIX = b"Exif\0"

ORIENTATION_TAG = 0x112
#: The TIFF header of EXIF data. Writers put any number of prefixes before it.
_EXIF_HEADER = re.compile(rb"(?:Exif\0.)*(II\*\0|MM\0\*)", re.DOTALL)
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation(?:=["']|>)([1-8])""")
#: struct's formats for the TIFF field types BYTE, SHORT, LONG, SSHORT and SLONG.
_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}
#: cv2.flip's code for each orientation that needs one. Orientations 5 to 8 are transposed first.
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


class Orientation:
    """Collects a file's metadata. The first EXIF value counts, and otherwise the first XMP value, as in Pillow."""

    exif_value = _xmp_value = 0

    def read_exif(self, exif: bytes | memoryview) -> None:
        if self.exif_value or not (header := _EXIF_HEADER.match(exif)):
            return
        start, byte_order = header.start(1), "<" if header[1] == b"II*\0" else ">"
        with contextlib.suppress(struct.error):  # Truncated metadata has no orientation.
            directory = start + struct.unpack_from(byte_order + "I", exif, start + 4)[0]
            (entry_count,) = struct.unpack_from(byte_order + "H", exif, directory)
            for offset in range(directory + 2, directory + 2 + 12 * entry_count, 12):
                tag, field_type = struct.unpack_from(byte_order + "HH", exif, offset)
                if tag == ORIENTATION_TAG and field_type in _INTEGER_FORMATS:
                    (self.exif_value,) = struct.unpack_from(byte_order + _INTEGER_FORMATS[field_type], exif, offset + 8)
                    return

    def read_xmp(self, xmp: bytes | memoryview) -> None:
        if not self._xmp_value and (match := _XMP_ORIENTATION.search(xmp)):
            self._xmp_value = int(match[1])

    @property
    def value(self) -> int:
        """From 1, for an image that is stored upright, to 8."""
        value = self.exif_value or self._xmp_value
        return value if value in range(1, 9) else 1

    @property
    def swaps_sides(self) -> bool:
        return self.value >= 5

    def apply(self, pixels: Array) -> Array:
        if self.swaps_sides:
            pixels = cv2.transpose(pixels)
        if self.value in _FLIP_CODES:
            pixels = cv2.flip(pixels, _FLIP_CODES[self.value])
        return pixels

    def undo(self, pixels: Array) -> Array:
        """Returns the stored pixels of an upright image."""
        if self.value in _FLIP_CODES:
            pixels = np.flip(pixels, (0, 1) if (code := _FLIP_CODES[self.value]) < 0 else code)
        return pixels.swapaxes(0, 1) if self.swaps_sides else pixels
