"""Chooses the decoder of an audio file, and detects the truncation that libsndfile tolerates."""

import re

from feedline_server.kernels.jit import ByteArray
from feedline_server.media.errors import CorruptMediaError

_UNCOMPRESSED = re.compile(rb"(RIFF|RIFX|RF64).{4}WAVE|FORM.{4}AIF[FC]|riff\x2e\x91|NIST_1A|\.snd|caff", re.DOTALL)
_OGG = re.compile(rb"OggS.{24}(OpusHead|\x01vorbis)", re.DOTALL)
#: An MPEG frame with a Xing header that has the frame count and the byte count, which is captured.
_XING_FRAME = re.compile(rb"\xff[\xe0-\xff].{11,36}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
#: How much of an MP3 file may follow the bytes that its Xing header counts. Tags do.
_MAX_TRAILER_BYTES = 1024
_MAX_OGG_PAGE_BYTES = 65_307
#: libsndfile's log line for a sample chunk that extends past the end of the file.
_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
#: A program that writes to a pipe gives the chunk at least this size.
_MIN_PLACEHOLDER_BYTES = 0x7FFF0000


def is_for_libsndfile(data: ByteArray) -> bool:
    """Whether libsndfile knows the format and the exact length. It would stop at an estimate of an unstated one."""
    if _UNCOMPRESSED.match(data.data):
        return True
    if _OGG.match(data.data):
        _require_complete_ogg_page(data)
        return True
    body = data[_get_id3_size(data) :].data
    if bytes(body[:4]) == b"fLaC":
        return bool(int.from_bytes(body[21:26]) % 2**36)
    xing = _XING_FRAME.match(body)
    return xing is not None and len(body) <= int.from_bytes(xing[1]) + _MAX_TRAILER_BYTES


def require_complete_chunks(log: str) -> None:
    if (match := _SHORT_CHUNK.search(log)) and int(match[2]) < int(match[1]) < _MIN_PLACEHOLDER_BYTES:
        raise CorruptMediaError(f"is truncated: it has {int(match[2]):,} of {int(match[1]):,} bytes of samples")


def _get_id3_size(data: ByteArray) -> int:
    header = data[:10].tobytes()
    return 10 + sum(byte << 7 * index for index, byte in enumerate(header[:5:-1])) if header[:3] == b"ID3" else 0


def _require_complete_ogg_page(data: ByteArray) -> None:
    tail = data[-_MAX_OGG_PAGE_BYTES:].tobytes()
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
        raise CorruptMediaError("is truncated: its last Ogg page is incomplete")
