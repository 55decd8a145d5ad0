"""JPEG."""

import re
import struct

import simplejpeg

from feedline.schema import Array
from feedline_server.media.errors import CorruptMediaError
from feedline_server.vision.codecs.base import (
    DecodeOptions,
    ImageFile,
    UnsupportedImageError,
    make_index_error,
)
from feedline_server.vision.codecs.opencv import decode_with_opencv
from feedline_server.vision.codecs.orientation import EXIF_PREFIX

#: A marker that has a length. Decoders skip stray bytes, padding and the other markers.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_START_OF_SCAN, _APP1, _JPEG_LS_FRAME = 0xDA, 0xE1, 0xF7
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_DCT_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_NUMBER_OF_LINES_SEGMENT = re.compile(rb"\xff\xdc\0\x04")
_MAX_SIDE = 65_500
_END_OF_IMAGE = re.compile(rb"\xff\xd9")
#: libjpeg's warnings about compressed data that it cannot decode, or that is left over.
_CORRUPTION_WARNING = re.compile(r"Corrupt JPEG data: (?:(\d+) extraneous bytes before marker 0x(\w\w))?|Premature end")
#: Some cameras write this many stray bytes before a marker.
_MAX_STRAY_BYTES = 4


class JpegFile(ImageFile):
    format = "JPEG"
    signature = re.compile(rb"\xff\xd8\xff")

    def read_header(self) -> tuple[int, int]:
        data, offset, size = self.data.data, 2, None
        self._has_stray_header_bytes = False
        while match := _MARKER.search(data, offset):
            self._has_stray_header_bytes |= match.start() != offset and data[offset] != 0xFF
            start = match.end()
            if (marker := data[start - 1]) == _START_OF_SCAN:
                break
            offset = start + struct.unpack_from(">H", data, start)[0]
            if marker in _FRAME_MARKERS and size is None:
                self._frame_marker = marker
                self._precision, *size, self._component_count = struct.unpack_from(">2xBHHB", data, start)
            elif marker == _APP1:
                self._read_metadata(data[start + 2 : offset])
            elif marker == _JPEG_LS_FRAME and size is None:
                raise UnsupportedImageError("a JPEG-LS image")
        self._header_end = offset
        if size is None:
            raise CorruptMediaError("ends within its header")
        if not size[0] and _NUMBER_OF_LINES_SEGMENT.search(data, offset):
            raise UnsupportedImageError("a JPEG image whose height follows its pixels")
        return size[0], size[1]

    def _read_metadata(self, segment: memoryview) -> None:
        if segment[: len(EXIF_PREFIX)] == EXIF_PREFIX:
            self.orientation.read_exif(segment)
        elif segment[: len(_XMP_PREFIX)] == _XMP_PREFIX:
            self.orientation.read_xmp(segment)

    def decode(self, options: DecodeOptions, reduction: int) -> Array:
        if options.color == "index":
            raise make_index_error("a JPEG image")
        if self._precision in (12, 16):
            raise UnsupportedImageError(f"a JPEG image with {self._precision} bits per sample")
        pixels = self._decode_strictly(options.color, reduction)
        if pixels is None:
            pixels = decode_with_opencv(self.data, options, reduction)
        if pixels is None:
            raise self._classify_failure()
        return self.orientation.apply(pixels)

    def _decode_strictly(self, color: str, reduction: int) -> Array | None:
        """Unlike OpenCV, reports the corruption that libjpeg tolerates.

        None for what only OpenCV may accept: harmless irregularities, unusual subsampling and other coding processes.
        """
        if self._frame_marker not in _HUFFMAN_DCT_FRAME_MARKERS:
            return None
        height, width = (self.height // reduction, self.width // reduction) if reduction > 1 else (0, 0)
        try:
            pixels: Array = simplejpeg.decode_jpeg(self.data, color, min_height=height, min_width=width)
        except ValueError as error:
            if self._reports_lost_pixels(str(error)):
                raise CorruptMediaError(f"is a JPEG image that is corrupt or truncated ({error})") from None
            return None
        return pixels

    def _reports_lost_pixels(self, message: str) -> bool:
        """Bytes left over after a scan mean that the decoder lost synchronization, unless they are padding."""
        warning = _CORRUPTION_WARNING.search(message)
        if warning is None or warning[1] is None:
            return warning is not None
        stray_count = int(warning[1])
        if stray_count <= _MAX_STRAY_BYTES or self._has_stray_header_bytes:
            return False
        end = _END_OF_IMAGE.search(self.data.data, self._header_end) if warning[2] == "d9" else None
        return end is None or bool(self.data[end.start() - stray_count : end.start()].any())

    def _classify_failure(self) -> Exception:
        if self._frame_marker not in _HUFFMAN_DCT_FRAME_MARKERS:
            return UnsupportedImageError("a lossless, hierarchical or arithmetic-coded JPEG image")
        if self._component_count == 2:
            return UnsupportedImageError("a JPEG image with 2 channels")
        if max(self.height, self.width) > _MAX_SIDE:
            return UnsupportedImageError(f"a JPEG image with a side over {_MAX_SIDE:,} pixels", "resize it")
        return self.make_corruption_error()
