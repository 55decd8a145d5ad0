"""Random graphs give the same bytes, fingerprints and states with the optimizer on and off.

`make test-equivalence BASELINE=COMMIT` runs over 1,000 graphs, and also compares them with a server of that commit.
"""

import os
import subprocess
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline._wire.state import position_to_state, state_to_position
from feedline.v1.store_pb2 import CursorState
from feedline_server.common.digest import copy_without_fields
from reference import OPERATORS, SOURCES, Graph, GraphGenerator
from support import functions
from support.servers import ROOT, Server

BASELINE = os.environ.get("BASELINE")
KINDS = sorted({*SOURCES, *OPERATORS})
#: With the first size, most graphs span several blocks.
BLOCK_BYTES = [100, 4 << 20] if BASELINE else [100]
#: These nodes prefetch, so their block boundaries depend on which thread runs first.
TIMING_DEPENDENT_KINDS = {"apply", "decode_image", "parse_example", "tokenize", "unique"}
TIMING_DEPENDENT_KINDS |= {"decode_audio", "decode_video", "load_files", "parse_json", "probe_audio", "probe_image"}
SEEDS = range(12 if BASELINE else 1)


@pytest.fixture(scope="module")
def baseline_environment(tmp_path_factory):
    """The environment variables with which a server runs the code of BASELINE, a commit or a checkout's path."""
    if not BASELINE:
        return None
    directory = BASELINE
    if not os.path.isdir(directory):
        directory = tmp_path_factory.mktemp("baseline")
        archive = subprocess.check_output(["git", "archive", BASELINE, "client", "server"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    return {"PYTHONPATH": f"{directory}/client:{directory}/server"}


@pytest.fixture(scope="module", params=BLOCK_BYTES)
def block_bytes(request):
    return request.param


@pytest.fixture(scope="module")
def clients(block_bytes, baseline_environment, fake_bigtable, tmp_path_factory):
    """Clients of the unoptimized, the optimized and the baseline server, which share only their data root."""
    common_flags = [
        f"--block-bytes={block_bytes}",
        f"--data-root={tmp_path_factory.getbasetemp()}",
        f"--plugin={functions.__file__}",
        "--allow-bigtable=*",
    ]
    variants = [(["--no-optimize"], {}), ([], {}), *([([], baseline_environment)] if BASELINE else [])]
    with ExitStack() as stack:
        clients = []
        for flags, environment in variants:
            environment = environment | {"BIGTABLE_EMULATOR_HOST": fake_bigtable.address}
            server = Server(tmp_path_factory.mktemp("server"), *common_flags, *flags, env=environment)
            stack.callback(server.stop)
            clients.append(stack.enter_context(server.client()))
        yield clients


def generate_partitioned_graph(generator):
    """Returns a filtered, Hive-partitioned Parquet source with several columns, to which every rule may apply."""
    random, directory = generator.random, generator.make_path()
    for day in range(3):
        values = np.array([random.randrange(6) for _ in range(generator.choose_row_count() + 1)])
        columns = {
            "value": values,
            "weight": values / 4,
            "text": [*map(str, values)],
            "tokens": values[:, None].tolist(),
        }
        (directory / f"day={day}").mkdir(parents=True)
        pq.write_table(pa.table(columns), directory / f"day={day}/0.parquet", row_group_size=random.choice([2, 5, 100]))
    options = random.choice([{}, {}, {"shuffle_parts": True, "reshuffle": True}, {"interleave": 2}])
    dataset = fl.read_parquet(directory, **options)
    for _ in range(random.randint(1, 2)):
        dataset = dataset.filter(
            random.choice(["day == 1", "day != 1 and value > 1", "day > 7", "value < 2 or day == 2"])
        )
    return Graph(dataset, lambda epoch: ())  # The servers are compared with each other, so no rows are modelled.


def generate_dataset(generator, kind):
    random = generator.random
    graph = generator.apply(kind, generate_partitioned_graph(generator)) if kind in OPERATORS else None
    if graph and random.random() < 0.3:
        dataset = generator.extend_graph(graph, random.randrange(3)).ds.take(40)
    else:
        dataset = generator.generate_graph(kind).ds
    names = list(generator.describe(Graph(dataset, None)).schema)
    return dataset.select(*random.sample(names, min(len(names), 2))) if random.random() < 0.6 else dataset


def to_bytes(value):
    """Returns a form of an element or value that is equal only if types, shapes and bytes are."""
    if isinstance(value, dict):
        return [(name, to_bytes(item)) for name, item in value.items()]
    if isinstance(value, fl.Sparse):
        return [*map(to_bytes, (value.indices, value.values, value.dense_shape))]
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return value.dtype.str, value.shape, value.tobytes()
    return type(value), repr(value.tolist() if isinstance(value, np.ndarray | fl.Ragged) else value)


def read_with_states(client, **options):
    """Returns the elements, and the states before, between and after them."""
    with client.stream("dataset", **options) as stream:
        elements, states = [], [stream.state_dict()]
        for element in stream:
            elements.append(to_bytes(element))
            states.append(stream.state_dict())
        return elements, [*map(remove_signature, [*states, stream.state_dict()])]


def remove_signature(state):
    """The signature of a cursor state differs between stores."""
    position = state_to_position(state)
    position.cursor = copy_without_fields(CursorState.FromString(position.cursor), "signature").SerializeToString()
    return position_to_state(position)


def remove_cursor_state(state):
    return {key: value for key, value in state.items() if key not in ("cursor", "checksum")}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_servers_agree_on_random_graph(clients, block_bytes, kind, seed, local, tmp_path, request):
    generator = GraphGenerator(request.node.name, local, tmp_path, request.getfixturevalue)
    dataset, epoch = generate_dataset(generator, kind), generator.random.choice([0, 0, 3])
    infos = [client.create("dataset", dataset, replace=True) for client in clients]
    descriptions = [(info.fingerprint, info.schema, info.cardinality, info.indexed) for info in infos]
    assert descriptions == descriptions[:1] * len(clients)

    # A cursor state is saved at a block boundary. Boundaries move when a time slice expires, so comparing cursor
    # states takes several attempts. They also move when the optimizer makes rows narrower.
    for _ in range(4 if BASELINE else 1):
        results = [read_with_states(client, epoch=epoch) for client in clients]
        if all(states == results[0][1] for _, states in results):
            break
    request.node.user_properties.append(("has_equal_states", [states == results[-1][1] for _, states in results]))
    is_timing_dependent = TIMING_DEPENDENT_KINDS & {node.WhichOneof("op") for node in dataset.to_proto().nodes}
    # With tiny blocks, any change to the estimated size of a row moves the boundaries too.
    if BASELINE and block_bytes != BLOCK_BYTES[0] and not is_timing_dependent:
        assert results[0][1] == results[-1][1]
    expected_elements, expected_states = results[0]
    index = generator.random.randint(0, len(expected_elements))
    for client, (elements, states) in zip(clients, results, strict=True):
        assert elements == expected_elements
        assert [*map(remove_cursor_state, states)] == [*map(remove_cursor_state, expected_states)]
        for _, other_states in results:
            assert read_with_states(client, state=other_states[index])[0] == expected_elements[index:]
