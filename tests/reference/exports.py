from itertools import islice

import pyarrow.parquet as pq

import feedline as fl
from feedline_server.exports.writing import export
from reference.graphs import add_origins, make_static_graph, source


@source("read_export")
def _(generator):
    graph, directory = (
        generator.generate_source(generator.random.choice(["from_arrays", "from_sparse", "range"])),
        generator.make_path(),
    )
    client = generator.fixture("client")
    client.create("exported", graph.ds, replace=True)
    export(client, "exported", directory, part_bytes=generator.random.choice([40, 10**6]))
    rows = list(graph.rows(0))
    remaining_rows = iter(rows)
    for path in sorted(directory.rglob("*.parquet")):
        add_origins(generator, list(islice(remaining_rows, pq.read_metadata(path).num_rows)), path)
    return make_static_graph(fl.read_export(directory), rows)
