"""The decode_audio and probe_audio operators."""

from feedline.errors import InvalidArgumentError
from feedline.v1 import media_pb2
from feedline_server.common.validation import require_at_least
from feedline_server.media.stage import MediaStage, StageContext
from feedline_server.operators.media.base import MediaNode


class DecodeAudio(MediaNode[media_pb2.DecodeAudio]):
    kind = "decode_audio"
    extra = "audio"

    def create_stage(self, spec: media_pb2.DecodeAudio, context: StageContext) -> MediaStage:
        from feedline_server.audio.stages import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, AudioDecoder

        if spec.HasField("sample_rate") and not MIN_SAMPLE_RATE <= spec.sample_rate <= MAX_SAMPLE_RATE:
            raise InvalidArgumentError(
                f"sample_rate is {spec.sample_rate}; it must be from {MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,} Hz"
            )
        spec.channels = spec.channels if spec.HasField("channels") else 1
        require_at_least(1, "channels", spec.channels)
        return AudioDecoder(spec, context)


class ProbeAudio(MediaNode[media_pb2.ProbeAudio]):
    kind = "probe_audio"
    extra = "audio"
    replaces_column = False

    def create_stage(self, spec: media_pb2.ProbeAudio, context: StageContext) -> MediaStage:
        from feedline_server.audio.stages import AudioProber

        return AudioProber(spec, context)
