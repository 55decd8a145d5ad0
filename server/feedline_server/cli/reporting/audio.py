"""Audio players. The page contains re-encoded samples, and never the data's original bytes."""

import base64
import io
import wave
from typing import NamedTuple

import numpy as np

from feedline.schema import Array

_MAX_SECONDS, _MAX_SAMPLES = 10, 480_000


class AudioClip(NamedTuple):
    uri: str
    caption: str


def create_audio_clip(samples: Array, sample_rate: int) -> AudioClip:
    """`samples` is [?] or [?, channels], from -1 to 1. The clip is their beginning, in one channel."""
    caption = f"{len(samples) / sample_rate:.2f} s at {sample_rate:,} Hz"
    samples = samples[: min(_MAX_SECONDS * sample_rate, _MAX_SAMPLES)].astype(np.float32)
    samples = samples.mean(axis=1) if samples.ndim == 2 else samples
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, sample_rate, 0, "NONE", ""))
        writer.writeframes(np.rint(np.nan_to_num(samples).clip(-1, 1) * 32767).astype("<i2").tobytes())
    return AudioClip(f"data:audio/wav;base64,{base64.b64encode(file.getvalue()).decode()}", caption)
