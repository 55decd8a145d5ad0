import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse

import feedline as fl
from reference.graphs import add_origins, make_static_graph, source

WORDS = ["", "a", "a\0", "ab", "é", "日本", "a longer piece of text"]


def generate_integers(generator, *shape, upper_bound=6):
    return np.array([generator.random.randrange(upper_bound) for _ in range(int(np.prod(shape)))], np.int64).reshape(
        shape
    )


def choose_shape(generator):
    return generator.random.choice([(), (), (), (2,), (3,), (2, 2), (2, 1)])


def transpose_columns(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@source("range")
def _(generator):
    start, step = generator.random.randrange(-5, 6), generator.random.choice([1, 1, 2, -1, -3])
    stop = start + step * generator.choose_row_count()
    rows = [{"value": value} for value in range(start, stop, step)]
    return make_static_graph(fl.range(start, stop, step), add_origins(generator, rows))


@source("from_arrays")
def _(generator):
    count = generator.choose_row_count()
    arrays = {"value": generate_integers(generator, count, *choose_shape(generator))}
    if count and generator.random.random() < 0.4:
        arrays["text"] = np.array([*WORDS, None], object)[
            generate_integers(generator, count, *choose_shape(generator), upper_bound=8)
        ]
        arrays["weight"] = generate_integers(generator, count).astype(np.float32) / 4
    rows = transpose_columns({name: array.tolist() for name, array in arrays.items()})
    return make_static_graph(fl.from_arrays(arrays), add_origins(generator, rows))


def build_sparse_rows(entries, shape):
    return [
        {
            "value": {
                "indices": [index[1:] for index, _ in entries if index[0] == row],
                "values": [value for index, value in entries if index[0] == row],
                "dense_shape": list(shape[1:]),
            }
        }
        for row in range(shape[0])
    ]


def generate_sparse_entries(generator, shape):
    count = generator.choose_row_count() if shape[0] else 0
    return [([generator.random.randrange(size) for size in shape], generator.random.randrange(4)) for _ in range(count)]


@source("from_sparse")
def _(generator):
    shape = [generator.choose_row_count(), *generator.random.choice([[], [4], [4], [5], [2, 3]])]
    entries = generate_sparse_entries(generator, shape)
    ds = fl.from_sparse([index for index, _ in entries], np.array([value for _, value in entries], np.int64), shape)
    return make_static_graph(ds, add_origins(generator, build_sparse_rows(entries, shape)))


@source("read_sparse")
def _(generator):
    shape, path = (generator.choose_row_count(), 4), generator.make_path(".npz")
    entries = generate_sparse_entries(generator, shape)
    coordinates = np.array([index for index, _ in entries], np.int64).reshape(-1, 2).T
    values = np.array([value for _, value in entries], np.int64)
    scipy.sparse.save_npz(path, scipy.sparse.coo_array((values, tuple(coordinates)), shape))
    return make_static_graph(fl.read_sparse(path), add_origins(generator, build_sparse_rows(entries, shape), path))


@source("read_npy")
def _(generator):
    shape, paths, rows = choose_shape(generator), [], []
    for _ in range(generator.random.randrange(1, 4)):
        array = generate_integers(generator, generator.choose_row_count(), *shape)
        paths.append(generator.make_path(".npy"))
        np.save(paths[-1], generator.random.choice([array, np.asfortranarray(array), array.astype(">i8")]))
        rows += add_origins(generator, [{"value": row} for row in array.tolist()], paths[-1])
    return make_static_graph(fl.read_npy(paths), rows)


@source("read_parquet")
def _(generator):
    choice = generator.random.choice
    value_generators = {
        "value": (pa.int64(), lambda: choice(range(6))),
        "tokens": (pa.list_(pa.int32()), lambda: [choice(range(3)) for _ in range(choice(range(3)))]),
        "text": (pa.string(), lambda: choice([*WORDS, None])),
        "blobs": (pa.list_(pa.list_(pa.binary())), lambda: [[b"\0"] * choice(range(3))] * choice(range(3))),
    }
    names, paths, rows = choice([["value"], ["value", "tokens", "text"], ["blobs", "value"]]), [], []
    for _ in range(generator.random.randrange(1, 3)):
        file_rows = [{name: value_generators[name][1]() for name in names} for _ in range(generator.choose_row_count())]
        table = pa.Table.from_pylist(file_rows, pa.schema([(name, value_generators[name][0]) for name in names]))
        paths.append(generator.make_path(".parquet"))
        pq.write_table(table, paths[-1], row_group_size=choice([2, 5, 100]))
        rows += add_origins(generator, file_rows, paths[-1])
    return make_static_graph(fl.read_parquet(paths), rows)


@source("bigtable_sample_keys")
def _(generator):
    samples = [(bytes([index, 0]), index * 10) for index in range(generator.choose_row_count())] + [(b"", 999)]
    fake = generator.fixture("fake_bigtable")
    generator.fixture("monkeypatch").setenv("BIGTABLE_EMULATOR_HOST", fake.address)
    rows = [{"key": key, "offset_bytes": offset} for key, offset in samples]
    return make_static_graph(fl.bigtable_sample_keys(fake.create_table(samples)), add_origins(generator, rows))
