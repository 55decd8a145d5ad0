"""Validates the options of decode_image, and sets their defaults. decode_video uses them for its frames."""

from feedline.errors import InvalidArgumentError
from feedline.v1 import vision_pb2
from feedline_server.common.validation import get_choice, reject_fields, require_at_least
from feedline_server.media.box_formats import BOX_FORMATS

_JITTER_LIMITS = {"brightness": 100, "contrast": 100, "saturation": 100, "hue": 0.5}


def normalize_geometry(spec: vision_pb2.DecodeImage) -> None:
    """Validates the size, crop and interpolation fields, and sets their defaults."""
    if len(spec.size) > 2 or min(spec.size, default=1) < 1:
        raise InvalidArgumentError(f"size is {list(spec.size)}; it must be a height and a width of at least 1")
    if len(spec.size) == 1:
        spec.size.append(spec.size[0])
    if spec.size_column:
        reject_fields(spec, ["size", "resize"], "a size that is not a column")
    elif not spec.size:
        reject_fields(spec, ["crop"], "size=")
    if get_choice(spec, "crop", ["", "center", "random"]) != "center":
        reject_fields(spec, ["resize"], "crop='center'")
    if spec.HasField("resize"):
        require_at_least(max(spec.size), "resize", spec.resize, ", so that size can be cropped from any image")
    if spec.crop == "random":
        for name, default, limit in (("scale", (0.08, 1), 1), ("ratio", (3 / 4, 4 / 3), 1000)):
            bounds = getattr(spec, name)
            bounds[:] = list(bounds) or default
            if len(bounds) != 2 or not 1e-6 <= bounds[0] <= bounds[1] <= limit:
                raise InvalidArgumentError(
                    f"{name} is {list(bounds)}; it must be a minimum and a maximum, from 1e-6 to {limit}"
                )
    else:
        reject_fields(spec, ["scale", "ratio"], "crop='random'")
    if spec.color == "index" and spec.interpolation not in ("", "nearest"):
        raise InvalidArgumentError(
            f"interpolation is {spec.interpolation!r}, which would blend the ids of color='index'; leave it out"
        )
    interpolations = ["nearest"] if spec.color == "index" else ["bilinear", "bicubic", "nearest"]
    spec.interpolation = get_choice(spec, "interpolation", interpolations)
    spec.antialias = spec.antialias or not spec.HasField("antialias")


def normalize_pixel_options(spec: vision_pb2.DecodeImage) -> None:
    """Validates color, dtype, mean and std, and sets their defaults."""
    spec.color = get_choice(spec, "color", ["rgb", "bgr", "gray", "index"])
    integers, floats = ["uint8", "uint16"], ["float32", "float16", "bfloat16"]
    if spec.color == "index":
        reject_fields(spec, ["mean", "std"], "a color other than 'index'")
        spec.dtype = get_choice(spec, "dtype", [*integers, "int32", "int64"])
    else:
        spec.dtype = get_choice(spec, "dtype", floats + integers if spec.mean or spec.std else integers + floats)
    if spec.dtype in integers:
        reject_fields(spec, ["mean", "std"], "a float dtype")
    channel_count = 1 if spec.color in ("gray", "index") else 3
    for name, default, minimum in (("mean", 0.0, 0), ("std", 1.0, 1e-6)):
        values = list(getattr(spec, name)) or [default]
        if len(values) not in (1, channel_count) or not all(minimum <= value <= 1 for value in values):
            raise InvalidArgumentError(
                f"{name} is {values}; give one number or one for each of the {channel_count} channels, from {minimum} "
                "to 1: they apply to pixels that have been divided by 255"
            )
        getattr(spec, name)[:] = values * (channel_count // len(values))


def normalize_decoder_version(spec: vision_pb2.DecodeImage) -> None:
    if not spec.HasField("decoder_version"):
        spec.decoder_version = 2
    if spec.decoder_version not in (1, 2):
        raise InvalidArgumentError(f"decoder_version is {spec.decoder_version}; it must be 1 or 2")
    if spec.decoder_version == 1 and (spec.color == "index" or spec.dtype == "uint16"):
        raise InvalidArgumentError("decoder_version=1 supports neither color='index' nor dtype='uint16'; leave it out")
    if spec.decoder_version == 1:
        reject_fields(spec, ["masks", "boxes", "apply_orientation"], "decoder_version=2")


def normalize_annotation_options(spec: vision_pb2.DecodeImage) -> None:
    if spec.masks:
        spec.mask_dtype = get_choice(spec, "mask_dtype", ["uint8", "uint16", "int32", "int64"])
    else:
        reject_fields(spec, ["mask_dtype"], "masks=")
    if spec.boxes:
        spec.box_format = get_choice(spec, "box_format", BOX_FORMATS)
    else:
        reject_fields(spec, ["box_format"], "boxes=")


def check_jitter_options(spec: vision_pb2.DecodeImage) -> None:
    for name, limit in _JITTER_LIMITS.items():
        if not 0 <= getattr(spec, name) <= limit:
            raise InvalidArgumentError(f"{name} is {getattr(spec, name)}; it must be from 0 to {limit}")
    if spec.color in ("gray", "index"):
        reject_fields(spec, [*_JITTER_LIMITS] if spec.color == "index" else ["saturation", "hue"], "color='rgb'")
