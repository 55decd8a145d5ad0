import csv
import gzip
import io
import json
import zlib

import pyarrow as pa

import feedline as fl
from reference.core_sources import WORDS
from reference.graphs import Graph, add_origins, merge_origins, source
from reference.randomness import derive_key, permute_index
from support import writers


def interleave_splits(splits, cycle_length):
    pending, active = iter(splits), [iter(())] * cycle_length
    while active:
        still_active = []
        for iterator in active:
            while (row := next(iterator, None)) is None and (split := next(pending, None)) is not None:
                iterator = iter(split)
            if row is not None:
                still_active.append(iterator)
                yield row
        active = still_active


def order_splits(splits, epoch, shuffle_parts=False, seed=0, reshuffle=None, interleave=1, **_):
    key = derive_key("parts", seed, 0 if reshuffle is False else epoch)
    order = [permute_index(index, len(splits), key) if shuffle_parts else index for index in range(len(splits))]
    return list(interleave_splits([splits[index] for index in order], interleave))


def make_source_graph(generator, read, paths, splits, **options):
    """Returns a source with random order options, whose splits have the rows in `splits`."""
    choice = generator.random.choice
    options["interleave"] = choice([1, 1, 2, 3])
    if options.get("on_error") == "skip":
        options["max_error_rate"] = 1
    if choice([True, False]):
        options |= {"shuffle_parts": True, "seed": choice([0, 5]), "reshuffle": choice([True, True, False])}
    return Graph(read(paths, **options), lambda epoch: order_splits(splits, epoch, **options))


def write_random_files(generator, suffix, make_row, encode, compress=(bytes, bytes, gzip.compress)):
    """Writes one to three files, of which the first is not empty. Returns their paths and their rows."""
    counts = [
        generator.choose_row_count() + 1,
        *(generator.choose_row_count() for _ in range(generator.random.randrange(3))),
    ]
    splits, paths = (
        [[make_row() for _ in range(count)] for count in counts],
        [generator.make_path(suffix) for _ in counts],
    )
    for path, rows in zip(paths, splits, strict=True):
        path.write_bytes(generator.random.choice(compress)(encode(rows)))
        add_origins(generator, rows, path)
    return paths, splits


def insert_corrupt_records(generator, records, corrupt_record, skips_errors):
    records = list(records)
    for _ in range(generator.random.randrange(3) if skips_errors else 0):
        records.insert(generator.random.randint(min(len(records), 1), len(records)), corrupt_record)
    return b"".join(records)


def compress_zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


@source("read_text")
def _(generator):
    choice = generator.random.choice

    def encode(rows):
        return "".join(row["text"] + choice(["\n", "\r\n"]) for row in rows).encode()

    paths, splits = write_random_files(
        generator, ".txt", lambda: {"text": choice(WORDS)}, encode, [bytes, gzip.compress, compress_zstd]
    )
    return make_source_graph(generator, fl.read_text, paths, splits)


@source("read_csv")
def _(generator):
    choice = generator.random.choice

    def encode(rows):
        out = io.StringIO()
        writer = csv.DictWriter(out, generator.random.sample(["value", "text"], 2), delimiter=choice(",;\t"))
        writer.writeheader()
        writer.writerows(rows)
        return out.getvalue().encode()

    def row():
        return {"value": choice(range(6)), "text": choice(["a", "é", 'say "x"', "two\nlines", "a,b"])}

    return make_source_graph(generator, fl.read_csv, *write_random_files(generator, ".csv", row, encode))


@source("read_jsonl")
def _(generator):
    choice, skips_errors = generator.random.choice, generator.random.random() < 0.4

    def encode(rows):
        return insert_corrupt_records(
            generator, (json.dumps(row).encode() + b"\n" for row in rows), b'{"value": \n', skips_errors
        )

    def row():
        return {"value": choice(range(6)), "tokens": [choice(range(3)) for _ in range(choice(range(3)))]}

    options = {"on_error": "skip" if skips_errors else "error", "schema": {"tokens": "int32"}}
    return make_source_graph(generator, fl.read_jsonl, *write_random_files(generator, ".jsonl", row, encode), **options)


def make_tfrecord_graph(generator, make):
    skips_errors = generator.random.random() < 0.3

    def encode(rows):
        records = (writers.encode_tfrecord([row["record"]]) for row in rows)
        return insert_corrupt_records(generator, records, writers.encode_tfrecord([b"abc"])[:-1] + b"?", skips_errors)

    compress = generator.random.choice([[bytes], [bytes], [bytes, gzip.compress, zlib.compress]])
    paths, splits = write_random_files(generator, ".tfrecord", lambda: {"record": make()}, encode, compress)
    return make_source_graph(generator, fl.read_tfrecord, paths, splits, on_error="skip" if skips_errors else "error")


@source("read_tfrecord")
def _(generator):
    return make_tfrecord_graph(generator, lambda: generator.random.choice(WORDS).encode())


@source("parse_example")
def _(generator):
    choice = generator.random.choice

    def record():
        features = {"value": choice(range(6)), "tokens": [choice(range(3)) for _ in range(choice(range(3)))]}
        return writers.serialize_example(
            dict(generator.random.sample(sorted(features.items()), choice([1, 2]))), choice([True, False])
        )

    def parse_row(row):
        features = writers.parse_features(row["record"])
        return {"value": features.get("value", [7])[0], "tokens": features.get("tokens", [])} | merge_origins([row])

    graph = make_tfrecord_graph(generator, record)
    ds = graph.ds.parse_example({"value": fl.Feature("int64", default=7), "tokens": fl.Feature("int32", (None,))})
    return Graph(ds, lambda epoch: [*map(parse_row, graph.rows(epoch))])


@source("read_webdataset")
def _(generator):
    choice, keys = generator.random.choice, iter(range(1000))

    def encode(rows):
        fields = [(row["__key__"], "value", str(row["value"]).encode(), row["txt"]) for row in rows]
        return writers.encode_tar(
            item for key, _, value, txt in fields for item in [(key + ".value", value), (key + ".txt", txt)]
        )

    def row():
        return {"__key__": f"v1.0/{next(keys)}", "value": choice(range(6)), "txt": choice(WORDS).encode()}

    paths, splits = write_random_files(generator, ".tar", row, encode, choice([[bytes], [bytes, gzip.compress]]))
    return make_source_graph(generator, fl.read_webdataset, paths, splits, schema={"value": "int64"})


@source("read_arrow")
def _(generator):
    choice, splits = generator.random.choice, []
    schema = pa.schema({"value": pa.int64(), "text": pa.string()})

    def encode(rows):
        sink, size = pa.BufferOutputStream(), choice([2, 5, 100])
        with choice([pa.ipc.new_file, pa.ipc.new_stream])(sink, schema) as writer:
            writer.write_table(pa.Table.from_pylist(rows, schema), size)
        splits.extend(rows[start : start + size] for start in range(0, len(rows), size))
        return sink.getvalue().to_pybytes()

    paths, _ = write_random_files(
        generator, ".arrow", lambda: {"value": choice(range(6)), "text": choice([*WORDS, None])}, encode, [bytes]
    )
    return make_source_graph(generator, fl.read_arrow, paths, splits, on_error=choice(["error", "error", "skip"]))


@source("read_megatron")
def _(generator):
    choice, paths, splits = generator.random.choice, [], []
    length, stride = choice([(None, None), (2, None), (3, 2)])
    for _ in range(choice([1, 2])):
        documents = [
            [[choice(range(4))] * choice(range(3))] * choice(range(3)) for _ in range(generator.choose_row_count())
        ]
        paths.append(generator.make_path())
        writers.write_megatron(paths[-1], documents)
        rows = [[token for sequence in document for token in sequence] for document in documents]
        if length:
            tokens = [token for row in rows for token in row]
            rows = [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, stride or length)]
        splits.append(add_origins(generator, [{"tokens": row} for row in rows], f"{paths[-1]}.bin"))
    return make_source_graph(generator, fl.read_megatron, paths, splits, length=length, stride=stride)


@source("read_files")
def _(generator):
    directory, splits = generator.make_path(), []
    for label, name in enumerate(["cat", "kind=dog"]):
        (directory / name).mkdir(parents=True)
        for file_index in range(generator.choose_row_count() // 2 + 1):
            (directory / name / f"{file_index}.bin").write_bytes(data := generator.random.choice(WORDS).encode())
            row = {"path": f"{name}/{file_index}.bin", "data": data, "label": label, "kind": [None, "dog"][label]}
            splits.append(add_origins(generator, [row], directory / row["path"]))
    return make_source_graph(generator, fl.read_files, directory, splits, label="folder")
