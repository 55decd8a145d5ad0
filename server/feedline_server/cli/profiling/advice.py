"""Identifies a profile's bottleneck, and suggests remedies."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from feedline._transport.credentials import is_loopback
from feedline_server.cli.number_format import format_duration
from feedline_server.cli.profiling.profile import Profile

#: A shorter run mostly measures its startup.
_MIN_PROFILE_SECONDS = 0.5
#: Below this size, the Python overhead of an element exceeds the cost of its bytes.
_SMALL_ELEMENT_BYTES = 16 << 10

#: These operators run in parallel on threads or workers, even in a sequential graph.
_PARALLEL_KINDS = ("decode_image", "decode_audio", "decode_video", "tokenize", "apply")
#: These operators process each row independently, so a row that is dropped before them costs nothing.
_ROW_WISE_KINDS = (
    *_PARALLEL_KINDS,
    "map",
    "parse_example",
    "parse_json",
    "load_files",
    "join",
    "vocabulary",
    "bigtable_lookup",
)

_EXPORT_ADVICE = (
    "Do this work once: `feedline export` one pass of the pipeline up to this node, and train on `read_export`."
)
_COLUMNS_ADVICE = "Name the columns that you use in `columns=`."
_STORAGE_ADVICE = "Its time includes waiting for storage: try a local disk. For a bucket, raise --bucket-cache-bytes."
_PARSING_ADVICE = "Text is parsed again in every epoch: `feedline export` it once, and train on `read_export`."
_COMPRESSION_ADVICE = (
    "If the files are compressed, decompress them: without `on_error` or `index=False`, the source is then indexed."
)
_ADVICE_BY_KIND: dict[str, list[str]] = {
    "read_csv": [_COLUMNS_ADVICE, _PARSING_ADVICE],
    "read_jsonl": [_COLUMNS_ADVICE, _PARSING_ADVICE],
    "read_text": [_PARSING_ADVICE],
    "read_parquet": [
        _COLUMNS_ADVICE,
        "If all of it could stay decoded in memory, raise --memory-cache-bytes.",
        _STORAGE_ADVICE,
    ],
    "read_arrow": [_COLUMNS_ADVICE, _STORAGE_ADVICE],
    "read_export": [_STORAGE_ADVICE],
    "read_npy": ["Files of up to half of --array-cache-bytes together are kept in memory: raise it.", _STORAGE_ADVICE],
    "read_megatron": [_STORAGE_ADVICE],
    "read_files": ["Each row opens a file: pack small files into tar shards for `read_webdataset`.", _STORAGE_ADVICE],
    "read_tfrecord": [_STORAGE_ADVICE],
    "read_webdataset": [_STORAGE_ADVICE],
    "bigtable_scan": ["Scan fewer columns or a narrower range, from a server in the table's region.", _EXPORT_ADVICE],
    "bigtable_lookup": ["Look up fewer columns, from a server in the table's region.", _EXPORT_ADVICE],
    "decode_image": [
        "Store the images closer to the training size: the cost mostly depends on their stored size.",
        "Remove `mean=`, `std=` and a float `dtype=`, if you use them, and normalize on the accelerator.",
    ],
    "decode_audio": ["Store the files at the training sample rate, or add `cache()` after it."],
    "decode_video": [
        "Store the videos closer to the training size and with more keyframes: a clip is decoded from one."
    ],
    "load_files": ["Each row opens a file: `filter` before it, or pack the files into tar shards.", _STORAGE_ADVICE],
    "parse_json": ["Name only the fields that you use.", _EXPORT_ADVICE],
    "join": ["`select` the table's columns that you use, and prefer one integer key."],
    "tokenize": [_EXPORT_ADVICE],
    "parse_example": ["Name only the features that you use.", _EXPORT_ADVICE],
    "apply": [
        'If the function takes one row per call, vectorize it with NumPy and set `per="block"`.',
        "If it is pure Python, set `processes=True`, since threads share one GIL.",
    ],
    "map": ["Compute only the columns that you use, after any `filter`.", _EXPORT_ADVICE],
    "filter": [
        "Filter before the nodes that add columns, or `select` first: it copies the rows that pass.",
        _EXPORT_ADVICE,
    ],
    "unique": ["Keys of up to 8 bytes are the fastest: name one integer column if there is one.", _EXPORT_ADVICE],
    "shuffle": ["With `window=` it copies every column: `select` first, and shuffle before decoding or tokenizing."],
    "mix": ["It copies every column: `select` first, and mix before decoding or tokenizing."],
    "pack": [
        '`mode="split"` is the cheapest, and `segments="lengths"` produces less data to copy and send.',
        _EXPORT_ADVICE,
    ],
    "bucket": ["`select` first, since it copies every column.", _EXPORT_ADVICE],
    "batch": ["If it has `pad=`, try without: lists then come as a `Ragged`, which is smaller to copy and send."],
}


@dataclass(frozen=True)
class Bottleneck:
    #: The first three are in the server. "unknown" means that the run was too short or had no elements.
    where: Literal["node", "framing", "queue", "transport", "client", "unknown"]
    finding: str
    advice: list[str]
    #: The index of the bottleneck node in the pipeline.
    node: int | None = None


def find_bottleneck(profile: Profile) -> Bottleneck:
    if profile.is_complete and not profile.element_count:
        return Bottleneck("unknown", "The dataset is empty.", ["`feedline head NAME --node N` shows each node's rows."])
    if profile.seconds < _MIN_PROFILE_SECONDS:
        finding = f"The run took only {format_duration(profile.seconds)}, which is too short to measure."
        remedy = "Profile it with `repeat()` added." if profile.is_complete else "Raise --seconds or --limit."
        return Bottleneck("unknown", finding, [remedy])
    if profile.bottleneck == "client":
        fraction = min(profile.cpu_seconds / profile.seconds, 1)
        finding = f"The client: it was busy for {fraction:.0%} of the time, mostly decoding frames into Python objects."
        return Bottleneck("client", finding, [*_advise_on_client(profile)])
    if profile.bottleneck == "transport":
        fraction = 1 - profile.compute_phase_fractions()["producing frames"]
        finding = f"The transport: for {fraction:.0%} of the time, frames were in transit over {profile.transport}."
        return Bottleneck("transport", finding, [*_advise_on_transport(profile)])
    if (busy_fraction := profile.work_seconds / (profile.stream.total.making_seconds or 1e-9)) < 0.5:
        finding = f"The server's queue: for {1 - busy_fraction:.0%} of the wait for frames, none was being produced."
        advice = [
            "Other streams occupy the server's threads, or other programs its cores: see `feedline top` and `top`.",
            f"Give the server more cores (it has --threads {profile.thread_count}), or move jobs to another replica.",
        ]
        return Bottleneck("queue", finding, advice)
    return _find_graph_bottleneck(profile)


def _find_graph_bottleneck(profile: Profile) -> Bottleneck:
    fractions, framing_fraction = profile.compute_fractions()
    fractions_by_kind = defaultdict[str, list[float]](list)
    for node, fraction in zip(profile.nodes, fractions, strict=True):
        fractions_by_kind[node.kind].append(fraction)
    # The most expensive node of the most expensive kind: many cheap nodes may outweigh a single expensive one.
    index = max(
        range(len(fractions)),
        key=lambda node_index: (sum(fractions_by_kind[profile.nodes[node_index].kind]), fractions[node_index]),
    )
    kind_fractions = fractions_by_kind[kind := profile.nodes[index].kind]
    if framing_fraction > sum(kind_fractions):
        finding = f"Framing: {framing_fraction:.0%} of the server's work is encoding rows as frames. No node is slow."
        return Bottleneck("framing", finding, [*_advise_fewer_bytes(profile), *_advise_more_compute(profile, None)])
    finding = f"{profile.format_node(index)}, with {fractions[index]:.0%} of the server's work."
    if sum(kind_fractions) > fractions[index] + 0.05:
        group = f"The {len(kind_fractions)} {kind} nodes, with {sum(kind_fractions):.0%} together."
        finding = f"{group} The most expensive is {finding}"
    if profile.compute_phase_fractions()["producing frames"] < 0.5:
        finding += " The server is CPU-bound, which slows its sending too."
    advice = [*_advise_on_node(profile, index), *_advise_more_compute(profile, index)]
    return Bottleneck("node", finding[0].upper() + finding[1:], advice, index)


def _advise_on_client(profile: Profile) -> Iterator[str]:
    if profile.byte_count < _SMALL_ELEMENT_BYTES * profile.element_count or len(profile.info.schema) > 100:
        remedy = "Use a larger batch" if profile.info.batch_size else "End the pipeline with `batch`"
        yield f"{remedy}: each element costs a dict, and an array for each column."
    if text_columns := [
        name for name, column_type in profile.info.schema.items() if column_type.dtype in ("string", "bytes")
    ]:
        yield (
            f"Each value of {', '.join(map(repr, text_columns[:3]))} becomes a Python object: drop it with `select`, "
            "or convert it to numbers on the server with `tokenize`, `vocabulary` or `decode_image`."
        )
    yield from _advise_fewer_columns(profile)
    yield "This is the rate of one reader, on about one core. Each rank has a separate reader."


def _advise_on_transport(profile: Profile) -> Iterator[str]:
    if profile.transport == "a unix socket":
        yield "Shared memory was not used: check the server's --shm-dir and --shm-bytes, and that both are on Linux."
    elif profile.transport == "TCP":
        if profile.stream.transport == "grpc":
            yield "The bulk transport is faster: connect without a proxy, and allow the server's --bulk-port."
        is_local = is_loopback(profile.address.rpartition(":")[0])
        yield (
            f"{'The server is on this machine:' if is_local else 'Run a server beside the trainer,'} "
            "give it `--listen unix:PATH` and connect to that socket to receive batches through shared memory."
        )
    yield from _advise_fewer_bytes(profile)
    yield "This is the rate of one stream. Each rank has a separate stream."


def _advise_fewer_bytes(profile: Profile) -> Iterator[str]:
    dtypes = {column_type.dtype for column_type in profile.info.schema.values()}
    if any(node.kind == "decode_image" for node in profile.nodes) and "float32" in dtypes:
        yield "Send images as uint8, a quarter of float32, and normalize them on the accelerator."
    elif dtypes & {"float32", "float64"}:
        yield "Send fewer bytes: cast floats to a narrower dtype in a `map`."
    yield from _advise_fewer_columns(profile)


def _advise_fewer_columns(profile: Profile) -> Iterator[str]:
    if len(profile.info.schema) > 1:
        yield "`select` only the columns that you use."


def _advise_on_node(profile: Profile, index: int) -> Iterator[str]:
    node = profile.nodes[index]
    if not profile.element_count:
        yield "No element arrived. Each node's row count shows where rows stop; raise --seconds to wait longer."
    if node.kind in _ROW_WISE_KINDS and (consumer_index := _find_selective_consumer(profile, index)) is not None:
        yield f"Most of these rows are dropped by {profile.format_node(consumer_index)}: move it earlier, if you can."
    if node.kind in ("read_tfrecord", "read_webdataset") and not node.indexed:
        yield _COMPRESSION_ADVICE
    yield from _ADVICE_BY_KIND.get(node.kind, [])


def _find_selective_consumer(profile: Profile, index: int) -> int | None:
    """Returns the index of the first downstream filter or unique that keeps under half of its input rows."""
    downstream = {index}
    for later_index, node in enumerate(profile.nodes):
        if downstream.intersection(node.inputs):
            downstream.add(later_index)
            if node.kind in ("filter", "unique") and 2 * node.rows < profile.nodes[node.inputs[0]].rows:
                return later_index
    return None


def _advise_more_compute(profile: Profile, index: int | None) -> Iterator[str]:
    is_parallel = index is not None and profile.nodes[index].kind in _PARALLEL_KINDS
    if profile.info.indexed or is_parallel:
        remedies = [f"Give the server more cores (it has --threads {profile.thread_count})"]
        remedies += ["spread the ranks over more replicas"] * profile.info.indexed
        remedies += ["run this node on Ray with --executor"] * is_parallel
        yield ", or ".join(remedies) + "."
    else:
        first_sequential = next(index for index, node in enumerate(profile.nodes) if not node.indexed)
        yield (
            f"From {profile.format_node(first_sequential)} on, the graph is sequential: it produces one block at a "
            "time, and more replicas would each repeat that work. An export is indexed, and is read on all threads."
        )
