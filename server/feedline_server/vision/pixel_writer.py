"""Writes a box of a decoded image into an output array, in the output's size, layout and dtype."""

import numpy as np

from feedline.schema import Array
from feedline.v1 import vision_pb2
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.kernels.memory import as_bytes
from feedline_server.media.errors import UnsupportedMediaError
from feedline_server.vision.crops import Box, Crop
from feedline_server.vision.resampling import resample


class PixelWriter:
    def __init__(self, spec: vision_pb2.DecodeImage, dtype_option: str = "dtype") -> None:
        """`dtype_option` is the option that an error names if an id does not fit the output."""
        self._spec, self._dtype_option = spec, dtype_option
        #: By the size in bytes of an input sample.
        self._affines = {1: _compute_affine(spec, 255), 2: _compute_affine(spec, 65535)}

    def write(self, image: Array, crop: Crop, out: Array) -> None:
        """`image` is [height, width, channels]. Unless it holds ids, it is uint8 or uint16."""
        spec, (box, flip) = self._spec, crop
        height, width = out.shape[1:] if spec.channels_first else out.shape[:2]
        if spec.interpolation == "nearest":
            rows = _find_nearest(box.top, box.height, height, image.shape[0])
            columns = _find_nearest(box.left, box.width, width, image.shape[1])
            if spec.color == "index":
                _require_ids_fit(image, out.dtype, self._dtype_option)
                out.reshape(height, width, copy=False)[...] = image[rows, :, 0][:, columns[::-1] if flip else columns]
                return
            image, box = image.take(rows, 0).take(columns, 1), Box(0, 0, height, width)
        written = out if spec.dtype in ("uint8", "float32") else np.empty(out.shape, np.float32)
        resample(
            as_bytes(image),
            image.shape[0],
            image.shape[1],
            image.itemsize == 2,
            *box,
            height,
            width,
            spec.interpolation == "bicubic",
            spec.antialias,
            flip,
            spec.channels_first,
            self._affines[image.itemsize],
            as_bytes(written),
        )
        if written is not out:
            out[...] = np.rint(written) if spec.dtype == "uint16" else written


def _compute_affine(spec: vision_pb2.DecodeImage, input_maximum: int) -> ByteArray:
    """The `affine` argument of `resample`."""
    std, output_maximum = np.array(spec.std), 65535 if spec.dtype == "uint16" else 1
    affine = np.concatenate([output_maximum / (input_maximum * std), -np.array(spec.mean) / std]).astype(np.float32)
    return as_bytes(affine[:0] if spec.dtype == "uint8" else affine)


def _find_nearest(start: float, extent: float, count: int, side: int) -> Int64Array:
    """The input pixel under the center of each output pixel. A running sum breaks ties as Pillow does."""
    steps = np.full(count, extent / count)
    steps[0] = start + steps[0] / 2
    return steps.cumsum().astype(np.int64).clip(0, side - 1)


def _require_ids_fit(ids: Array, dtype: np.dtype[np.integer], option: str) -> None:
    if np.can_cast(ids.dtype, dtype):
        return
    for value in (ids.min(), ids.max()):
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise UnsupportedMediaError(f"it has the id {value}, which does not fit {dtype}", f"give {option}='int64'")
