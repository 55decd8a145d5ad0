"""Operators for images."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from feedline._builder.graph import Graph, flatten_column_names, to_number_list
from feedline._builder.records import get_dtype_name


class VisionMethods(Graph):
    def decode_image(
        self,
        column: str,
        *,
        size: int | tuple[int, int] | str | None = None,
        output: str | None = None,
        keep: bool = False,
        crop: Literal["center", "random"] | None = None,
        resize: int | None = None,
        scale: tuple[float, float] | None = None,
        ratio: tuple[float, float] | None = None,
        flip: bool = False,
        seed: int | None = None,
        interpolation: Literal["bilinear", "bicubic", "nearest"] | None = None,
        antialias: bool = True,
        color: Literal["rgb", "bgr", "gray", "index"] = "rgb",
        channels_first: bool = False,
        dtype: Any = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        on_error: Literal["error", "skip", "flag"] = "error",
        max_error_rate: float | None = None,
        first_frame: bool = False,
        decoder_version: Literal[1, 2] | None = None,
        apply_orientation: bool | None = None,
        masks: str | Sequence[str] = (),
        mask_dtype: Any = None,
        boxes: str | Sequence[str] = (),
        box_format: str | None = None,
        brightness: float = 0,
        contrast: float = 0,
        saturation: float = 0,
        hue: float = 0,
    ) -> Self:
        """Decodes JPEG, PNG, WebP, BMP, GIF or TIFF bytes, then crops, resizes, flips and normalizes the pixels.

        Args:
            column: A bytes column, or a struct with the field `bytes`. It may have been batched.
            size: The output (height, width), one number for both, or the name of a column with each image's.
                By default each image keeps its size.
            output: The name of the pixel column (default: the name of `column`).
            keep: Whether to keep `column` too.
            crop: The region that is resized to `size` (default: the whole image).
            resize: For a center crop: the length that the shorter side is resized to first.
            scale: For a random crop: the minimum and maximum fraction of the area (default 0.08 and 1).
            ratio: For a random crop: the minimum and maximum of width / height (default 3/4 and 4/3).
            flip: Whether to flip each image horizontally with probability 0.5.
            seed: Determines the crops and flips, together with the epoch and the element's index.
            interpolation: The resampling filter (default "bilinear", or "nearest" for `color="index"`).
            antialias: Whether to widen the filter when downscaling.
            color: The output channels. "index" gives the unscaled class ids of a mask.
            channels_first: Whether the shape is [channels, height, width] instead of [height, width, channels].
            dtype: The output dtype (default uint8, or float32 with `mean` or `std`). Floats range from 0 to 1.
            mean: Subtracted from values in the range 0 to 1: one number, or one for each channel.
            std: The divisor that is applied after `mean`.
            on_error: "skip" drops elements whose image is missing or corrupt, and makes the dataset sequential.
                "flag" gives them zeros, and false in the column OUTPUT_valid.
            max_error_rate: With "skip": the fraction of dropped rows above which the stream fails (default 0.05).
            first_frame: Whether to decode the first frame of an animation or multi-page TIFF instead of failing.
            decoder_version: 1 selects the decoder of datasets stored in format 1 (default 2).
            apply_orientation: Whether to rotate by the EXIF orientation. By default it does, but a rotated image is an
                error if it is unclear whether its masks or boxes are rotated too.
            masks: Columns of mask files. Each becomes [height, width] ids with the image's crop and flip.
            mask_dtype: The dtype of the masks (default uint8).
            boxes: Columns with four numbers for each box. They are moved and clipped to the output, and the column
                NAME_visible says which boxes still have an area.
            box_format: "xyxy" (the default), "xywh" or "cxcywh" in pixels, or one of these after "normalized_".
            brightness: Scales the brightness by a random factor from 1 - `brightness` to 1 + `brightness`.
            contrast: As `brightness`.
            saturation: As `brightness`.
            hue: Rotates the hue by a random fraction of a turn from -`hue` to `hue`, which is at most 0.5.
        """
        return self._add_node(
            "decode_image",
            column=column,
            size=None if isinstance(size, str) else to_number_list(size),
            size_column=size if isinstance(size, str) else None,
            output=output,
            keep=keep,
            crop=crop,
            resize=resize,
            scale=to_number_list(scale),
            ratio=to_number_list(ratio),
            flip=flip,
            seed=seed,
            interpolation=interpolation,
            antialias=antialias,
            color=color,
            channels_first=channels_first,
            dtype=None if dtype is None else get_dtype_name(dtype),
            mean=to_number_list(mean),
            std=to_number_list(std),
            on_error=on_error,
            max_error_rate=max_error_rate,
            first_frame=first_frame,
            decoder_version=decoder_version,
            apply_orientation=apply_orientation,
            masks=flatten_column_names([masks]),
            mask_dtype=None if mask_dtype is None else get_dtype_name(mask_dtype),
            boxes=flatten_column_names([boxes]),
            box_format=box_format,
            brightness=brightness,
            contrast=contrast,
            saturation=saturation,
            hue=hue,
        )

    def probe_image(
        self,
        column: str,
        *,
        sizes: Sequence[tuple[int, int]] | None = None,
        output: str | None = None,
        on_error: Literal["error", "skip"] = "error",
        max_error_rate: float | None = None,
    ) -> Self:
        """Adds the upright size from each image's header, in the columns OUTPUT_height and OUTPUT_width.

        Args:
            sizes: The (height, width) of each bucket. The one with the nearest aspect ratio goes into OUTPUT_size.
            output: The prefix of the new columns (default: `column`). The other arguments are as in `decode_image`.
        """
        fields = {"column": column, "output": output, "on_error": on_error, "max_error_rate": max_error_rate}
        return self._add_node("probe_image", sizes=to_number_list(sizes), **fields)
