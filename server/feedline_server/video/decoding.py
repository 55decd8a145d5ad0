"""The stage that decodes video files to clips."""

from typing import Any

import numpy as np
from av.video.reformatter import VideoReformatter

from feedline.schema import Array, ColumnType
from feedline.v1 import media_pb2, vision_pb2
from feedline_server.columnar.columns import Column
from feedline_server.kernels.jit import ByteArray
from feedline_server.media.containers import open_container
from feedline_server.media.outputs import OutputColumn
from feedline_server.media.stage import MediaRows, MediaStage, StageContext
from feedline_server.video.frames import VideoFile
from feedline_server.vision.crops import RANDOM_VALUE_COUNT, choose_crop
from feedline_server.vision.pixel_writer import PixelWriter

#: An estimate of the decoder's memory: up to 16 reference frames with their tables, and one frame in RGB.
_DECODER_BYTES_PER_PIXEL = 40


class VideoDecoder(MediaStage):
    def __init__(self, spec: media_pb2.DecodeVideo, frame_spec: vision_pb2.DecodeImage, context: StageContext) -> None:
        """`frame_spec` has the options for one frame."""
        shape = spec.frame_count, *(spec.size or (None, None)), 3
        super().__init__(spec, context, {spec.output: ColumnType("uint8", shape)})
        self._frame_spec, self._writer = frame_spec, PixelWriter(frame_spec)

    def compute_columns(self, rows: MediaRows) -> dict[str, Column]:
        output = OutputColumn(self.schema[self.spec.output], rows.count)
        # Those of the crop and the flip, and then one for the clip's start.
        random_values = rows.generate_random_values(RANDOM_VALUE_COUNT + 1)

        def decode_file(row: int, data: ByteArray) -> None:
            with open_container(data, self.limits) as container:
                file = VideoFile(container, self.limits)
                clip_bytes = 0 if self.spec.size else 3 * file.pixel_count * self.spec.frame_count
                self.limits.enforce_limit("max_element_bytes", clip_bytes, "would take")
                decoder_bytes = _DECODER_BYTES_PER_PIXEL * file.pixel_count + 2 * len(data)
                with self.reserve_memory(output.retained_bytes + clip_bytes + decoder_bytes):
                    self._decode_clip(file, random_values[row], output, row)

        rows.map_files(decode_file)
        return {self.spec.output: output.build_column(rows.get_valid_mask())}

    def _decode_clip(self, file: VideoFile, random_values: list[float], output: OutputColumn, row: int) -> None:
        frame_indices, reformatter = self._choose_frames(file.frame_count, random_values[-1]), VideoReformatter()
        #: Those of the first frame. A stream may change its size later.
        layout: dict[str, Any] = {}

        def write_frame(index: int, frame: Any) -> None:
            size = layout.setdefault("size", {"width": frame.width, "height": frame.height})
            pixels = reformatter.reformat(frame, format="rgb24", threads=1, **size).to_ndarray()
            pixels = np.rot90(pixels, layout.setdefault("turns", round(frame.rotation / 90)))
            if "clip" not in layout:
                layout["crop"] = choose_crop(self._frame_spec, pixels.shape[:2], self.spec.size, random_values)
                layout["clip"] = output.allocate_row(row, (len(frame_indices), *pixels.shape))
            first, *repeats = np.flatnonzero(frame_indices == index)
            self._writer.write(pixels, layout["crop"], layout["clip"][first])
            for repeat in repeats:
                layout["clip"][repeat] = layout["clip"][first]

        file.decode_frames(np.unique(frame_indices).tolist(), write_frame)

    def _choose_frames(self, total: int, random_value: float) -> Array:
        """Returns the index of each of the clip's frames among the `total` frames of the file."""
        spec, steps = self.spec, np.arange(self.spec.frame_count)
        if spec.clip == "uniform":
            return np.asarray((2 * steps + 1) * total // (2 * spec.frame_count))
        last_start = max(total - 1 - (spec.frame_count - 1) * spec.stride, 0)
        start = int(random_value * (last_start + 1)) if spec.clip == "random" else last_start // 2
        return np.asarray(np.minimum(start + steps * spec.stride, total - 1))
