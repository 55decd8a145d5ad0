"""decode_audio and probe_audio against soundfile and FFmpeg."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import feedline as fl
from support.in_process import InProcessServer
from support.media import encode_audio, from_files, run_ffmpeg

TIMES = np.arange(48_000) / 48_000
#: One second of two tones, one in each channel.
STEREO = 0.4 * np.sin(2 * np.pi * np.outer(TIMES, [440, 1000]))
FORMATS = {"WAV": "PCM_16", "WAVEX": "PCM_24", "RF64": "FLOAT", "FLAC": "PCM_16", "MP3": None, "OGG": "OPUS"}


def decode(local, data, **options):
    return local.read_elements(from_files(audio=[data]).decode_audio("audio", **options))[0]


@pytest.mark.parametrize("format", FORMATS)
def test_samples_and_duration_equal_those_of_soundfile(local, format):
    data = encode_audio(STEREO, 48_000, format, subtype=FORMATS[format])
    expected, _ = soundfile.read(io.BytesIO(data), dtype="float32")
    (row,) = local.read_elements(from_files(audio=[data]).probe_audio("audio").decode_audio("audio", channels=2))
    assert np.array_equal(row["audio"], expected)
    assert (row["audio_sample_rate"], row["audio_duration"]) == (48_000, 1.0)
    np.testing.assert_allclose(decode(local, data)["audio"], expected.mean(axis=1), atol=1e-7)


@pytest.mark.parametrize(
    "options",
    ["-f wav pipe", "-f flac pipe", "-q:a 4 -f mp3 pipe", "-f mp3", "-f opus", "-c:a libopus -f webm", "-f ipod"],
)
def test_resampled_ffmpeg_output_matches_ffmpeg(local, tmp_path, options):
    """A file that is written to a pipe has no length in its header."""
    soundfile.write(source := tmp_path / "source.wav", np.r_[0 * STEREO, STEREO], 48_000)
    path, flags = tmp_path / "encoded", options.removesuffix(" pipe").split()
    if options.endswith("pipe"):
        path.write_bytes(run_ffmpeg("-i", source, *flags, "-"))
    else:
        run_ffmpeg("-i", source, *flags, path)
    expected = np.frombuffer(run_ffmpeg("-i", path, "-ar", 16_000, "-f", "f32le", "-"), np.float32).reshape(-1, 2)
    actual = decode(local, path.read_bytes(), sample_rate=16_000, channels=2)["audio"]
    assert abs(len(actual) - len(expected)) <= (400 if "ipod" in options else 1)
    np.testing.assert_allclose(actual[:31_500], expected[:31_500], atol=0.03)


def test_resampling_removes_tone_above_new_nyquist_frequency(local):
    data = encode_audio(np.sin(2 * np.pi * 10_000 * TIMES), 48_000, subtype="FLOAT")
    assert abs(decode(local, data, sample_rate=16_000)["audio"][200:-200]).max() < 1e-4


def test_hugging_face_struct_is_decoded_and_path_only_row_is_explained(local, tmp_path):
    rows = [{"bytes": encode_audio(STEREO, 48_000, "FLAC"), "path": "a.flac"}, {"bytes": None, "path": "b.flac"}]
    pq.write_table(pa.table({"audio": rows}), tmp_path / "a.parquet")
    ds = fl.read_parquet("a.parquet").decode_audio("audio", sample_rate=8000, on_error="flag")
    assert local.read_elements(ds.take(1))[0]["audio"].shape == (8000,)
    with pytest.raises(fl.InvalidArgumentError, match=r"b\.flac.*load_files\('audio.path'\)"):
        local.read(ds)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_truncated_and_empty_files_fail_or_are_flagged(local, format):
    data = encode_audio(STEREO, 48_000, format, subtype=FORMATS[format])
    damaged = [data[: len(data) * 2 // 3], data[:30], b"", b"<html>404</html>", None]
    for index in range(len(damaged)):
        with pytest.raises(fl.DataLossError, match=r"row 0 of column 'audio' .*on_error='skip'"):
            local.read(from_files(audio=[data, *damaged]).skip(index + 1).decode_audio("audio"))
    ds = from_files(audio=[data, *damaged]).decode_audio("audio", on_error="flag")
    assert local.describe(ds).indexed
    assert [(len(row["audio"]), row["audio_valid"]) for row in local.read(ds)] == [(48_000, True)] + [(0, False)] * 5


def test_randomly_damaged_files_never_crash(local):
    random, files = np.random.default_rng(0), []
    for format, subtype in FORMATS.items():
        for _ in range(12):
            data = np.frombuffer(encode_audio(STEREO[:2000], 48_000, format, subtype=subtype), np.uint8).copy()
            data[random.integers(0, min(len(data), 200), 3)] = random.integers(0, 256, 3)
            files.append(data.tobytes())
    outcomes = set()
    for data in files:
        try:
            outcomes.add(decode(local, data, sample_rate=8000)["audio"].dtype.name)
        except (fl.DataLossError, fl.InvalidArgumentError, fl.ResourceExhaustedError) as error:
            outcomes.add(type(error).__name__)
    assert {"float32", "DataLossError"} <= outcomes


def test_long_file_and_wrong_channel_count_are_refused(tmp_path):
    local = InProcessServer(tmp_path, max_media_seconds=2)
    with pytest.raises(fl.ResourceExhaustedError, match=r"row 0 .* too long.* 3, .*--max-media-seconds"):
        decode(local, encode_audio(np.zeros(24_000), 8000, "FLAC"))
    with pytest.raises(fl.InvalidArgumentError, match="it has 2 channels, but channels is 3"):
        decode(local, encode_audio(STEREO, 48_000), channels=3)


def test_batches_are_formed_by_duration_and_decoded_afterwards(local, monkeypatch):
    from feedline_server.audio import files

    counts = np.random.default_rng(0).integers(100, 4000, 60).tolist()
    ds = from_files(audio=[encode_audio(np.full(count, 0.5), 8000) for count in counts]).probe_audio("audio")
    ds = ds.bucket("audio_duration", max_duration=1).decode_audio("audio", sample_rate=8000)
    batches = local.read_elements(ds)
    assert sorted(length for batch in batches for length in batch["audio_length"]) == sorted(counts)
    for batch in batches:
        assert batch["audio"].size <= 8000
        assert (batch["audio"].sum(axis=1) == batch["audio_length"] / 2).all()

    decoded_files, read_samples = [], files._read_samples
    monkeypatch.setattr(files, "_read_samples", lambda file: decoded_files.append(file) or read_samples(file))
    (last_batch,) = local.read_elements(ds, start=len(batches) - 1)
    assert len(decoded_files) == len(last_batch["audio"])
    with pytest.raises(fl.InvalidArgumentError, match=r"takes 0\.\d+ seconds, but max_duration is 0.1"):
        local.read(
            from_files(audio=[encode_audio(STEREO[:9000], 48_000)])
            .probe_audio("audio")
            .bucket("audio_duration", max_duration=0.1)
        )
