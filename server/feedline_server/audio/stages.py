"""The stages of decode_audio and probe_audio."""

import numpy as np
import soxr

from feedline.schema import Array, ColumnType
from feedline.v1 import media_pb2
from feedline_server.audio.files import AudioFile, open_audio
from feedline_server.columnar.columns import Column, NumericColumn
from feedline_server.kernels.jit import ByteArray
from feedline_server.media.containers import enforce_duration_limit
from feedline_server.media.errors import CorruptMediaError, UnsupportedMediaError
from feedline_server.media.outputs import OutputColumn
from feedline_server.media.stage import MediaRows, MediaStage, StageContext

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 768_000


class AudioDecoder(MediaStage):
    def __init__(self, spec: media_pb2.DecodeAudio, context: StageContext) -> None:
        schema = {spec.output: ColumnType("float32", (None,) if spec.channels == 1 else (None, spec.channels))}
        if not spec.sample_rate:
            schema[f"{spec.output}_sample_rate"] = ColumnType("int64")
        super().__init__(spec, context, schema)

    def compute_columns(self, rows: MediaRows) -> dict[str, Column]:
        spec = self.spec
        output = OutputColumn(self.schema[spec.output], rows.count)

        def decode_file(row: int, data: ByteArray) -> int:
            with open_audio(data, self.limits) as file:
                with self.reserve_memory(output.retained_bytes + self._check_file(file)):
                    output.set_row(row, self._convert_samples(file.decode(), file.sample_rate))
                return file.sample_rate

        sample_rates = rows.map_files(decode_file)
        columns = {spec.output: output.build_column(rows.get_valid_mask())}
        if not spec.sample_rate:
            columns[f"{spec.output}_sample_rate"] = NumericColumn(np.array([rate or 0 for rate in sample_rates]))
        return columns

    def _check_file(self, file: AudioFile) -> int:
        """Returns an estimate of the memory that decoding it takes."""
        channel_count, seconds = self.spec.channels, file.sample_count / file.sample_rate
        enforce_duration_limit(self.limits, seconds)
        if self.spec.sample_rate and not MIN_SAMPLE_RATE <= file.sample_rate <= MAX_SAMPLE_RATE:
            raise UnsupportedMediaError(
                f"its sample rate is {file.sample_rate:,} Hz, outside {MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,}",
                "leave out sample_rate=",
            )
        if channel_count > 1 and file.channel_count not in (1, channel_count):
            raise UnsupportedMediaError(
                f"it has {file.channel_count} channels, but channels is {channel_count}", "give channels=1 to mix them"
            )
        decoded_bytes = 4 * file.sample_count * file.channel_count
        output_bytes = int(4 * seconds * (self.spec.sample_rate or file.sample_rate) * channel_count)
        self.limits.enforce_limit("max_element_bytes", max(decoded_bytes, output_bytes), "would take")
        return 2 * decoded_bytes + output_bytes

    def _convert_samples(self, samples: Array, sample_rate: int) -> Array:
        channel_count, output_rate = self.spec.channels, self.spec.sample_rate or sample_rate
        if not len(samples):
            raise CorruptMediaError("is an audio file without samples")
        if channel_count == 1:  # `mean` is slow along such a short axis.
            samples = samples[:, 0] if samples.shape[1] == 1 else sum(samples.T[1:], samples.T[0]) / samples.shape[1]
        if output_rate != sample_rate:
            samples = soxr.resample(samples, sample_rate, output_rate)
        return samples if channel_count == 1 else np.broadcast_to(samples, (len(samples), channel_count))


class AudioProber(MediaStage):
    def __init__(self, spec: media_pb2.ProbeAudio, context: StageContext) -> None:
        super().__init__(spec, context, {f"{spec.output}_duration": ColumnType("float64")})

    def compute_columns(self, rows: MediaRows) -> dict[str, Column]:
        def read_duration(row: int, data: ByteArray) -> float:
            with open_audio(data, self.limits) as file:
                return file.sample_count / file.sample_rate

        durations = np.array([duration or 0.0 for duration in rows.map_files(read_duration)])
        return dict.fromkeys(self.schema, NumericColumn(durations))
