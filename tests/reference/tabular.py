from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import accumulate

import deltalake
import numpy as np
import pyarrow as pa

import feedline as fl
from reference.core_operators import can_batch, make_batches
from reference.graphs import Graph, NotApplicableError, add_origins, make_static_graph, operator, source
from reference.media_files import map_rows
from reference.randomness import derive_key, generate_random_word


@source("read_delta")
def _(generator):
    path, rows, paths = generator.make_path(), [], []
    for _ in range(generator.random.randint(1, 2)):
        values = [generator.random.randrange(6) for _ in range(generator.choose_row_count() + 1)]
        deltalake.write_deltalake(path, pa.table({"value": values}), mode="append")
        (new_path,) = {*path.glob("*.parquet")} - {*paths}
        paths.append(new_path)
        rows += add_origins(generator, [{"value": value} for value in values], new_path)
    return make_static_graph(fl.read_delta(path), rows)


def find_integer_column(generator, graph):
    names = [name for name, column in generator.describe(graph).schema.items() if column == fl.ColumnType("int64")]
    if not names:
        raise NotApplicableError
    return generator.random.choice(names)


def validate_indexing_node(generator, graph):
    """Returns `graph`, unless its last node rejects its input as sequential, infinite or random."""
    try:
        generator.describe(graph)
    except fl.InvalidArgumentError as error:
        raise (NotApplicableError if "its input" in str(error) else error) from None
    return graph


@operator("join")
def _(generator, graph):
    name, keys = find_integer_column(generator, graph), generator.random.sample(range(8), 5)
    if {"item_text", "item_found"} & generator.describe(graph).schema.keys():
        raise NotApplicableError
    table = fl.from_arrays({"id": np.array(keys), "text": [f"item {key}" for key in keys]})
    table = generator.random.choice([table, table.repeat(2).unique("id"), table.shuffle(seed=9)])

    def look_up(row, *_):
        return {"item_text": f"item {row[name]}" if row[name] in keys else None, "item_found": row[name] in keys}

    return map_rows(graph, graph.ds.join(table, name, other_on="id", prefix="item_", on_missing="flag"), look_up)


def require_index(generator, graph):
    """A text source would get an offset index, and with it another order for shuffled parts."""
    if graph.is_infinite or not generator.describe(graph).indexed:
        raise NotApplicableError


@operator("sample")
def _(generator, graph):
    require_index(generator, graph)
    name, seed, count = (
        find_integer_column(generator, graph),
        generator.random.randrange(3),
        generator.random.choice([None, 9]),
    )

    def rows(epoch):
        if not (inputs := list(graph.rows(epoch))):
            return
        sizes = Counter(row[name] for row in inputs)
        weights = [1 / sizes[row[name]] for row in inputs]
        ends = [*accumulate(int(weight / max(weights) * float(2**62 // len(inputs))) for weight in weights)]
        for index in range(count or len(inputs)):
            fraction = (generate_random_word(index, derive_key("sample", seed, epoch)) >> 11) / 2**53
            yield inputs[bisect_right(ends, int(fraction * ends[-1]))]

    return validate_indexing_node(generator, Graph(graph.ds.sample(balance_by=name, count=count, seed=seed), rows))


@operator("window")
def _(generator, graph):
    require_index(generator, graph)
    if not all(map(can_batch, generator.describe(graph).schema.values())):
        raise NotApplicableError
    size, stride = generator.random.randint(1, 3), generator.random.randint(1, 2)
    by = [find_integer_column(generator, graph)] if generator.random.random() < 0.5 else []

    def rows(epoch):
        series = defaultdict(list)
        for row in graph.rows(epoch):
            series[tuple(row[name] for name in by)].append(row)
        for members in series.values():
            for start in range(0, len(members) - size + 1, stride):
                yield next(make_batches(members[start : start + size], size)) | {name: members[0][name] for name in by}

    return validate_indexing_node(generator, Graph(graph.ds.window(size, stride=stride, by=by), rows))
