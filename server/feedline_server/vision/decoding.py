"""The stage that decodes image files to pixels."""

import math
from typing import Any, NamedTuple

from feedline.schema import ColumnType
from feedline.v1 import vision_pb2
from feedline_server.columnar.columns import Column, get_numeric_values
from feedline_server.kernels.jit import ByteArray
from feedline_server.media.errors import UnsupportedMediaError
from feedline_server.media.outputs import OutputColumn
from feedline_server.media.stage import MediaRows, MediaStage, StageContext
from feedline_server.vision.annotations import AnnotationWriter, Geometry, get_annotation_schema
from feedline_server.vision.codecs import open_image, version_1
from feedline_server.vision.codecs.base import DecodeOptions, ImageFile
from feedline_server.vision.codecs.opencv import REDUCTION_FLAGS
from feedline_server.vision.color_jitter import JITTER_VALUE_COUNT, ColorJitter
from feedline_server.vision.crops import RANDOM_VALUE_COUNT, Box, Crop, choose_crop
from feedline_server.vision.pixel_writer import PixelWriter

#: A JPEG is decoded at a fraction of its size only if the resampler still downscales it by this factor.
_MIN_RESAMPLING_FACTOR = 3


class _DecodePlan(NamedTuple):
    """What follows from an image's header."""

    file: ImageFile
    geometry: Geometry
    #: The factor by which the JPEG decoder downscales.
    reduction: int
    #: An estimate: the decoded samples, and either the output or a converted or rotated copy.
    peak_bytes: int


class ImageDecoder(MediaStage):
    def __init__(self, spec: vision_pb2.DecodeImage, context: StageContext) -> None:
        self._size, self._channel_count, self._is_planar = tuple(spec.size), len(spec.mean), spec.channels_first
        image_type = ColumnType(spec.dtype, self._make_shape(*self._size or (None, None)))
        super().__init__(spec, context, {spec.output: image_type} | get_annotation_schema(spec))
        self._options = DecodeOptions(spec.color, spec.dtype != "uint8" or spec.color == "index", spec.first_frame)
        self._keeps_stored_order = spec.HasField("apply_orientation") and not spec.apply_orientation
        self._writer = PixelWriter(spec)
        self._jitter = ColorJitter(spec) if spec.brightness or spec.contrast or spec.saturation or spec.hue else None
        self.is_random = bool(spec.flip or spec.crop == "random" or self._jitter)

    def compute_columns(self, rows: MediaRows) -> dict[str, Column]:
        """Reads all headers first. Python is several times slower after each decode, which evicts the CPU's caches."""
        spec, output = self.spec, OutputColumn(self.schema[self.spec.output], rows.count)
        value_count = RANDOM_VALUE_COUNT + (JITTER_VALUE_COUNT if self._jitter else 0)
        random_values = rows.generate_random_values(value_count if self.is_random else 0)
        sizes = [self._size] * rows.count
        if spec.size_column:
            sizes = [*map(tuple, get_numeric_values(rows.block.columns[spec.size_column]).tolist())]
        plans = rows.map_files(lambda row, data: self._plan_decode(data, sizes[row], random_values[row], output))

        def decode_row(row: int) -> None:
            plan = plans[row]
            assert plan is not None
            with self.reserve_memory(output.retained_bytes + plan.peak_bytes):
                self._decode_pixels(plan, sizes[row], random_values[row], output, row)
            plans[row] = None  # Pillow keeps the pixels with the file.

        geometries = [plan.geometry if plan else None for plan in plans]
        rows.map_rows(decode_row)
        annotations = AnnotationWriter(self, rows, geometries).compute_columns() if spec.masks or spec.boxes else {}
        return {spec.output: output.build_column(rows.get_valid_mask()), **annotations}

    def _plan_decode(
        self, data: ByteArray, size: tuple[int, ...], random_values: list[float], output: OutputColumn
    ) -> _DecodePlan:
        """`size` is empty if the image keeps its size."""
        file = version_1.open_image(data) if self.spec.decoder_version == 1 else open_image(data)
        pixel_count = file.height * file.width
        if pixel_count > self.limits.max_image_pixels:
            description = f"is {file.width} by {file.height}: its pixel count is"
            self.limits.enforce_limit("max_image_pixels", pixel_count, description)
        sides = (file.height, file.width) if self._keeps_stored_order else file.upright_size
        height, width = size or sides
        output_bytes = 0
        if not self._size:
            if min(height, width) < 1:
                raise UnsupportedMediaError(f"its size is {[*size]}", "give a height and a width of at least 1")
            output_bytes = height * width * self._channel_count * output.dtype.itemsize
            self.limits.enforce_limit("max_element_bytes", output_bytes, "would take")
        crop = choose_crop(self.spec, sides, size, random_values)
        reduction = self._choose_reduction(file, size, random_values)
        decoded_bytes = pixel_count * self._channel_count // reduction**2
        geometry = Geometry(sides, (height, width), crop, file.orientation.value)
        return _DecodePlan(file, geometry, reduction, decoded_bytes + max(decoded_bytes, output_bytes))

    def _decode_pixels(
        self, plan: _DecodePlan, size: tuple[int, ...], random_values: list[float], output: OutputColumn, row: int
    ) -> None:
        file, geometry, reduction, _ = plan
        if self.spec.decoder_version == 1:
            image = version_1.decode_image(file, self._options, reduction)
        else:
            image = file.decode(self._options, reduction)
        if self._keeps_stored_order:
            image = file.orientation.undo(image)
        height, width = image.shape[:2]
        image, crop = image.reshape(height, width, self._channel_count), geometry.crop
        if (sides := (height * reduction, width * reduction)) != geometry.sides:  # OpenCV read another orientation.
            crop = choose_crop(self.spec, sides, size, random_values)
        if not (size or crop.is_flipped or self._is_planar or self._jitter) and image.dtype == output.dtype:
            return output.set_row(row, image)
        if reduction > 1:
            crop = Crop(Box(*(edge / reduction for edge in crop.box)), crop.is_flipped)
        out = output.allocate_row(row, self._make_shape(*size or sides))
        if self._jitter:
            self._jitter.write(image, crop, random_values[RANDOM_VALUE_COUNT:], out)
        else:
            self._writer.write(image, crop, out)

    def _choose_reduction(self, file: ImageFile, size: tuple[int, ...], random_values: list[float]) -> int:
        """Returns the factor by which the JPEG decoder may downscale, in any orientation. It divides both sides."""
        spec, sides = self.spec, (file.height, file.width)
        if not size or min(sides) < 2 * _MIN_RESAMPLING_FACTOR * min(size):
            return 1
        if file.format != "JPEG" or not spec.antialias or spec.interpolation == "nearest":
            return 1
        boxes = [choose_crop(spec, oriented, size, random_values).box for oriented in (sides, sides[::-1])]
        max_reduction = min(min(box.height / size[0], box.width / size[1]) for box in boxes) / _MIN_RESAMPLING_FACTOR
        return next(
            factor for factor in REDUCTION_FLAGS if factor <= max(max_reduction, 1) and math.gcd(*sides) % factor == 0
        )

    def _make_shape(self, height: Any, width: Any) -> tuple[Any, ...]:
        return (self._channel_count, height, width) if self._is_planar else (height, width, self._channel_count)
