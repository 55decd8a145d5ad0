import feedline as fl
from reference.core_sources import WORDS
from reference.graphs import Graph, NotApplicableError, add_origins, make_static_graph, operator, source

KEYS = [letter + tail for letter in (b"a", b"b", b"\xff") for tail in (b"", b"\0", b"1", b"2", b"3", b"\xff")]


def get_bigtable_servers(generator):
    """Every table is read through the fake, whose key samples the test sets."""
    fake = generator.fixture("fake_bigtable")
    generator.fixture("monkeypatch").setenv("BIGTABLE_EMULATOR_HOST", fake.address)
    return generator.fixture("emulator"), fake


def choose_as_of(generator):
    """Reading with several ranks requires as_of."""
    return (
        1000 if "ranks" in generator.fixture("request").node.originalname or generator.random.random() < 0.3 else None
    )


def choose_key_range(generator):
    start, end = sorted(generator.random.sample(KEYS, 2))
    return generator.random.choice([{}, {}, {}, {"prefix": start[:1]}, {"start": start}, {"start": start, "end": end}])


@source("bigtable_scan")
def _(generator):
    (emulator, fake), random = get_bigtable_servers(generator), generator.random
    rows = {key: random.randrange(6) for key in sorted(random.sample(KEYS, generator.choose_row_count()))}
    table = fake.proxy_table(emulator, emulator.create_table(), sorted(random.sample(KEYS, random.randrange(3))))
    emulator.write(table, {key: {"f:n": value.to_bytes(8)} for key, value in rows.items()})
    key_range = choose_key_range(generator)
    ds = fl.bigtable_scan(table, {"value": fl.Cell("f:n", "int64")}, as_of=choose_as_of(generator), **key_range)
    keys = [key for key in rows if key.startswith(key_range.get("prefix", b"")) and key >= key_range.get("start", b"")]
    keys = [key for key in keys if "end" not in key_range or key < key_range["end"]]
    return make_static_graph(ds, add_origins(generator, [{"key": key, "value": rows[key]} for key in keys]))


@source("bigtable_key_ranges")
def _(generator):
    fake = generator.fixture("fake_bigtable")
    generator.fixture("monkeypatch").setenv("BIGTABLE_EMULATOR_HOST", fake.address)
    keys = sorted(generator.random.sample(KEYS, generator.choose_row_count()))
    table = fake.create_table([(key, 0) for key in [*keys, b""][: generator.random.choice([-1, None])]])
    rows = [{"start": start, "end": end} for start, end in zip([b"", *keys], [*keys, b""], strict=True)]
    return make_static_graph(fl.bigtable_key_ranges(table), add_origins(generator, rows))


@operator("bigtable_lookup")
def _(generator, graph):
    if generator.fixture("kind") != "bigtable_lookup":
        raise NotApplicableError
    schema, random = generator.describe(graph).schema, generator.random
    names = [name for name, column in schema.items() if column == fl.ColumnType("string")]
    missing = random.choice(["null", "skip"])
    if not names or "found" in schema or (missing == "skip" and graph.is_infinite):
        raise NotApplicableError
    (emulator, fake), name = get_bigtable_servers(generator), random.choice(names)
    table_values = {word: word.upper() for word in random.sample(WORDS[1:], 4)}
    table = fake.proxy_table(emulator, emulator.create_table())
    emulator.write(table, {word.encode(): {"g:w": value.encode()} for word, value in table_values.items()})
    columns = {"found": fl.Cell("g:w", "string")}
    ds = graph.ds.bigtable_lookup(table, columns, key=name, on_missing_row=missing, as_of=choose_as_of(generator))

    def rows(epoch):
        joined = ({**row, "found": table_values.get(row[name])} for row in graph.rows(epoch))
        return (row for row in joined if missing == "null" or row["found"] is not None)

    return Graph(ds, rows, graph.is_infinite)
