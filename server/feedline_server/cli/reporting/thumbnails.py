"""Thumbnails of image values. The page contains re-encoded pixels, and never the data's original bytes."""

import base64
import io
import warnings
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from feedline.schema import Array
from feedline_server.cli.reporting.overlays import Overlay

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_THUMBNAIL_SIZE = 192
_MIN_IMAGE_SIDE = 8
_CHANNEL_COUNTS = (1, 3, 4)
#: For a value that contains several images, such as a video. They are evenly spaced.
_MAX_THUMBNAILS_PER_VALUE = 4


class Thumbnail(NamedTuple):
    uri: str
    caption: str
    #: Whether it is displayed enlarged, without smoothing.
    is_upscaled: bool


def create_thumbnails(value: Any, is_bgr: bool = False, overlay: Overlay | None = None) -> list[Thumbnail]:
    """Returns thumbnails of `value`, or an empty list if it does not look like an image or a stack of images."""
    if isinstance(value, bytes):
        return _decode_thumbnails(value)
    if not isinstance(value, np.ndarray):
        return []
    if (pixels := _to_pixels(value)) is not None:
        pixels = pixels[..., ::-1] if is_bgr else pixels
        image = Image.fromarray(np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
        return [_encode_thumbnail(image, f"{value.dtype} {'x'.join(map(str, value.shape))}", overlay)]
    if value.ndim in ((1,) if value.dtype == object else (3, 4)):
        count = min(len(value), _MAX_THUMBNAILS_PER_VALUE)
        indices = (index * (len(value) - 1) // max(count - 1, 1) for index in range(count))
        return [
            thumbnail._replace(caption=f"[{index}] {thumbnail.caption}")
            for index in indices
            for thumbnail in create_thumbnails(value[index], is_bgr)
        ][:_MAX_THUMBNAILS_PER_VALUE]
    return []


def _decode_thumbnails(data: bytes) -> list[Thumbnail]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            caption = f"{image.format} {image.width}x{image.height}"
            image.draft(None, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
            oriented = ImageOps.exif_transpose(image)
            if oriented.mode.startswith(("I", "F")):  # More than 8 bits, which Pillow would clip.
                oriented = Image.fromarray(_scale_to_uint8(np.asarray(oriented)))
            return [_encode_thumbnail(oriented, caption)]
    except Exception:  # Each decoder raises different errors for corrupt data, which is then shown as bytes.
        return []


def _to_pixels(array: Array) -> Array | None:
    """Returns uint8 [height, width, channels], or None. A matrix is an image if it is uint8, or square and float."""
    is_float = "float" in array.dtype.name
    if array.ndim == 2 and (array.dtype == np.uint8 or (is_float and array.shape[0] == array.shape[1])):
        array = array[..., None]
    if array.ndim != 3 or not (is_float or array.dtype in (np.uint8, np.uint16)):
        return None
    if array.shape[2] not in _CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    if array.shape[2] not in _CHANNEL_COUNTS or min(array.shape[:2]) < _MIN_IMAGE_SIDE:
        return None
    return array if array.dtype == np.uint8 else _scale_to_uint8(array)


def _scale_to_uint8(array: Array) -> Array:
    """Values from 0 to 1 keep their brightness. Other ranges, as after normalization, are stretched to 0 to 255."""
    with np.errstate(all="ignore"):
        values: Array = array.astype(np.float32)
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
        if low < 0 or high > 1:
            values = (values - low) / (high - low)
        levels: Array = np.rint(255 * np.nan_to_num(values).clip(0, 1)).astype(np.uint8)
    return levels


def _encode_thumbnail(image: Image.Image, caption: str, overlay: Overlay | None = None) -> Thumbnail:
    is_upscaled = max(image.size) <= _THUMBNAIL_SIZE // 3
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    original_size = image.size
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    image = overlay.draw(image, original_size) if overlay else image
    image_format = "png" if is_upscaled or overlay or image.mode == "RGBA" else "jpeg"
    Image.frombytes(image.mode, image.size, image.tobytes()).save(file := io.BytesIO(), image_format, quality=85)
    return Thumbnail(
        f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}", caption, is_upscaled
    )
