from itertools import count

import feedline as fl
from feedline.schema import BINARY_DTYPES, INTEGER_DTYPES, PhysicalLayout
from reference.core_operators import can_batch, make_batches
from reference.graphs import Graph, NotApplicableError, merge_origins, operator, require_rows_if_infinite
from reference.randomness import MASK, derive_key, mix64

GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def compute_stable_hash(*values, seed=0):
    """A reference implementation of the expression function `hash`."""
    state = derive_key("hash", seed)
    for value in values:
        if isinstance(value, int):
            state = mix64((state ^ value & MASK) + GOLDEN_GAMMA & MASK)
            continue
        data = value.encode() if isinstance(value, str) else value or b""
        state = mix64((state ^ (MASK if value is None else len(data))) - GOLDEN_GAMMA & MASK)
        for offset in range(0, len(data), 8):
            state = mix64((state ^ int.from_bytes(data[offset : offset + 8], "little")) + GOLDEN_GAMMA & MASK)
    return state >> 1


def map_nested(function, cell):
    return [map_nested(function, item) for item in cell] if isinstance(cell, list) else function(cell)


def flatten_nested(cell):
    return [leaf for item in cell for leaf in flatten_nested(item)] if isinstance(cell, list) else [cell]


def choose_column(generator, graph, predicate):
    """Returns the name and type of a random column whose type satisfies `predicate`."""
    candidates = [
        (name, column_type) for name, column_type in generator.describe(graph).schema.items() if predicate(column_type)
    ]
    if not candidates:
        raise NotApplicableError
    return generator.random.choice(candidates)


def is_hashable(column_type):
    return column_type.layout != "sparse" and column_type.dtype in (*INTEGER_DTYPES, *BINARY_DTYPES)


def make_unused_name(generator, graph, prefix):
    schema = generator.describe(graph).schema
    return next(name for number in count() if (name := f"{prefix}{number}") not in schema)


def map_rows(graph, ds, transform):
    return Graph(ds, lambda epoch: map(transform, graph.rows(epoch)), graph.is_infinite)


@operator("map")
def _(generator, graph):
    name, _ = choose_column(generator, graph, is_hashable)
    output = generator.random.choice([name, make_unused_name(generator, graph, "mapped")])
    ds = graph.ds.map({output: f"hash(col({name!r})) % 5 + 1"})
    return map_rows(
        graph, ds, lambda row: {**row, output: map_nested(lambda cell: compute_stable_hash(cell) % 5 + 1, row[name])}
    )


@operator("filter")
def _(generator, graph):
    if graph.is_infinite:  # It might never find another row.
        raise NotApplicableError
    (name, _), rejected_remainder = choose_column(generator, graph, is_hashable), generator.random.randrange(3)
    ds = graph.ds.filter(f"sum(hash(col({name!r})) % 7) % 3 != {rejected_remainder}")

    def is_selected(row):
        return sum(compute_stable_hash(cell) % 7 for cell in flatten_nested(row[name])) % 3 != rejected_remainder

    return Graph(ds, lambda epoch: filter(is_selected, graph.rows(epoch)))


def apply_rename(graph, names):
    return map_rows(graph, graph.ds.rename(names), lambda row: {names.get(old, old): row[old] for old in row})


@operator("rename")
def _(generator, graph):
    return apply_rename(
        graph, {choose_column(generator, graph, bool)[0]: make_unused_name(generator, graph, "renamed")}
    )


@operator("enumerate")
def _(generator, graph):
    name, start = make_unused_name(generator, graph, "index"), generator.random.choice([0, 0, 5])

    def rows(epoch):
        return ({**row, name: number} for number, row in enumerate(graph.rows(epoch), start))

    return Graph(graph.ds.enumerate(name, start=start), rows, graph.is_infinite)


@operator("zip")
def _(generator, graph):
    other = generator.random.choice(
        [graph, generator.extend_graph(generator.generate_source(), generator.random.randrange(2))]
    )
    prefix = "z" * max(map(len, generator.describe(graph).schema))
    pair = [graph, apply_rename(other, {name: prefix + name for name in generator.describe(other).schema})]
    generator.random.shuffle(pair)
    first, second = pair
    require_rows_if_infinite(*pair)
    if other is not graph and any("skip" in str(item.ds.to_proto()) for item in pair):
        raise NotApplicableError

    def rows(epoch):
        pairs = zip(first.rows(epoch), second.rows(epoch), strict=False)
        return (left | right | merge_origins([left, right]) for left, right in pairs)

    return Graph(fl.zip(first.ds, second.ds), rows, first.is_infinite and second.is_infinite)


def unstack_value(cell):
    if not isinstance(cell, dict):
        return cell
    entries = list(zip(cell["indices"], cell["values"], strict=True))
    return [
        {
            "indices": [index[1:] for index, _ in entries if index[0] == row],
            "values": [value for index, value in entries if index[0] == row],
            "dense_shape": cell["dense_shape"][1:],
        }
        for row in range(cell["dense_shape"][0])
    ]


def apply_padded_batch(generator, graph):
    """Batches, in which one column of lists is padded if there is one."""
    schema, size, drop = (
        generator.describe(graph).schema,
        generator.random.randint(1, 3),
        generator.random.random() < 0.5,
    )
    if not all(map(can_batch, schema.values())):
        raise NotApplicableError
    lists = [
        name
        for name, column_type in schema.items()
        if column_type.physical_layout is PhysicalLayout.LIST and column_type.shape == (None,)
    ]
    lists = [name for name in lists if schema[name].dtype in INTEGER_DTYPES and f"{name}_length" not in schema][:1]

    def rows(epoch):
        for batch in make_batches(graph.rows(epoch), size, drop):
            for name in lists:
                lengths = batch[f"{name}_length"] = [len(cell) for cell in batch[name]]
                batch[name] = [cell + [9] * (max(lengths) - len(cell)) for cell in batch[name]]
            yield batch

    return Graph(graph.ds.batch(size, drop_remainder=drop, pad=dict.fromkeys(lists, 9)), rows, graph.is_infinite)


@operator("unbatch")
def _(generator, graph):
    if generator.random.random() < 0.6:
        graph = apply_padded_batch(generator, graph)
        names = list(generator.describe(graph).schema)
    elif graph.is_infinite:
        raise NotApplicableError
    else:
        names = [choose_column(generator, graph, lambda column_type: bool(column_type.shape))[0]]

    def rows(epoch):
        for row in graph.rows(epoch):
            for cells in zip(*(unstack_value(row[name]) for name in names), strict=True):
                yield row | dict(zip(names, cells, strict=True))

    return Graph(graph.ds.unbatch(*names), rows, graph.is_infinite)


@operator("to_sparse")
def _(generator, graph):
    name, _ = choose_column(
        generator,
        graph,
        lambda column_type: is_hashable(column_type) and column_type.shape is not None and len(column_type.shape) < 2,
    )
    output = make_unused_name(generator, graph, "sparse")
    ds = graph.ds.map({output: f"hash(col({name!r})) % 4"}).to_sparse(output, 4, values=output)

    def transform(row):
        indices = [compute_stable_hash(cell) % 4 for cell in flatten_nested(row[name])]
        return {**row, output: {"indices": [[index] for index in indices], "values": indices, "dense_shape": [4]}}

    return map_rows(graph, ds, transform)


@operator("vocabulary")
def _(generator, graph):
    name, column_type = choose_column(
        generator, graph, lambda column_type: is_hashable(column_type) and column_type.dtype != "bytes"
    )
    entries = vocabulary = ["ab", "é", "a"] if column_type.dtype == "string" else [3, 0, -1]
    if generator.random.random() < 0.5:
        vocabulary = generator.make_path(".vocabulary")
        vocabulary.write_text("".join(f"{entry}\n" for entry in entries), "utf-8")

    def get_id(cell):
        return entries.index(cell) if cell in entries else 3 + compute_stable_hash(cell) % 2

    ds = graph.ds.vocabulary(name, vocabulary, oov_buckets=2)
    return map_rows(graph, ds, lambda row: {**row, name: map_nested(get_id, row[name])})
