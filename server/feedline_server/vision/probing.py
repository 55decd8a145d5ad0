"""The stage that reads the sizes of images from their headers."""

import numpy as np

from feedline.schema import ColumnType
from feedline.v1 import vision_pb2
from feedline_server.columnar.columns import Column, NumericColumn
from feedline_server.media.stage import MediaRows, MediaStage, StageContext
from feedline_server.vision.codecs import open_image


class ImageProber(MediaStage):
    tasks_per_thread = 1

    def __init__(self, spec: vision_pb2.ProbeImage, context: StageContext) -> None:
        schema = dict.fromkeys([f"{spec.output}_height", f"{spec.output}_width"], ColumnType("int64"))
        super().__init__(
            spec, context, schema | ({f"{spec.output}_size": ColumnType("int64", (2,))} if spec.sizes else {})
        )

    def compute_columns(self, rows: MediaRows) -> dict[str, Column]:
        sides = rows.map_files(lambda row, data: open_image(data).upright_size)
        arrays = heights, widths = [*np.array([pair or (1, 1) for pair in sides]).T.copy()]
        if self.spec.sizes:
            sizes = np.array(self.spec.sizes, np.int64).reshape(-1, 2)
            # Division is exactly rounded and a logarithm is not, so this gives the same bucket on every machine.
            ratios = np.outer(heights, sizes[:, 1]), np.outer(widths, sizes[:, 0])
            arrays.append(sizes[(np.maximum(*ratios) / np.minimum(*ratios)).argmin(axis=1)])
        return dict(zip(self.schema, map(NumericColumn, arrays), strict=True))
