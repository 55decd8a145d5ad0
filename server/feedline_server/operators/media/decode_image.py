"""The decode_image and probe_image operators."""

import math
from collections.abc import Sequence

from feedline.errors import InvalidArgumentError
from feedline.schema import FLOAT_DTYPES, INTEGER_DTYPES
from feedline.v1 import vision_pb2
from feedline_server.common.digest import copy_without_defaults
from feedline_server.common.validation import reject_fields, select_columns
from feedline_server.media.stage import MediaStage, StageContext
from feedline_server.operators.media import image_options
from feedline_server.operators.media.base import MediaNode


class DecodeImage(MediaNode[vision_pb2.DecodeImage]):
    kind = "decode_image"
    extra = "vision"

    def create_stage(self, spec: vision_pb2.DecodeImage, context: StageContext) -> MediaStage:
        from feedline_server.vision.decoding import ImageDecoder

        image_options.normalize_geometry(spec)
        image_options.normalize_pixel_options(spec)
        image_options.normalize_decoder_version(spec)
        image_options.normalize_annotation_options(spec)
        image_options.check_jitter_options(spec)
        context.settings.enforce_limit("max_image_pixels", math.prod(spec.size), "the pixel count of size is")
        spec.masks[:] = map(self.resolve_file_column, [*spec.masks])
        self._check_column_types(spec)
        stage = ImageDecoder(spec, context)
        self.is_random = stage.is_random
        return stage

    def _check_column_types(self, spec: vision_pb2.DecodeImage) -> None:
        types = select_columns(self.schema, [spec.column, *spec.masks, *spec.boxes, *self.list_parameter_columns()])
        if self.list_shape or any(types[name].shape for name in spec.masks):
            reject_fields(spec, ["masks", "boxes"], "one image and one mask in each column, before batching")
        for name in spec.boxes:
            shape, is_real = types[name].shape, types[name].dtype in (*INTEGER_DTYPES, *FLOAT_DTYPES)
            if not (is_real and shape and len(shape) <= 2 and shape[-1] in (4, None)) or types[name].layout == "sparse":
                raise InvalidArgumentError(f"column {name!r} is {types[name]}; it must have four numbers for each box")
        for name in self.list_parameter_columns():
            if types[name].dtype not in INTEGER_DTYPES or types[name].shape != (*self.list_shape, 2):
                raise InvalidArgumentError(
                    f"column {name!r} is {types[name]}; it must have a height and a width for each image, as "
                    "probe_image(sizes=) gives"
                )
        if spec.output in (name.removesuffix(".bytes") for name in self.list_replaced_columns()):
            raise InvalidArgumentError(f"there is a column {spec.output!r} already; give output= another name")

    def list_replaced_columns(self) -> Sequence[str]:
        return [*self.normalized_spec.masks, *self.normalized_spec.boxes]

    def list_parameter_columns(self) -> Sequence[str]:
        return [self.spec.size_column] if self.spec.size_column else []

    def get_canonical_spec(self) -> vision_pb2.DecodeImage:
        # With on_error="skip" the decoder version determines the rows, so versions 1 and 2 need different fingerprints.
        return copy_without_defaults(super().get_canonical_spec(), seed=0, decoder_version=1 if self.skips_rows else 2)


class ProbeImage(MediaNode[vision_pb2.ProbeImage]):
    kind = "probe_image"
    extra = "vision"
    replaces_column = False

    def create_stage(self, spec: vision_pb2.ProbeImage, context: StageContext) -> MediaStage:
        from feedline_server.vision.probing import ImageProber

        if len(spec.sizes) % 2 or min(spec.sizes, default=1) < 1:
            raise InvalidArgumentError(
                f"sizes is {list(spec.sizes)}; it must be pairs of a height and a width of at least 1"
            )
        return ImageProber(spec, context)
