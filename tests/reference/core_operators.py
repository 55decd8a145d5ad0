from itertools import chain, count, islice

import feedline as fl
from feedline.schema import FLOAT_DTYPES, PhysicalLayout
from reference.graphs import ORIGINS, Graph, NotApplicableError, merge_origins, operator, require_rows_if_infinite
from reference.randomness import derive_key, permute_index


def iterate_windows(rows, size):
    rows = iter(rows)
    while window := list(islice(rows, size)):
        yield window


def slice_graph(graph, ds, *bounds, is_infinite):
    return Graph(ds, lambda epoch: islice(graph.rows(epoch), *bounds), is_infinite)


@operator("take")
def _(generator, graph):
    row_count = generator.choose_row_count()
    return slice_graph(graph, graph.ds.take(row_count), row_count, is_infinite=False)


@operator("skip")
def _(generator, graph):
    row_count = generator.random.randrange(6)
    return slice_graph(graph, graph.ds.skip(row_count), row_count, None, is_infinite=graph.is_infinite)


@operator("shard")
def _(generator, graph):
    shard_count = generator.random.randrange(1, 4)
    index = generator.random.randrange(shard_count)
    sharded = slice_graph(
        graph, graph.ds.shard(shard_count, index), index, None, shard_count, is_infinite=graph.is_infinite
    )
    try:
        generator.describe(sharded)
    except fl.InvalidArgumentError as error:
        raise (NotApplicableError if "divides a table's rows" in str(error) else error) from None
    return sharded


@operator("select")
def _(generator, graph):
    schema = list(generator.describe(graph).schema)
    names = generator.random.sample(schema, generator.random.randint(1, len(schema)))

    def rows(epoch):
        return ({name: row[name] for name in names} | merge_origins([row]) for row in graph.rows(epoch))

    return Graph(graph.ds.select(*names), rows, graph.is_infinite)


@operator("concatenate")
def _(generator, graph):
    def get_column_types(graph):
        schema = generator.describe(graph).schema
        return {
            name: (column.dtype, column.layout, column.layout == "ragged" and column.shape)
            for name, column in schema.items()
        }

    expected_types = get_column_types(graph)
    others = chain(
        (generator.extend_graph(generator.generate_source(), generator.random.randrange(2)) for _ in range(4)), [graph]
    )
    pair = [graph, next(other for other in others if get_column_types(other) == expected_types)]
    generator.random.shuffle(pair)
    first, second = pair
    require_rows_if_infinite(*pair)
    is_infinite = first.is_infinite or second.is_infinite
    return Graph(
        first.ds.concatenate(second.ds), lambda epoch: chain(first.rows(epoch), second.rows(epoch)), is_infinite
    )


@operator("repeat")
def _(generator, graph):
    pass_count = generator.random.choice([0, 1, 2, 2, 3, 3, None])

    def rows(epoch):
        for ordinal in islice(count(), pass_count):
            row = None
            for row in graph.rows(derive_key("repeat", epoch, ordinal)):
                yield row
            if row is None:
                return

    return Graph(graph.ds.repeat(pass_count), rows, pass_count is None or graph.is_infinite)


@operator("unique")
def _(generator, graph):
    schema = generator.describe(graph).schema
    names = [name for name, column in schema.items() if column.dtype not in FLOAT_DTYPES]
    if graph.is_infinite or not names:
        raise NotApplicableError
    names = generator.random.sample(names, generator.random.randint(1, len(names)))

    def rows(epoch):
        seen = []
        for row in graph.rows(epoch):
            if (key := [row[name] for name in names]) not in seen:
                seen.append(key)
                yield row

    return Graph(graph.ds.unique(*names), rows)


@operator("shuffle")
def _(generator, graph):
    seed, reshuffle = generator.random.randrange(3), generator.random.random() < 0.8
    is_full_shuffle = generator.describe(graph).indexed and not graph.is_infinite and generator.random.random() < 0.5
    size = None if is_full_shuffle else generator.random.choice([1, 2, 3, 5, 50])

    def rows(epoch):
        key = derive_key("shuffle", seed, epoch if reshuffle else 0)
        for ordinal, window in enumerate(iterate_windows(graph.rows(epoch), size)):
            yield from (window[permute_index(index, len(window), key, ordinal)] for index in range(len(window)))

    return Graph(graph.ds.shuffle(seed=seed, window=size, reshuffle=reshuffle), rows, graph.is_infinite)


def stack_values(values):
    if not isinstance(values[0], dict):
        return values
    return {
        "indices": [[row, *index] for row, value in enumerate(values) for index in value["indices"]],
        "values": [entry for value in values for entry in value["values"]],
        "dense_shape": [len(values), *values[0]["dense_shape"]],
    }


def make_batches(rows, size, drop_remainder=False):
    for window in iterate_windows(rows, size):
        if len(window) == size or not drop_remainder:
            batch = {name: stack_values([row[name] for row in window]) for name in window[0] if name != ORIGINS}
            yield batch | merge_origins(window)


def can_batch(column: fl.ColumnType):
    """Whether every element is sure to stack with its neighbours."""
    return column.physical_layout in (PhysicalLayout.FIXED, PhysicalLayout.LIST) or (
        column.shape is not None and None not in column.shape
    )


@operator("batch")
def _(generator, graph):
    is_batchable = all(map(can_batch, generator.describe(graph).schema.values()))
    size, drop_remainder = generator.random.randint(1, 4) if is_batchable else 1, generator.random.random() < 0.3
    ds = graph.ds.batch(size, drop_remainder=drop_remainder)
    return Graph(ds, lambda epoch: make_batches(graph.rows(epoch), size, drop_remainder), graph.is_infinite)
