from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate, count, groupby, islice

import numpy as np
from PIL import Image

import feedline as fl
from feedline.schema import INTEGER_DTYPES
from reference.core_operators import can_batch, iterate_windows, make_batches
from reference.core_sources import WORDS, generate_integers
from reference.graphs import (
    Graph,
    NotApplicableError,
    add_origins,
    make_static_graph,
    merge_origins,
    operator,
    require_rows_if_infinite,
)
from reference.randomness import derive_key, generate_random_word, permute_index
from support.media import VOCABULARY, build_small_tokenizer, encode_image

PACK_COLUMNS = ("segment_ids", "positions", "segment_lengths", "cu_seqlens", "max_seqlen", "labels")


def make_reordered_graph(generator, column, values):
    """Returns a new graph with `values` in `column`, for operators whose input type is rare in random graphs."""
    arrays = {column: np.array(values, object), "value": np.arange(len(values))}
    rows = add_origins(generator, [{column: cell, "value": index} for index, cell in enumerate(values)])
    graph = make_static_graph(fl.from_arrays(arrays), rows)
    for kind in generator.random.sample(["shuffle", "repeat", "skip", "unique"], generator.random.randrange(3)):
        graph = generator.apply(kind, graph) or graph
    return graph


def replace_column(row, old, new, value):
    return {new if name == old else name: value if name == old else cell for name, cell in row.items()}


@operator("tokenize")
def apply_tokenize(generator, graph):
    schema = generator.describe(graph).schema
    if schema.get("text") != fl.ColumnType("string") or "ids" in schema:
        graph = make_reordered_graph(
            generator,
            "text",
            ["a", *generator.random.choices([*WORDS, "a ab é " * 3, None], k=generator.choose_row_count())],
        )
    path, end = generator.make_path(".json"), generator.random.choice([[], ["<end>"]])
    build_small_tokenizer().save(path)

    def rows(epoch):
        for row in graph.rows(epoch):
            words = [] if row["text"] is None else row["text"].split() + end
            yield replace_column(row, "text", "ids", [VOCABULARY.get(word, 0) for word in words])

    return Graph(graph.ds.tokenize(path, output="ids", end_token="".join(end)), rows, graph.is_infinite)


@operator("decode_image")
def _(generator, graph):
    skips_errors, seed = generator.random.random() < 0.4, generator.random.randrange(3)
    arrays = [
        generate_integers(generator, 1, generator.random.choice([2, 2, 3]), 1)
        for _ in range(generator.choose_row_count() + 1)
    ]
    pixels = {encode_image(Image.fromarray(array[..., 0].astype(np.uint8))): array.tolist() for array in arrays}
    files = [*pixels, *([b"no image", None] if skips_errors else [])]
    graph = make_reordered_graph(generator, "image", generator.random.sample(files, len(files)))
    if skips_errors and graph.is_infinite:
        raise NotApplicableError

    def rows(epoch):
        for index, row in enumerate(graph.rows(epoch)):
            step = (
                1
                if generate_random_word(22, generate_random_word(index, derive_key("decode_image", seed, epoch))) >> 63
                else -1
            )
            if row["image"] in pixels:
                yield {**row, "image": [line[::step] for line in pixels[row["image"]]]}

    options = {"on_error": "skip", "max_error_rate": 1} if skips_errors else {}
    ds = graph.ds.decode_image("image", color="gray", flip=True, seed=seed, **options)
    return Graph(ds, rows, graph.is_infinite)


def generate_mix_schedule(quotas, seed):
    input_indices = [input_index for input_index, quota in enumerate(quotas) for _ in range(quota)]
    for number in count():
        order = generate_random_word(number, derive_key("mix rounds", seed)) % min(2**18 // len(input_indices), 4096)
        yield from (
            input_indices[permute_index(index, len(input_indices), derive_key("mix", seed), order)]
            for index in range(len(input_indices))
        )


@operator("mix")
def _(generator, graph):
    quotas = generator.random.choice([[1, 1], [3, 1], [2, 5], [1, 2, 1], [2, 0, 1]])
    seed, on_exhausted = generator.random.randrange(3), generator.random.choice(["stop", "continue"])
    kinds = generator.random.choices(["shuffle", "repeat", "skip", "take", "unique"], k=len(quotas) - 1)
    inputs = [graph, *(generator.apply(kind, graph) or graph for kind in kinds)]
    require_rows_if_infinite(*inputs)

    def rows(epoch):
        iterators = {
            input_index: iter(source.rows(epoch)) for input_index, source in enumerate(inputs) if quotas[input_index]
        }
        for input_index in generate_mix_schedule(quotas, seed):
            if input_index in iterators and (row := next(iterators[input_index], None)) is not None:
                yield row
            elif input_index in iterators:
                del iterators[input_index]
                if on_exhausted == "stop" or not iterators:
                    return

    ds = fl.mix(
        [source.ds for source in inputs], [quota / 10 for quota in quotas], seed=seed, on_exhausted=on_exhausted
    )
    infinite_flags = (source.is_infinite for source, quota in zip(inputs, quotas, strict=True) if quota)
    return Graph(ds, rows, all(infinite_flags) if on_exhausted == "stop" else any(infinite_flags))


def find_list_column(generator, graph):
    """A graph and one of its columns that holds lists of integers."""
    names = [
        name
        for name, column_type in generator.describe(graph).schema.items()
        if column_type.dtype in INTEGER_DTYPES and column_type.layout == "dense" and len(column_type.shape or ()) == 1
        if name not in PACK_COLUMNS
    ]
    return (graph, generator.random.choice(names)) if names else (apply_tokenize(generator, graph), "ids")


def build_pack_row(name, segments, length, pad, segment_format="ids"):
    free_length = length - sum(map(len, segments))
    tokens = [token for segment in segments for token in segment] + [pad] * free_length
    if segment_format == "lengths":
        return {name: tokens, "segment_lengths": list(map(len, segments))}
    row = {
        name: tokens,
        "segment_ids": [number for number, segment in enumerate(segments, 1) for _ in segment] + [0] * free_length,
        "positions": [index for segment in segments for index in range(len(segment))] + [0] * free_length,
    }
    if segment_format == "cu_seqlens":
        lengths = [*map(len, segments), *[free_length] * bool(free_length)]
        row["positions"] = [index for segment_length in lengths for index in range(segment_length)]
        row |= {"cu_seqlens": [0, *accumulate(lengths)], "max_seqlen": max(lengths)}
    return row


def mask_labels(segments, length=0):
    labels = [label for segment in segments if segment for label in (-100, *segment[1:])]
    return labels + [-100] * (length - len(labels))


def pack_by_splitting(documents, length, drop_remainder):
    tokens = ((number, token) for number, document in enumerate(documents) for token in document)
    for window in iterate_windows(tokens, length):
        if len(window) == length or not drop_remainder:
            yield [[token for _, token in group] for _, group in groupby(window, key=lambda pair: pair[0])]


def pack_best_fit(documents, length, window, on_overlong):
    for group in iterate_windows(documents, window):
        kept = (item for item in group if len(item) <= length or on_overlong != "drop")
        segments = [
            segment
            for item in kept
            for segment in islice(iterate_windows(item, length), None if on_overlong == "split" else 1)
        ]
        packs, free = [], []
        for number in sorted(range(len(segments)), key=lambda number: -len(segments[number])):
            fitting = [pack for pack, free_length in enumerate(free) if free_length >= len(segments[number])]
            if (pack := min(fitting, key=free.__getitem__, default=len(packs))) == len(packs):
                packs.append([])
                free.append(length)
            packs[pack].append(number)
            free[pack] -= len(segments[number])
        yield from ([segments[number] for number in pack] for pack in sorted(map(sorted, packs)))


@operator("pack")
def _(generator, graph):
    graph, name = find_list_column(generator, graph)
    if graph.is_infinite and not any(row[name] for row in islice(graph.rows(0), 200, 220)):
        raise NotApplicableError  # It might never find a token.
    choice, schema = generator.random.choice, generator.describe(graph).schema
    length, drop, window = choice([1, 2, 3, 5, 8]), choice([False, True]), choice([1, 2, 5, 50])
    segment_format = choice(["ids", "cu_seqlens", "lengths"])
    on_overlong = choice([None, None, None, "truncate", "split", "truncate" if graph.is_infinite else "drop"])
    labels = choice([None, name])
    keepable = [other for other in schema.keys() - {name, *PACK_COLUMNS} if schema[other].shape == ()]
    keep = sorted(keepable)[: choice([0, 2])]

    def build_row(segments):
        """Each segment is a list of pairs of a token and its document."""
        tokens = [[token for token, _ in segment] for segment in segments]
        documents = [segment[0][1] for segment in segments]
        row = build_pack_row(name, tokens, length, 7, segment_format) | merge_origins(documents)
        row |= {column: [document[column] for document in documents] for column in keep}
        return row | {"labels": mask_labels(tokens, length)} if labels else row

    def rows(epoch):
        documents = ([(token, row) for token in row[name]] for row in graph.rows(epoch))
        packs = (
            pack_best_fit(documents, length, window, on_overlong)
            if on_overlong
            else pack_by_splitting(documents, length, drop)
        )
        return map(build_row, packs)

    options = (
        {"mode": "best_fit", "window": window, "on_overlong": on_overlong} if on_overlong else {"drop_remainder": drop}
    )
    ds = graph.ds.pack(name, length, pad={name: 7}, segments=segment_format, labels=labels, keep=keep, **options)
    return Graph(ds, rows, graph.is_infinite)


def assign_buckets(window, name, size, max_tokens, boundaries, id_column):
    """Returns lists of (index, row). A bucket is sorted by length only where it is the only one."""
    buckets = defaultdict(list)
    ids = [row[id_column] if id_column else index for index, row in enumerate(window)]
    for index, row in sorted(enumerate(window), key=lambda pair: 0 if boundaries else len(pair[1][name])):
        batches = buckets[ids[:index].count(ids[index]), bisect_left(boundaries, len(row[name]))]
        extended = [*(batches[-1] if batches else []), (index, row)]
        if (
            batches
            and len(extended) <= size
            and len(extended) * max(1, *(len(row[name]) for _, row in extended)) <= max_tokens
        ):
            batches[-1] = extended
        else:
            batches.append([(index, row)])
    return sorted(
        (batch for bucket in buckets.values() for batch in bucket),
        key=lambda batch: min(row_index for row_index, _ in batch),
    )


@operator("bucket")
def _(generator, graph):
    id_column = generator.random.choice(
        [None, "value"]
    )  # In the graphs of `make_reordered_graph` it identifies a source row.
    if id_column:
        graph = generator.apply("repeat", apply_tokenize(generator, generator.generate_source("range")))
    graph, name = (graph, "ids") if id_column else find_list_column(generator, graph)
    schema, choice = generator.describe(graph).schema, generator.random.choice
    if not all(map(can_batch, schema.values())) or f"{name}_length" in schema:
        raise NotApplicableError
    size, window, boundaries = choice([1, 2, 3]), choice([3, 4, 7, 50]), choice([[], [1], [1, 3]])
    to_boundary = bool(boundaries) and schema[name].shape == (None,) and choice([False, True])
    max_tokens = None if to_boundary or not schema[name].shape[0] else choice([1, 2]) * schema[name].shape[0]

    def rows(epoch):
        for group in iterate_windows(graph.rows(epoch), window):
            for members in assign_buckets(group, name, size, max_tokens or 10**9, boundaries, id_column):
                (batch,) = make_batches([row for _, row in members], size)
                lengths = batch[f"{name}_length"] = [len(cell) for cell in batch[name]]
                width = next((item for item in boundaries if to_boundary and item >= max(lengths)), max(lengths))
                yield batch | {name: [cell + [7] * (width - len(cell)) for cell in batch[name]]}

    options = {"max_tokens": max_tokens, "boundaries": boundaries, "pad_to_boundary": to_boundary, "window": window}
    return Graph(
        graph.ds.bucket(name, size, pad={name: 7}, allow_duplicates=not id_column, **options), rows, graph.is_infinite
    )
