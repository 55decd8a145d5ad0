"""Random changes of brightness, contrast, saturation and hue, in random order, as torchvision defines them."""

from collections.abc import Sequence

import numpy as np

from feedline.schema import Array
from feedline.v1 import vision_pb2
from feedline_server.kernels.jit import OutByteArray, inline, kernel
from feedline_server.kernels.memory import as_bytes
from feedline_server.vision.crops import Crop
from feedline_server.vision.pixel_writer import PixelWriter

#: For each of the four operations: one for its factor, and one for its position in the order.
JITTER_VALUE_COUNT = 8
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)
_GRAY_WEIGHTS = np.array([0.2989, 0.587, 0.114], np.float32)


class ColorJitter:
    """Writes as a PixelWriter does, and changes the colors between resizing and normalizing."""

    def __init__(self, spec: vision_pb2.DecodeImage) -> None:
        self._spec, self._amounts = spec, (spec.brightness, spec.contrast, spec.saturation, spec.hue)
        options = {"interpolation": spec.interpolation, "antialias": spec.antialias, "channels_first": True}
        channel_count = len(spec.mean)
        self._writer = PixelWriter(
            vision_pb2.DecodeImage(dtype="float32", mean=[0] * channel_count, std=[1] * channel_count, **options)  # type: ignore[arg-type]
        )
        self._mean, self._std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (spec.mean, spec.std))

    def write(self, image: Array, crop: Crop, random_values: Sequence[float], out: Array) -> None:
        out = out if self._spec.channels_first else out.transpose(2, 0, 1)
        self._writer.write(image, crop, planes := np.empty(out.shape, np.float32))
        for operation in sorted(range(4), key=lambda operation: random_values[4 + operation]):
            if amount := self._amounts[operation]:
                low, high = (-amount, amount) if operation == _HUE else (max(1 - amount, 0), 1 + amount)
                self._adjust_colors(planes, operation, low + (high - low) * random_values[operation])
        if out.dtype.kind == "u":
            out[...] = np.rint(planes * np.iinfo(out.dtype).max)
        else:
            out[...] = (planes - self._mean) / self._std

    def _adjust_colors(self, planes: Array, operation: int, factor: float) -> None:
        is_bgr = self._spec.color == "bgr"
        if operation == _HUE:
            return _rotate_hue(as_bytes(planes), -factor if is_bgr else factor)
        if operation != _BRIGHTNESS:
            weights = _GRAY_WEIGHTS[:: -1 if is_bgr else 1] if len(planes) == 3 else np.ones(1, np.float32)
            gray = np.einsum("c,chw->hw", weights, planes)
            offset = (1 - factor) * (gray.mean() if operation == _CONTRAST else gray)
        planes *= factor
        if operation != _BRIGHTNESS:
            planes += offset
        planes.clip(0, 1, out=planes)


@inline
def _compute_hue_weight(sextants: np.float32) -> np.float32:
    """Returns how far a channel is below the largest, as a fraction of the chroma."""
    sextants -= np.float32(6) * np.floor(sextants / np.float32(6))
    return max(min(sextants, np.float32(4) - sextants, np.float32(1)), np.float32(0))


@kernel
def _rotate_hue(plane_bytes: OutByteArray, turns: float) -> None:
    """`plane_bytes` are float32 planes of red, green and blue."""
    planes, shift = plane_bytes.view(np.float32).reshape(3, -1), np.float32(6 * turns)
    for i in range(planes.shape[1]):
        red, green, blue = planes[0, i], planes[1, i], planes[2, i]
        largest = max(red, green, blue)
        chroma = largest - min(red, green, blue)
        if largest == red:
            scaled_hue = green - blue
        elif largest == green:
            scaled_hue = blue - red + np.float32(2) * chroma
        else:
            scaled_hue = red - green + np.float32(4) * chroma
        hue = scaled_hue / max(chroma, np.float32(1e-12)) + shift
        for channel in range(3):
            planes[channel, i] = largest - chroma * _compute_hue_weight(hue + np.float32(5 - 2 * channel))
