"""Opens audio and video containers with FFmpeg, which may read nothing but the given bytes."""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import av

from feedline_server.common.settings import Settings
from feedline_server.kernels.jit import ByteArray
from feedline_server.media.errors import CorruptMediaError, UnsupportedMediaError

#: Playlists and scripts, such as HLS, DASH, SDP and concat, name other files and are left out.
_FORMATS = "mov,matroska,avi,flv,mpeg,mpegts,ogg,asf,gif,mp3,aac,flac"
#: The formats whose header states the duration. FFmpeg estimates that of the others.
_FORMATS_WITH_DURATION = ("mov", "matroska", "flv")
#: By how much the packets may end before the stated duration.
_DURATION_TOLERANCE_SECONDS = 0.5


@contextlib.contextmanager
def open_container(data: ByteArray, limits: Settings) -> Iterator[Any]:
    """Converts FFmpeg's errors in the block to CorruptMediaError."""
    if not len(data):
        raise CorruptMediaError("is empty")
    container_options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    # Opening a file decodes its first frames.
    options = {"max_pixels": str(min(limits.max_image_pixels, 2**31 - 1)), "threads": "1"}
    try:
        with av.open(
            io.BytesIO(data), "r", options=options, container_options=container_options, io_open=_refuse_open
        ) as container:
            enforce_duration_limit(limits, (container.duration or 0) / av.time_base)
            yield container
    except av.error.PatchWelcomeError, av.error.DecoderNotFoundError:
        raise make_codec_error() from None
    except av.FFmpegError as error:
        raise CorruptMediaError(
            f"is corrupt, truncated or not a media file ({error.strerror}): it begins with {data[:12].tobytes()!r}"
        ) from None


def enforce_duration_limit(limits: Settings, seconds: float) -> None:
    limits.enforce_limit("max_media_seconds", math.ceil(seconds), "is too long: its duration in seconds is")


def make_codec_error() -> UnsupportedMediaError:
    return UnsupportedMediaError("FFmpeg has no decoder for its codec", "convert it to a common format")


def read_packets(container: Any, stream: Any) -> list[Any]:
    """Returns the compressed packets of `stream` in decoding order. Raises if the file is truncated."""
    packets, last_packets = [], {}
    for packet in container.demux():
        if packet.size:
            if packet.is_corrupt:
                raise CorruptMediaError("is corrupt or truncated: it has an incomplete packet")
            last_packets[packet.stream_index] = packet
            if packet.stream_index == stream.index:
                packets.append(packet)
    if not packets:
        raise CorruptMediaError(f"has no {stream.type} data")
    if container.format.name.startswith(_FORMATS_WITH_DURATION):
        # With reordered frames, the last packet need not be the last to be shown.
        ends = (
            ((last.pts or 0) + (last.duration or 0)) * last.time_base
            for last in [*last_packets.values(), *packets[-16:]]
        )
        end, duration = float(max(ends)), (container.duration or 0) / av.time_base
        if end < duration - _DURATION_TOLERANCE_SECONDS:
            raise CorruptMediaError(f"is truncated: it ends after {end:.1f} of {duration:.1f} seconds")
    return packets


def _refuse_open(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise UnsupportedMediaError("it refers to another file or URL", "convert it to a self-contained file")
