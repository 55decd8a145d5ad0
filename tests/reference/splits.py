import functools

import numpy as np

import feedline as fl
from reference.graphs import Graph, NotApplicableError, add_origins, make_static_graph, operator
from reference.randomness import derive_key, generate_random_word, permute_index
from reference.transforms import choose_column, compute_stable_hash, is_hashable

SLOT_COUNT = 100_000
FRACTIONS = {"b": 0.7, "a": 0.3}


@functools.cache
def get_member_positions(size, low, high):
    return {permute_index(slot, size, derive_key("split", 0)) for slot in range(round(low * size), round(high * size))}


@functools.cache
def get_first_digits(group_index):
    """The first digit of the slots of ten consecutive rows, which is all that shares of whole tenths depend on."""
    rows = sorted(
        range(10 * group_index, 10 * group_index + 10),
        key=lambda row: generate_random_word(row, derive_key("split level", 0, 0)) >> 24,
    )
    return {row: digit for digit, row in enumerate(rows)}


def split_by_position(generator, graph, part, low, high):
    info = generator.describe(graph)
    has_length = info.indexed and info.cardinality is not fl.UNKNOWN
    positions = get_member_positions(info.cardinality if has_length else SLOT_COUNT, low, high)
    ds = graph.ds.split(FRACTIONS, by="position")[part]
    return Graph(ds, lambda epoch: (row for position, row in enumerate(graph.rows(0)) if position in positions))


def split_by_key(generator, graph, part, low, high):
    if any(
        word in str(graph.ds.to_proto()) for word in ("enumerate", "apply", "decode_image")
    ):  # The key may depend on the index.
        raise NotApplicableError
    name, _ = choose_column(generator, graph, lambda kind: is_hashable(kind) and kind.shape == ())

    def is_member(row):
        return low <= compute_stable_hash(row[name], seed=derive_key("split key", 0)) % SLOT_COUNT / SLOT_COUNT < high

    return Graph(graph.ds.split(FRACTIONS, key=name)[part], lambda epoch: filter(is_member, graph.rows(epoch)))


def split_by_origin(generator, graph, part, low, high):
    """Starts a new graph whose column `value` is the row's index in its source."""
    count = generator.choose_row_count() + 8
    rows = add_origins(generator, [{"value": index} for index in range(count)])
    graph = make_static_graph(fl.from_arrays({"value": np.arange(count)}), rows)
    for kind in generator.random.choices(
        ["shuffle", "repeat", "skip", "take", "shard", "filter", "unique", "mix"], k=3
    ):
        extended = generator.apply(kind, graph)
        graph = extended if extended and not extended.is_infinite else graph

    def is_member(row):
        return low <= get_first_digits(row["value"] // 10)[row["value"]] / 10 < high

    return Graph(graph.ds.split(FRACTIONS)[part], lambda epoch: filter(is_member, graph.rows(epoch)))


@operator("split")
def _(generator, graph):
    if graph.is_infinite:
        raise NotApplicableError
    split = generator.random.choice([split_by_position, split_by_key, split_by_origin])
    return split(generator, graph, *generator.random.choice([("a", 0, 0.3), ("b", 0.3, 1)]))
