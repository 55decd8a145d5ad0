import json

import numpy as np
from PIL import Image

from reference.graphs import Graph, NotApplicableError, operator
from reference.media import make_reordered_graph
from reference.randomness import derive_key, generate_random_word
from support.media import encode_audio, encode_gray_video, encode_image


def replacing_operator(kind):
    """Registers `build(generator) -> Graph`. It discards the input graph, so it applies only in tests of `kind`."""

    def register(build):
        @operator(kind)
        def apply(generator, graph):
            if generator.fixture("kind") != kind:
                raise NotApplicableError
            return build(generator)

    return register


def map_rows(graph, ds, transform):
    """`transform(row, index, epoch)` returns the columns that it adds or replaces."""

    def rows(epoch):
        return (row | transform(row, index, epoch) for index, row in enumerate(graph.rows(epoch)))

    return Graph(ds, rows, graph.is_infinite)


def generate_sizes(generator):
    return [generator.random.randint(1, 4) for _ in range(generator.random.randint(1, 7))]


@replacing_operator("load_files")
def _(generator):
    contents = {generator.make_path(".bin"): generator.random.randbytes(size - 1) for size in generate_sizes(generator)}
    for path, data in contents.items():
        path.write_bytes(data)
    contents = {path.name: data for path, data in contents.items()}
    graph = make_reordered_graph(
        generator, "path", [*contents, *generator.random.choices([*contents, "none", None], k=3)]
    )
    if next(iter(graph.rows(0)), {}).get("path") not in contents:
        graph = make_reordered_graph(generator, "path", [*contents] * 6)
    ds = graph.ds.load_files("path", on_missing="null")
    return map_rows(graph, ds, lambda row, *_: {"data": contents.get(row["path"])})


@replacing_operator("parse_json")
def _(generator):
    objects = [{"n": size, "tags": ["a"] * (size - 1), "other": {}} for size in generate_sizes(generator)]
    graph = make_reordered_graph(
        generator, "json", [json.dumps(fields, indent=fields["n"] % 2 or None) for fields in objects]
    )
    ds = graph.ds.parse_json("json", {"n": "int64", "tags": "string[]"}, keep=True)
    return map_rows(graph, ds, lambda row, *_: {name: json.loads(row["json"])[name] for name in ("n", "tags")})


@replacing_operator("probe_image")
def _(generator):
    widths = {encode_image(Image.new("L", (width, 2))): width for width in generate_sizes(generator)}
    graph = make_reordered_graph(generator, "png", [*widths])
    return map_rows(
        graph, graph.ds.probe_image("png"), lambda row, *_: {"png_height": 2, "png_width": widths[row["png"]]}
    )


def make_audio_graph(generator):
    recordings = [[generator.random.randint(-3, 3) / 4 for _ in range(size)] for size in generate_sizes(generator)]
    samples = {encode_audio(np.array(recording), 1024, subtype="FLOAT"): recording for recording in recordings}
    return make_reordered_graph(generator, "wav", [*samples]), samples


@replacing_operator("decode_audio")
def _(generator):
    graph, samples = make_audio_graph(generator)
    return map_rows(graph, graph.ds.decode_audio("wav", sample_rate=1024), lambda row, *_: {"wav": samples[row["wav"]]})


@replacing_operator("probe_audio")
def _(generator):
    graph, samples = make_audio_graph(generator)
    return map_rows(
        graph, graph.ds.probe_audio("wav"), lambda row, *_: {"wav_duration": len(samples[row["wav"]]) / 1024}
    )


@replacing_operator("decode_video")
def _(generator):
    frame_counts = {encode_gray_video(range(size)): size for size in generate_sizes(generator)}
    graph, seed = make_reordered_graph(generator, "video", [*frame_counts]), generator.random.randrange(3)

    def choose_clip(row, index, epoch):
        word = generate_random_word(23, generate_random_word(index, derive_key("decode_video", seed, epoch)))
        last = frame_counts[row["video"]] - 1
        start = int((word >> 11) / 2**53 * max(last, 1))
        return {"video": [[[[min(level, last)] * 3]] for level in (start, start + 1)]}

    return map_rows(graph, graph.ds.decode_video("video", frame_count=2, size=1, clip="random", seed=seed), choose_clip)
