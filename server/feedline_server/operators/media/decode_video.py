"""The decode_video operator."""

import math

from feedline.v1 import media_pb2, vision_pb2
from feedline_server.common.digest import copy_without_defaults
from feedline_server.common.validation import get_choice, reject_fields, require_at_least
from feedline_server.media.stage import MediaStage, StageContext
from feedline_server.operators.media import image_options
from feedline_server.operators.media.base import MediaNode

#: The fields that have the same meaning in DecodeImage.
_FRAME_FIELDS = ("size", "crop", "resize", "scale", "ratio", "flip")


class DecodeVideo(MediaNode[media_pb2.DecodeVideo]):
    kind = "decode_video"
    extra = "video"

    def create_stage(self, spec: media_pb2.DecodeVideo, context: StageContext) -> MediaStage:
        from feedline_server.video.decoding import VideoDecoder

        require_at_least(1, "frame_count", spec.frame_count)
        spec.clip = get_choice(spec, "clip", ["uniform", "random", "center"])
        if spec.clip == "uniform":
            reject_fields(spec, ["stride"], "clip='random' or clip='center'")
        spec.stride = spec.stride if spec.HasField("stride") else 1
        require_at_least(1, "stride", spec.stride)
        frame_fields = {field.name: value for field, value in spec.ListFields() if field.name in _FRAME_FIELDS}
        image_options.normalize_geometry(frame_spec := vision_pb2.DecodeImage(**frame_fields))
        image_options.normalize_pixel_options(frame_spec)
        spec.size[:], spec.scale[:], spec.ratio[:] = frame_spec.size, frame_spec.scale, frame_spec.ratio
        context.settings.enforce_limit("max_image_pixels", math.prod(spec.size), "the pixel count of size is")
        self.is_random = spec.flip or "random" in (spec.crop, spec.clip)
        return VideoDecoder(spec, frame_spec, context)

    def get_canonical_spec(self) -> media_pb2.DecodeVideo:
        return copy_without_defaults(super().get_canonical_spec(), seed=0)
