"""Operators for the files that rows name, and for audio and video."""

import os
from typing import Literal, Self

from feedline._builder.graph import Graph, to_number_list


class MediaMethods(Graph):
    def load_files(
        self,
        column: str,
        *,
        output: str = "data",
        directory: str | os.PathLike[str] | None = None,
        on_missing: Literal["error", "null"] = "error",
    ) -> Self:
        """Adds the bytes of the file that each row names. The files are pinned when the dataset is created.

        Args:
            column: A column of paths or bucket URLs under the server's data roots, or of lists of them.
            output: The name of the bytes column.
            directory: The directory of relative paths (default: the first data root).
            on_missing: "null" gives a missing value for a file that does not exist, instead of failing.
        """
        directory = None if directory is None else os.fspath(directory)
        return self._add_node("load_files", column=column, output=output, directory=directory, on_missing=on_missing)

    def decode_audio(
        self,
        column: str,
        *,
        sample_rate: int | None = None,
        channels: int = 1,
        output: str | None = None,
        keep: bool = False,
        on_error: Literal["error", "skip", "flag"] = "error",
        max_error_rate: float | None = None,
    ) -> Self:
        """Decodes WAV, FLAC, MP3, Opus, Vorbis or AAC bytes to float32 samples.

        Args:
            column: A bytes column, or a struct with the field `bytes`. If it has been batched, the rows are padded with
                zeros, and OUTPUT_length has their lengths.
            sample_rate: The rate to resample to. By default each file keeps its rate, in OUTPUT_sample_rate.
            channels: With 1, the shape is [?] and the channels are averaged. Otherwise it is [?, channels].
            output: As in `decode_image`, like the remaining arguments.
        """
        fields = {"output": output, "keep": keep, "on_error": on_error, "max_error_rate": max_error_rate}
        return self._add_node("decode_audio", column=column, sample_rate=sample_rate, channels=channels, **fields)

    def probe_audio(
        self,
        column: str,
        *,
        output: str | None = None,
        on_error: Literal["error", "skip"] = "error",
        max_error_rate: float | None = None,
    ) -> Self:
        """Adds the seconds from each audio file's header, in OUTPUT_duration. The arguments are as in `probe_image`."""
        return self._add_node(
            "probe_audio", column=column, output=output, on_error=on_error, max_error_rate=max_error_rate
        )

    def decode_video(
        self,
        column: str,
        *,
        frame_count: int,
        size: int | tuple[int, int] | None = None,
        clip: Literal["uniform", "random", "center"] = "uniform",
        stride: int | None = None,
        output: str | None = None,
        keep: bool = False,
        crop: Literal["center", "random"] | None = None,
        resize: int | None = None,
        scale: tuple[float, float] | None = None,
        ratio: tuple[float, float] | None = None,
        flip: bool = False,
        seed: int | None = None,
        on_error: Literal["error", "skip", "flag"] = "error",
        max_error_rate: float | None = None,
    ) -> Self:
        """Decodes a clip of each video file to uint8 [frame_count, height, width, 3].

        Args:
            frame_count: The number of frames in a clip.
            clip: "uniform" spaces the frames evenly over the video. "random" and "center" take every `stride`th frame,
                from a random start or around the middle.
            stride: The distance between the frames of a random or center clip (default 1).
            size: As in `decode_image`, like the remaining arguments. All frames have the same crop and flip.
        """
        lists = {"size": to_number_list(size), "scale": to_number_list(scale), "ratio": to_number_list(ratio)}
        fields = {"output": output, "keep": keep, "on_error": on_error, "max_error_rate": max_error_rate}
        fields |= {"crop": crop, "resize": resize, "flip": flip, "seed": seed, **lists}
        return self._add_node(
            "decode_video", column=column, frame_count=frame_count, clip=clip, stride=stride, **fields
        )
