"""Writes small synthetic inputs for the jobs of this directory: python make_data.py DIRECTORY"""

import io
import json
import shutil
import sys
import tarfile
from pathlib import Path

import av
import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import soundfile
from PIL import Image, ImageDraw

random = np.random.default_rng(0)


def encode_image(image: Image.Image, format: str) -> bytes:
    image.save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


def write_captions(directory: Path) -> None:
    """The same images as files with a manifest, and as a shard in img2dataset's layout."""
    manifest = []
    with tarfile.open(directory / "00000.tar", "w") as shard:
        for index in range(90):
            color, suffix = random.choice(["red", "blue"]), ("jpg", "png", "webp")[index % 3]
            image = Image.new("RGB", random.integers(40, 120, 2).tolist(), color)
            data = encode_image(image, Image.registered_extensions()[f".{suffix}"])
            metadata = {"caption": f"a {color} wall", "similarity": round(random.uniform(0.2, 0.4), 2)}
            (directory / f"{index:04}.{suffix}").write_bytes(data)
            manifest.append({"file": f"{index:04}.{suffix}", **metadata})
            for extension, contents in {suffix: data, "json": json.dumps(metadata, indent=4).encode()}.items():
                (member := tarfile.TarInfo(f"{index:04}.{extension}")).size = len(contents)
                shard.addfile(member, io.BytesIO(contents))
    pyarrow.csv.write_csv(pa.Table.from_pylist(manifest), directory / "manifest.csv")


def write_segmentation(directory: Path) -> None:
    rows = []
    for _ in range(60):
        left, top, width, height = random.integers(8, 40, 4).tolist()
        image, mask = Image.new("RGB", (96, 80), "darkgreen"), Image.new("L", (96, 80))
        for canvas, fill in ((image, "orange"), (mask, 1)):
            ImageDraw.Draw(canvas).ellipse((left, top, left + width - 1, top + height - 1), fill)
        files = {"image": encode_image(image, "JPEG"), "mask": encode_image(mask, "PNG")}
        rows.append(files | {"boxes": [[left, top, width, height]]})
    rows[7]["image"] = rows[7]["image"][:200]  # An interrupted download.
    pq.write_table(pa.Table.from_pylist(rows), directory / "shapes.parquet")


def write_speech(directory: Path) -> None:
    """In the layout of a Hugging Face dataset with an Audio column."""
    formats, rows = [("WAV", None, 8000), ("FLAC", None, 16_000), ("MP3", None, 44_100), ("OGG", "OPUS", 48_000)], []
    for index in range(48):
        (format, subtype, rate), text = formats[index % 4], random.choice(["low", "high"])
        tone = np.sin(2 * np.pi * {"low": 300, "high": 2000}[text] * np.arange(rate * random.uniform(0.2, 1)) / rate)
        soundfile.write(buffer := io.BytesIO(), tone / 2, rate, subtype, format=format)
        rows.append({"audio": {"bytes": buffer.getvalue(), "path": f"{index}.{format.lower()}"}, "text": text})
    pq.write_table(pa.Table.from_pylist(rows), directory / "tones.parquet")


def write_video(directory: Path) -> None:
    for index in range(12):
        (class_directory := directory / ("brightening", "fading")[index % 2]).mkdir(exist_ok=True)
        levels = np.linspace(random.integers(40), random.integers(215, 255), 40)[:: -1 if index % 2 else 1]
        with av.open(class_directory / f"{index}.mp4", "w") as container:
            stream = container.add_stream("libx264", 20, {"g": "10"}, width=64, height=48)
            frames = [av.VideoFrame.from_ndarray(np.full((48, 64, 3), level, np.uint8)) for level in levels]
            for frame in [*frames, None]:
                container.mux(stream.encode(frame))


def write_events(directory: Path) -> None:
    qualities = random.random(200)
    titles = [f"Item {index} ({1990 + index % 30})" for index in range(200)]
    pq.write_table(pa.table({"item": range(200), "title": titles, "quality": qualities}), directory / "items.parquet")
    for _ in range(2):  # One commit for each day.
        items = random.integers(0, 200, 2000)
        clicks = pa.table({"item": items, "clicked": random.random(2000) < qualities[items] ** 4})
        deltalake.write_deltalake(directory / "clicks", clicks, mode="append")
    hours, sensors = np.divmod(np.arange(1200), 3)
    readings = {"sensor": sensors, "time": np.datetime64("2026-01-01T00:00:00") + 3600 * hours}
    pq.write_table(pa.table(readings | {"value": np.sin(hours / 4 + sensors)}), directory / "readings.parquet")


if __name__ == "__main__":
    for write_files in (write_captions, write_segmentation, write_speech, write_video, write_events):
        output_directory = Path(sys.argv[1], "jobs", write_files.__name__.removeprefix("write_"))
        shutil.rmtree(output_directory, ignore_errors=True)
        output_directory.mkdir(parents=True)
        write_files(output_directory)
