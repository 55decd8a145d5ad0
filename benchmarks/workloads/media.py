"""Speech, video and images with masks, each on two inputs. The peers hold the files in memory.

Each ceiling is the bare decoder on all cores: it neither resamples, resizes nor batches.
"""

import functools
import io
import random
import subprocess
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from harness import DATA_DIRECTORY, Workload, map_on_all_cores, map_with_spdl
from libraries import fl
from workloads.augment import sample_crop
from workloads.vision import write_jpegs

SAMPLE_RATE, CLIP_FRAMES, CLIP_STRIDE, CLIP_SIZE, MASKED_SIZE = 16_000, 8, 4, (112, 112), (256, 256)
FILE_COUNT = 24


def run_ffmpeg(*arguments: Any) -> None:
    subprocess.run(["ffmpeg", "-v", "error", "-nostdin", *map(str, arguments)], check=True)


def write_audio(directory: str, suffix: str, sample_rate: int) -> None:
    """Modulated noise of 2 to 14 seconds, which compresses about as speech does."""
    import soundfile

    rng = np.random.default_rng(0)
    for index in range(FILE_COUNT):
        count = int(sample_rate * rng.uniform(2, 14))
        noise = np.convolve(rng.normal(0, 0.02, count), np.hanning(9), "same")
        soundfile.write(
            f"{directory}/{index}.{suffix}", noise * np.sin(np.arange(count) * 9 / sample_rate), sample_rate
        )


def write_videos(directory: str, size: str, keyframe_interval: int) -> None:
    source = f"testsrc2=size={size}:rate=30:duration=5,noise=alls=8:allf=t"
    run_ffmpeg("-f", "lavfi", "-i", source, "-preset", "veryfast", "-g", keyframe_interval, f"{directory}/0.mp4")


def write_masked_images(directory: str, scale: int) -> None:
    import pyarrow as pa
    from PIL import Image

    write_jpegs()
    rows = []
    for path in sorted(DATA_DIRECTORY.glob("jpegs/*/*.jpg"))[::13][: 4 * FILE_COUNT]:
        image = Image.open(path)
        image = image.resize((image.width * scale, image.height * scale))
        mask = image.resize((8, 6)).resize(image.size, Image.Resampling.BICUBIC).quantize(6)
        image.save(image_file := io.BytesIO(), "JPEG", quality=90)
        mask.save(mask_file := io.BytesIO(), "PNG", bits=8)
        rows.append({"image": image_file.getvalue(), "mask": mask_file.getvalue()})
    with pa.ipc.new_file(f"{directory}/0.arrow", (table := pa.Table.from_pylist(rows)).schema) as writer:
        writer.write_table(table)


def decode_audio(data: bytes) -> tuple[np.ndarray, int]:
    import soundfile

    return soundfile.read(io.BytesIO(data), dtype="float32")


def load_audio(data: bytes) -> tuple[np.ndarray]:
    import soxr

    samples, sample_rate = decode_audio(data)
    return (samples if sample_rate == SAMPLE_RATE else soxr.resample(samples, sample_rate, SAMPLE_RATE),)


def decode_clip(data: bytes, skips_frames: bool = False) -> list[Any]:
    """Seeks to a random clip, as PyAV's documentation does. `skips_frames` omits the unused non-reference frames."""
    import av

    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count, frames = 1, []
        step = stream.duration // stream.frames
        start = random.randint(0, stream.frames - 1 - (CLIP_FRAMES - 1) * CLIP_STRIDE)
        times = [(start + index * CLIP_STRIDE) * step for index in range(CLIP_FRAMES)]
        container.seek(times[0], stream=stream)
        for packet in container.demux(stream):
            if skips_frames:
                stream.codec_context.skip_frame = "DEFAULT" if packet.pts in times else "NONREF"
            frames += [frame for frame in packet.decode() if frame.pts in times]
            if len(frames) == CLIP_FRAMES:
                break
        return frames


def resize_frames(frames: np.ndarray) -> tuple[np.ndarray]:
    import torch
    from torchvision.transforms.v2 import functional

    torch.set_num_threads(1)
    left, top, right, bottom = sample_crop(frames.shape[2], frames.shape[1])
    clip = torch.from_numpy(frames)[:, top:bottom, left:right].permute(0, 3, 1, 2)
    clip = functional.resize(clip, list(CLIP_SIZE), antialias=True)
    return ((clip.flip(3) if random.random() < 0.5 else clip).permute(0, 2, 3, 1).numpy(),)


def load_clip(data: bytes) -> tuple[np.ndarray]:
    from av.video.reformatter import VideoReformatter

    reformat = functools.partial(VideoReformatter().reformat, format="rgb24", threads=1)
    return resize_frames(np.stack([reformat(frame).to_ndarray() for frame in decode_clip(data)]))


def decode_masked_image(row: dict[str, bytes]) -> tuple[np.ndarray, np.ndarray]:
    import simplejpeg
    from PIL import Image

    return simplejpeg.decode_jpeg(row["image"]), np.asarray(Image.open(io.BytesIO(row["mask"])))


def load_masked_image(row: dict[str, bytes]) -> tuple[np.ndarray, np.ndarray]:
    import torch
    import torchvision
    from PIL import Image
    from torchvision.transforms.v2 import functional

    torch.set_num_threads(1)
    image = torchvision.io.decode_jpeg(torch.frombuffer(bytearray(row["image"]), dtype=torch.uint8))
    left, top, right, bottom = box = sample_crop(image.shape[2], image.shape[1])
    image = functional.resize(image[:, top:bottom, left:right], list(MASKED_SIZE), antialias=True).permute(1, 2, 0)
    mask = np.array(Image.open(io.BytesIO(row["mask"])).resize(MASKED_SIZE, Image.Resampling.NEAREST, box))
    return (image.flip(1).numpy(), mask[:, ::-1]) if random.random() < 0.5 else (image.numpy(), mask)


def stack_rows(rows: list[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    """Pads the first dimension with zeros."""
    batches = []
    for arrays in zip(*rows, strict=True):
        batches.append(np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype))
        for out, array in zip(batches[-1], arrays, strict=True):
            out[: len(array)] = array
    return batches


def read_rows(directory: str) -> list[Any]:
    import pyarrow as pa

    paths = sorted((DATA_DIRECTORY / directory).iterdir())
    if paths[0].suffix == ".arrow":
        return pa.ipc.open_file(paths[0]).read_all().to_pylist()
    return [path.read_bytes() for path in paths]


def build_loader_arguments(directory: str, job: Job) -> dict[str, Any]:
    import torch

    def collate(rows: list[Any]) -> list[Any]:
        return [*map(torch.from_numpy, stack_rows([*map(job.load, rows)]))]

    rows = read_rows(directory)
    indices = np.random.default_rng(0).integers(0, len(rows), 10**6).tolist()
    return {"dataset": rows, "sampler": indices, "batch_size": job.batch_size, "collate_fn": collate}


def read_with_spdl(directory: str, job: Job) -> Iterator[Any]:
    rows = read_rows(directory)
    return map_with_spdl(lambda _: stack_rows([*map(job.load, random.choices(rows, k=job.batch_size))]))


def read_with_decoder(directory: str, job: Job) -> Iterator[Any]:
    from workloads.ceiling_work import tune_allocator_like_server

    tune_allocator_like_server()
    rows = read_rows(directory)
    return map_on_all_cores(lambda _: [*map(job.decode, random.choices(rows, k=job.batch_size))])


def build_dataset(directory: str, job: Job) -> Any:
    source = fl.read_arrow if job is MASKS else functools.partial(fl.read_files, columns=["data"])
    return job.add_nodes(source(directory).repeat(64).shuffle().repeat()).batch(job.batch_size, pad=0)


def prepare_directory(name: str, write_files: Callable[..., None], *arguments: Any) -> None:
    if not (directory := DATA_DIRECTORY / name).exists():
        (unfinished := directory.with_suffix(".unfinished")).mkdir(exist_ok=True)
        write_files(str(unfinished), *arguments)
        unfinished.rename(directory)


class Job(NamedTuple):
    batch_size: int
    #: The bare decoder, and all of a peer's work for one row.
    decode: Callable[[Any], Any]
    load: Callable[[Any], tuple[np.ndarray, ...]]
    add_nodes: Callable[[Any], Any]


AUGMENTATION = {"crop": "random", "flip": True}
CLIP_OPTIONS = {"frame_count": CLIP_FRAMES, "stride": CLIP_STRIDE, "clip": "random", "size": CLIP_SIZE, **AUGMENTATION}
AUDIO = Job(8, decode_audio, load_audio, lambda ds: ds.decode_audio("data", sample_rate=SAMPLE_RATE))
VIDEO = Job(
    1, functools.partial(decode_clip, skips_frames=True), load_clip, lambda ds: ds.decode_video("data", **CLIP_OPTIONS)
)
MASKS = Job(
    8,
    decode_masked_image,
    load_masked_image,
    lambda ds: ds.decode_image("image", masks="mask", size=MASKED_SIZE, **AUGMENTATION),
)
INPUTS = {
    "audio_flac": (AUDIO, write_audio, "flac", 16_000),
    "audio_mp3": (AUDIO, write_audio, "mp3", 48_000),
    "video_small": (VIDEO, write_videos, "340x256", 60),
    "video_large": (VIDEO, write_videos, "854x480", 30),
    "masks_small": (MASKS, write_masked_images, 1),
    "masks_large": (MASKS, write_masked_images, 2),
}
for name, (job, *writer) in INPUTS.items():
    prepare = functools.partial(prepare_directory, name, *writer)
    workload = Workload(name, job.batch_size, prepare=prepare, target_ratios={"torch_loader": 2, "spdl": 1})
    workload.register("feedline")(functools.partial(build_dataset, name, job))
    workload.register("torch")(functools.partial(build_loader_arguments, name, job))
    workload.register("spdl")(functools.partial(read_with_spdl, name, job))
    workload.register("plain", "ceiling: decoder")(functools.partial(read_with_decoder, name, job))
