"""Distinguishes an image in an unsupported format from bytes that are not an image."""

import io
import re

from PIL import Image

from feedline_server.kernels.jit import ByteArray
from feedline_server.media.errors import CorruptMediaError
from feedline_server.vision.codecs.base import UnsupportedImageError

#: Formats that Pillow does not identify, or not in every variant.
_SIGNATURES = {
    "AVIF": rb".{4}ftypavi[fs]",
    "HEIC": rb".{4}ftyp(hei|hev|mif|msf)",
    "MP4 or another ISO media format": rb".{4}ftyp",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "JPEG XR": rb"II\xbc",
    "JPEG XS": rb"\xff\x10\xff\x50|\0\0\0\x0cJXS ",
    "Apple's CgBI variant of PNG": rb"\x89PNG\r\n\x1a\n.{4}CgBI",
    "MNG or JNG": rb"\x8aMNG|\x8bJNG",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "Netpbm": rb"P[1-7fF]\s",
    "Photoshop": rb"8BPS",
    "GIMP XCF": rb"gimp xcf",
    "DirectDraw Surface": rb"DDS \x7c",
    "KTX": rb"\xabKTX",
    "BPG": rb"BPG\xfb",
    "FLIF": rb"FLIF",
    "farbfeld": rb"farbfeld",
    "DPX": rb"SDPX|XPDS",
    "DjVu": rb"AT&TFORM",
    "camera raw": rb"IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|II\x1a\0\0\0HEAPCCDR|FOVb|\0MRM",
    "DICOM": rb".{128}DICM",
    "NIfTI": rb".{344}n[+i]1\0",
    "NumPy": rb"\x93NUMPY",
    "PDF": rb"%PDF-",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<(svg|!DOCTYPE svg)",
    "Matroska, WebM or AVI": rb"\x1a\x45\xdf\xa3|RIFF.{4}AVI ",
    "base64": rb"data:image/|/9j/|iVBORw0KGgo",
    "gzip": rb"\x1f\x8b\x08",
}


def classify_unknown_file(data: ByteArray) -> Exception:
    if name := _identify_format(data):
        return UnsupportedImageError(f"its format is {name}, not JPEG, PNG, WebP, BMP, GIF or TIFF")
    return CorruptMediaError(f"is not an image: it begins with {data[:12].tobytes()!r}")


def _identify_format(data: ByteArray) -> str | None:
    prefix = data[:1024].tobytes()
    for name, signature in _SIGNATURES.items():
        if re.match(signature, prefix, re.DOTALL):
            return name
    try:
        return Image.open(io.BytesIO(data)).format
    except Exception:  # Pillow's parsers have no common exception type.
        return None
