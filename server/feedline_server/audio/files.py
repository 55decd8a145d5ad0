"""Audio files. Opening one finds its length, so that limits can be checked before it is decoded."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np
import soundfile

from feedline.schema import Array
from feedline_server.audio.signatures import is_for_libsndfile, require_complete_chunks
from feedline_server.common.settings import Settings
from feedline_server.kernels.jit import ByteArray
from feedline_server.media.containers import make_codec_error, open_container, read_packets
from feedline_server.media.errors import CorruptMediaError, UnsupportedMediaError

#: libsndfile's error code for a valid file with an encoding that it lacks.
_UNSUPPORTED_ENCODING = 4
#: How many more samples than its packets' durations a container may decode to.
_MAX_EXTRA_SAMPLES = 1 << 16


class AudioFile(NamedTuple):
    sample_rate: int
    channel_count: int
    #: For each channel. That of a container may include the encoder's padding.
    sample_count: int
    #: Returns float32 [samples, channels].
    decode: Callable[[], Array]


@contextlib.contextmanager
def open_audio(data: ByteArray, limits: Settings) -> Iterator[AudioFile]:
    """Raises CorruptMediaError or UnsupportedMediaError, also for a failure of `decode` in the block."""
    if not is_for_libsndfile(data):
        with open_container(data, limits) as container:
            yield _open_stream(container)
        return
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            require_complete_chunks(file.extra_info)
            yield AudioFile(file.samplerate, file.channels, file.frames, lambda: _read_samples(file))
    except soundfile.LibsndfileError as error:
        if error.code == _UNSUPPORTED_ENCODING:
            raise UnsupportedMediaError(error.error_string, "convert it to PCM or FLAC") from None
        raise CorruptMediaError(f"is an audio file that is corrupt or truncated ({error.error_string})") from None


def _read_samples(file: soundfile.SoundFile) -> Array:
    samples: Array = file.read(file.frames, "float32", always_2d=True)
    if len(samples) < file.frames:
        raise CorruptMediaError(f"is corrupt or truncated: it has {len(samples):,} of {file.frames:,} samples")
    return samples


def _open_stream(container: Any) -> AudioFile:
    if not container.streams.audio:
        raise CorruptMediaError("has no audio stream")
    stream = container.streams.audio[0]
    if (codec := stream.codec_context) is None:
        raise make_codec_error()
    packets, sample_rate, channel_count = read_packets(container, stream), codec.sample_rate, codec.channels
    if not sample_rate or not channel_count:
        raise CorruptMediaError("is corrupt: its audio stream has no sample rate or no channels")
    times = [packet.pts for packet in packets if packet.pts is not None] or [0]
    ticks = max(sum(packet.duration or 0 for packet in packets), max(times) - min(times))
    sample_count = round(ticks * stream.time_base * sample_rate)

    def decode_packets() -> Array:
        converter, chunks, decoded_count = av.AudioResampler("fltp"), [np.empty((channel_count, 0), np.float32)], 0
        for frame in (frame for packet in [*packets, None] for frame in codec.decode(packet)):
            if (frame.sample_rate, frame.layout.nb_channels) != (sample_rate, channel_count):
                raise UnsupportedMediaError("its sample rate or its channel count changes", "convert it to FLAC")
            if (decoded_count := decoded_count + frame.samples) > 1.1 * sample_count + _MAX_EXTRA_SAMPLES:
                raise CorruptMediaError("is corrupt: it has more samples than its timestamps allow")
            chunks += [converted.to_ndarray() for converted in converter.resample(frame)]
        return np.concatenate(chunks, axis=1).T

    return AudioFile(sample_rate, channel_count, sample_count, decode_packets)
