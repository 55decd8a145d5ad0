"""decode_video against FFmpeg's command line."""

import socket
import struct

import numpy as np
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.media import from_files, run_ffmpeg

SOURCE = ("-f", "lavfi", "-i", "testsrc2=size=96x64:rate=25:duration=2.4")
H264 = "-c:v libx264 -g 12 -bf 3"
ENCODINGS = {
    "h264.mp4": H264,
    "open_gop.mp4": f"{H264} -x264-params open-gop=1:b-adapt=0",
    "bt709.mkv": f"{H264} -vf scale=out_color_matrix=bt709 -colorspace bt709",
    "hevc.mp4": "-c:v libx265 -x265-params keyint=12:log-level=none:pools=none",
    "vp9.webm": "-c:v libvpx-vp9 -g 12 -deadline realtime",
    "mpeg4.avi": "-c:v mpeg4 -g 12 -bf 2",
    "h264.avi": H264,
    "h264.ts": H264,
}


@pytest.fixture(scope="module")
def encode(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")

    def encode(name):
        if not (path := directory / name).exists():
            run_ffmpeg(*SOURCE, *ENCODINGS[name].split(), path)
        return path

    return encode


def decode_with_ffmpeg(path, height=64, width=96):
    data = run_ffmpeg("-i", path, "-fps_mode", "passthrough", "-pix_fmt", "rgb24", "-f", "rawvideo", "-")
    return np.frombuffer(data, np.uint8).reshape(-1, height, width, 3)


def decode_clips(local, data, count=1, **options):
    return [
        row["video"] for row in local.read_elements(from_files(video=[data] * count).decode_video("video", **options))
    ]


def find_frames(clip, frames):
    """Returns the index of each frame of `clip` in `frames`. Versions of swscale round differently."""
    errors = np.array([np.abs(frames.astype(np.int16) - frame).mean(axis=(1, 2, 3)) for frame in clip])
    assert errors.min(axis=1).max() < 1
    return errors.argmin(axis=1).tolist()


@pytest.mark.parametrize("name", ENCODINGS)
def test_clips_have_the_frames_of_ffmpeg(local, encode, name):
    data, frames = encode(name).read_bytes(), decode_with_ffmpeg(encode(name))
    assert find_frames(decode_clips(local, data, frame_count=4)[0], frames) == [7, 22, 37, 52]
    assert find_frames(decode_clips(local, data, frame_count=3, clip="center", stride=2)[0], frames) == [27, 29, 31]
    clips = [
        find_frames(clip, frames) for clip in decode_clips(local, data, 12, frame_count=2, clip="random", stride=5)
    ]
    assert {second - first for first, second in clips} == {5}
    assert len({first for first, _ in clips}) > 6


def test_short_video_repeats_last_frame(local, encode):
    path = encode("h264.mp4")
    (clip,) = decode_clips(local, path.read_bytes(), frame_count=4, clip="random", stride=25)
    assert find_frames(clip, decode_with_ffmpeg(path)) == [0, 25, 50, 59]


def test_rotated_file_that_was_cut_without_encoding_is_shown_as_ffmpeg_shows_it(local, encode, tmp_path):
    run_ffmpeg("-ss", 0.7, "-i", encode("h264.mp4"), "-c", "copy", path := tmp_path / "a.mp4")
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)  # A phone's display matrix.
    path.write_bytes(data)
    frames = decode_with_ffmpeg(path, 96, 64)
    (clip,) = decode_clips(local, path.read_bytes(), frame_count=len(frames))
    assert find_frames(clip, frames) == [*range(len(frames))]


def test_all_frames_have_one_random_crop(local, tmp_path):
    run_ffmpeg(*SOURCE, "-vf", "loop=-1:1", "-frames:v", 4, "-c:v", "ffv1", path := tmp_path / "still.mkv")
    clips = decode_clips(local, path.read_bytes(), 4, frame_count=3, size=(16, 20), crop="random", flip=True)
    assert all(clip.shape == (3, 16, 20, 3) and (clip == clip[0]).all() for clip in clips)
    assert len({clip.tobytes() for clip in clips}) == 4


def test_clip_is_decoded_without_the_earlier_groups_of_pictures(local, encode):
    import av

    data = bytearray(encode("h264.mp4").read_bytes())
    expected = decode_clips(local, bytes(data), frame_count=2, clip="center")
    with av.open(encode("h264.mp4")) as container:
        keyframe = [packet for packet in container.demux() if packet.is_keyframe][1]
    data[keyframe.pos : keyframe.pos + 4] = b"\x7f" * 4
    assert np.array_equal(decode_clips(local, bytes(data), frame_count=2, clip="center"), expected)
    with pytest.raises(fl.DataLossError, match="corrupt"):
        decode_clips(local, bytes(data), frame_count=60)


@pytest.mark.parametrize("name", ["h264.mp4", "bt709.mkv", "mpeg4.avi"])
def test_truncated_and_empty_files_fail_or_are_flagged(local, encode, name):
    data = encode(name).read_bytes()
    damaged = [data[: len(data) // 2], data[:40], b"", b"<html>404</html>"]
    for file in damaged:
        with pytest.raises(fl.DataLossError, match="row 0 of column 'video'"):
            decode_clips(local, file, frame_count=2)
    rows = local.read_elements(
        from_files(video=[data, *damaged]).decode_video("video", frame_count=2, size=8, on_error="flag")
    )
    assert [(row["video_valid"], row["video"].any()) for row in rows] == [(True, True)] + [(False, False)] * 4


def test_randomly_damaged_files_never_crash(local, encode):
    random, outcomes = np.random.default_rng(0), set()
    for name in [*ENCODINGS] * 6:
        data = np.fromfile(encode(name), np.uint8)
        data[random.integers(0, len(data), 4)] = random.integers(0, 256, 4)
        try:
            outcomes.add(decode_clips(local, data.tobytes(), frame_count=3, size=8)[0].shape)
        except (fl.DataLossError, fl.InvalidArgumentError, fl.ResourceExhaustedError) as error:
            outcomes.add(type(error))
    assert {(3, 8, 8, 3), fl.DataLossError} <= outcomes


@pytest.mark.parametrize(
    "limit",
    [{"max_media_seconds": 1}, {"max_image_pixels": 6000}, {"max_element_bytes": 1 << 20}, {"max_memory": 1 << 20}],
)
def test_oversized_video_is_refused(tmp_path, encode, limit):
    with pytest.raises(fl.ResourceExhaustedError, match="--" + next(iter(limit)).replace("_", "-")):
        decode_clips(InProcessServer(tmp_path, **limit), encode("h264.mp4").read_bytes(), frame_count=1000)


def test_playlist_opens_no_file_and_no_url(local, encode):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:2.4,\n{}\n#EXT-X-ENDLIST\n"
        for text in (
            playlist.format(url),
            playlist.format(encode("h264.ts")),
            f"ffconcat version 1.0\nfile {encode('h264.ts')}\n",
        ):
            with pytest.raises(fl.DataLossError, match="not a media file"):
                decode_clips(local, text.encode(), frame_count=1)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
