"""PNG."""

import contextlib
import re
import struct
import zlib

import numpy as np

from feedline.schema import Array
from feedline_server.kernels.jit import ByteArray
from feedline_server.vision.codecs.base import (
    DecodeOptions,
    ImageFile,
    UnsupportedImageError,
    extract_ids,
    unscale_gray,
)
from feedline_server.vision.codecs.opencv import decode_with_opencv

_GRAY, _PALETTE = 0, 3
#: ImageMagick and exiv2 store EXIF as hexadecimal text under these keywords.
_EXIF_KEYWORDS = (b"Raw profile type exif", b"Raw profile type APP1")
_XMP_KEYWORD = b"XML:com.adobe.xmp"
_MAX_TEXT_BYTES = 1 << 20
#: The decoder's limits.
_MAX_SIDE, _MAX_METADATA_BYTES = 1_000_000, 8_000_000


class PngFile(ImageFile):
    format = "PNG"
    signature = re.compile(rb"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")

    def read_header(self) -> tuple[int, int]:
        data, offset = self.data.data, 8
        width, height, self._bit_depth, self._color_type = struct.unpack_from(">IIBB", data, 16)
        self._frame_count, self._data_offset = 1, 0
        self._has_large_metadata = self._is_complete = False
        while offset + 12 <= len(data):
            length, chunk_type = struct.unpack_from(">I4s", data, offset)
            start, offset = offset, offset + length + 12
            if chunk_type == b"IDAT":
                self._data_offset = self._data_offset or start
                continue
            self._is_complete = chunk_type == b"IEND"
            if self._is_complete or offset > len(data):
                break
            self._has_large_metadata |= offset - start > _MAX_METADATA_BYTES
            body = data[start + 8 : offset - 4]
            if chunk_type == b"acTL":
                self._frame_count = int.from_bytes(body[:4])
            elif chunk_type in (b"eXIf", b"exIf"):
                self.orientation.read_exif(body)
            elif chunk_type in (b"tEXt", b"zTXt", b"iTXt"):
                with contextlib.suppress(ValueError, zlib.error):  # Malformed metadata has no orientation.
                    self._read_text_chunk(chunk_type, bytes(body))
        return height, width

    def _read_text_chunk(self, chunk_type: bytes, body: bytes) -> None:
        keyword, text = body.split(b"\0", 1)
        if keyword not in (*_EXIF_KEYWORDS, _XMP_KEYWORD):
            return
        is_compressed = chunk_type == b"zTXt"
        if chunk_type == b"zTXt":
            text = text[1:]
        elif chunk_type == b"iTXt":
            is_compressed = text[:1] == b"\1"
            _language, _translated_keyword, text = text[2:].split(b"\0", 2)
        if is_compressed:
            text = zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES)
        if keyword == _XMP_KEYWORD:
            self.orientation.read_xmp(text)
        else:
            _name, _length, *lines = text.split()
            self.orientation.read_exif(bytes.fromhex(b"".join(lines).decode()))

    def decode(self, options: DecodeOptions, reduction: int) -> Array:
        if not self._is_complete:  # The decoder would first allocate a corrupt chunk length, up to 4 GiB.
            raise self.make_corruption_error()
        if self._frame_count > 1 and not options.first_frame:
            raise self.make_frames_error()
        if max(self.height, self.width) > _MAX_SIDE:
            raise UnsupportedImageError(f"a PNG image with a side over {_MAX_SIDE:,} pixels", "resize it")
        is_index = options.color == "index"
        if is_index and self._color_type in (_GRAY, _PALETTE):
            pixels = decode_with_opencv(self._convert_to_gray(), options._replace(color="gray"))
        else:
            pixels = decode_with_opencv(self.data, options)
        if pixels is None and self._has_large_metadata:
            raise UnsupportedImageError(f"a PNG image with a chunk over {_MAX_METADATA_BYTES:,} bytes", "save it again")
        if pixels is None:
            raise self.make_corruption_error()
        if is_index:
            pixels = unscale_gray(extract_ids(pixels), self._bit_depth)
        return self.orientation.apply(pixels)

    def _convert_to_gray(self) -> ByteArray:
        """The same samples as a gray image without metadata, since OpenCV does not return palette indices."""
        header = bytearray(self.data[:29])
        header[25] = _GRAY
        header += zlib.crc32(header[12:]).to_bytes(4)
        return np.concatenate([np.frombuffer(header, np.uint8), self.data[self._data_offset :]])
