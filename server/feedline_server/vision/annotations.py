"""The masks and boxes of an image, which get its crop and flip."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.schema import ColumnType, Schema
from feedline.v1 import vision_pb2
from feedline_server.columnar.columns import Column
from feedline_server.kernels.jit import ByteArray
from feedline_server.media.errors import UnsupportedMediaError
from feedline_server.media.outputs import OutputColumn
from feedline_server.media.stage import MediaRows, MediaStage
from feedline_server.vision.boxes import read_boxes, transform_boxes
from feedline_server.vision.codecs import open_image
from feedline_server.vision.codecs.base import DecodeOptions
from feedline_server.vision.crops import Crop
from feedline_server.vision.pixel_writer import PixelWriter


class Geometry(NamedTuple):
    """How one image was transformed."""

    #: The height and width of the input, after any rotation, and of the output.
    sides: tuple[int, int]
    size: tuple[int, int]
    crop: Crop
    #: The file's EXIF orientation.
    orientation: int


def get_annotation_schema(spec: vision_pb2.DecodeImage) -> Schema:
    mask_type = ColumnType(spec.mask_dtype, tuple(spec.size) or (None, None))
    schema = {name.removesuffix(".bytes"): mask_type for name in spec.masks}
    for name in spec.boxes:
        schema |= {name: ColumnType("float32", (None, 4)), f"{name}_visible": ColumnType("bool", (None,))}
    return schema


class AnnotationWriter:
    """Computes the columns of `get_annotation_schema` for one block."""

    def __init__(self, stage: MediaStage, rows: MediaRows, geometries: Sequence[Geometry | None]) -> None:
        self._stage, self._spec, self._rows, self._geometries = stage, stage.spec, rows, geometries
        schema = get_annotation_schema(stage.spec)
        self._outputs = {name: OutputColumn(column_type, rows.count) for name, column_type in schema.items()}

    def compute_columns(self) -> dict[str, Column]:
        for name in self._spec.masks:
            self._write_masks(name)
        for name in self._spec.boxes:
            self._write_boxes(name)
        is_valid = self._rows.get_valid_mask()
        return {name: output.build_column(is_valid) for name, output in self._outputs.items()}

    def _write_masks(self, name: str) -> None:
        spec, output = self._spec, self._outputs[name.removesuffix(".bytes")]
        mask_spec = vision_pb2.DecodeImage(color="index", interpolation="nearest", mean=[0], std=[1])
        writer, options = PixelWriter(mask_spec, "mask_dtype"), DecodeOptions("index", True, spec.first_frame)
        keeps_stored_order = spec.HasField("apply_orientation") and not spec.apply_orientation

        def write_mask(row: int, data: ByteArray) -> None:
            file = open_image(data)
            geometry = self._get_geometry(row, file.orientation.value)
            height, width = (file.height, file.width) if keeps_stored_order else file.upright_size
            if (height, width) != geometry.sides:
                raise UnsupportedMediaError(
                    f"it is {width} by {height}, but its image is {geometry.sides[1]} by {geometry.sides[0]}",
                    "decode it with a decode_image of its own",
                )
            with self._stage.reserve_memory(output.retained_bytes + height * width * (3 + output.dtype.itemsize)):
                ids = file.decode(options, 1)
                ids = file.orientation.undo(ids) if keeps_stored_order else ids
                writer.write(ids[..., np.newaxis], geometry.crop, output.allocate_row(row, geometry.size))

        self._rows.map_files(write_mask, name)

    def _write_boxes(self, name: str) -> None:
        def write_row(row: int) -> None:
            boxes = read_boxes(self._rows.block.columns[name], row)
            sides, size, crop, _ = self._get_geometry(row, 1 if len(boxes) else None)
            boxes, is_visible = transform_boxes(boxes, self._spec.box_format, sides, crop, size)
            self._outputs[name].set_row(row, boxes)
            self._outputs[f"{name}_visible"].set_row(row, is_visible)

        self._rows.map_rows(write_row, name)

    def _get_geometry(self, row: int, orientation: int | None) -> Geometry:
        """`orientation` is the annotation's own. Tools differ in whether they annotate the rotated image."""
        geometry = self._geometries[row]
        assert geometry is not None
        if orientation not in (None, geometry.orientation) and not self._spec.HasField("apply_orientation"):
            raise UnsupportedMediaError(
                f"its image has the EXIF orientation {geometry.orientation}, and it may describe the rotated or the "
                "stored pixels",
                "give apply_orientation=True for the rotated ones or apply_orientation=False for the stored ones",
            )
        return geometry
