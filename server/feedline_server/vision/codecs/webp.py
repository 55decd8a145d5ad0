"""WebP."""

import re
import struct

from feedline.schema import Array
from feedline_server.vision.codecs.base import DecodeOptions, ImageFile, extract_ids, make_index_error
from feedline_server.vision.codecs.opencv import decode_with_opencv


class WebpFile(ImageFile):
    format = "WebP"
    signature = re.compile(rb"RIFF.{4}WEBPVP8[ LX]", re.DOTALL)

    def read_header(self) -> tuple[int, int]:
        data, offset = self.data.data, 12
        self._frame_count, self._is_lossy = 0, False
        end = min(len(data), 8 + int.from_bytes(data[4:8], "little"))
        while offset + 8 <= end:
            chunk_type, length = struct.unpack_from("<4sI", data, offset)
            body = data[offset + 8 : offset + 8 + length]
            offset += 8 + length + length % 2
            if chunk_type == b"EXIF":
                self.orientation.read_exif(body)
            elif chunk_type == b"XMP ":
                self.orientation.read_xmp(body)
            self._frame_count += chunk_type == b"ANMF"
            self._is_lossy |= chunk_type == b"VP8 "
        return _read_size(data)

    def decode(self, options: DecodeOptions, reduction: int) -> Array:
        if self._frame_count > 1 and not options.first_frame:
            raise self.make_frames_error()
        if options.color == "index" and self._is_lossy:
            raise make_index_error("a lossy WebP image")
        pixels = decode_with_opencv(self.data, options)
        if pixels is None:
            raise self.make_corruption_error()
        return self.orientation.apply(extract_ids(pixels) if options.color == "index" else pixels)


def _read_size(data: memoryview) -> tuple[int, int]:
    chunk_type = bytes(data[12:16])
    if chunk_type == b"VP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return height & 0x3FFF, width & 0x3FFF
    if chunk_type == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    width, height = (int.from_bytes(field, "little") + 1 for field in struct.unpack_from("3s3s", data, 24))
    return height, width
