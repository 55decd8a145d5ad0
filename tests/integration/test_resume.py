"""Random graphs of every node kind match their reference implementation, and resume at any position on any ranks."""

import json
import os
from collections import Counter
from itertools import islice
from random import Random

import pytest

import feedline as fl
from feedline._wire.state import position_to_state, state_to_position
from feedline_server.execution import cursor
from feedline_server.planner.registry import load_node_classes
from reference import OPERATORS, SOURCES, GraphGenerator
from reference.changing_pipelines import PAD, PipelineGenerator
from reference.core_operators import can_batch, make_batches
from reference.graphs import ORIGINS, strip_origins
from support.in_process import InProcessServer
from support.values import to_python

#: Graphs for each kind of node. Raise it for a longer search.
SEEDS = range(int(os.environ.get("RESUME_SEEDS", "4")))
#: How many elements are checked after most resumes. A few resumes of each graph are read to the end.
RESUMED_ELEMENT_COUNT = 4
KINDS = sorted({*SOURCES, *OPERATORS})
#: Pipelines that are migrated, and the number of migrations of each.
MIGRATION_SEEDS, MIGRATION_COUNT = range(int(os.environ.get("MIGRATION_SEEDS", "5"))), 6


def test_every_node_kind_has_reference_implementation():
    in_proto = {field.name for field in fl.Pipeline().nodes.add().DESCRIPTOR.oneofs_by_name["op"].fields}
    assert set(KINDS) == set(load_node_classes()) == in_proto


@pytest.fixture
def generator(kind, seed, local, tmp_path, request, monkeypatch):
    generator = GraphGenerator(f"{request.node.originalname} {kind} {seed}", local, tmp_path, request.getfixturevalue)
    # With a zero time slice, every sequential cursor returns a partial result whenever it can.
    monkeypatch.setattr(cursor, "TIME_SLICE_SECONDS", generator.random.choice([0, 10]))
    return generator


@pytest.fixture
def servers(generator, tmp_path):
    """Two servers that share the files and nothing else."""
    choice = generator.random.choice
    return [
        InProcessServer(
            tmp_path,
            block_bytes=choice([1, 20, 100, 1 << 20]),
            threads=choice([1, 2, 4]),
            optimize=choice([True, True, False]),
            memory_cache_bytes=choice([1, 1 << 20]),
            array_cache_bytes=choice([1, 1 << 20]),
        )
        for _ in range(2)
    ]


def get_json_state(stream):
    return json.loads(json.dumps(stream.state_dict()))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_resume_at_every_position_yields_remaining_elements(kind, generator, servers):
    graph, epoch = generator.generate_graph(kind), generator.random.choice([0, 0, 3])
    expected = list(graph.rows(epoch))
    for server in servers:
        info = server.create("ds", graph.ds)
    assert info.cardinality in (len(expected), fl.UNKNOWN) or not expected

    stream = servers[0].stream("ds", epoch=epoch)
    states, elements = [get_json_state(stream)], []
    for element in stream:
        elements.append(to_python(element))
        states.append(get_json_state(stream))
    assert elements == expected
    assert list(servers[1].stream("ds", state=get_json_state(stream))) == []

    # The positions include 0, the end, and every boundary between inputs or passes.
    read_to_end = {0, *generator.random.choices(range(len(states)), k=2)}
    for position, state in enumerate(states):
        limit = None if position in read_to_end else RESUMED_ELEMENT_COUNT
        resumed = generator.random.choice(servers).stream("ds", state=state)
        initial_state = get_json_state(resumed)
        prefix_length = generator.random.randrange(4)
        prefix = [to_python(element) for element in islice(resumed, prefix_length)]
        later_state = get_json_state(resumed)
        assert prefix == expected[position : position + prefix_length]
        second_state, skipped = (initial_state, 0) if generator.random.random() < 0.3 else (later_state, len(prefix))
        remainder = generator.random.choice(servers).stream("ds", state=second_state)
        assert [to_python(element) for element in islice(remainder, limit)] == expected[position + skipped :][:limit]

    start = generator.random.randrange(len(expected) + 2)
    assert [to_python(element) for element in servers[1].stream("ds", start=start, epoch=epoch)] == expected[start:]


def compute_rank_batches(rows, consumed_rows, size, drop, world_size, tail):
    """Each rank's batches, for a run that begins after `consumed_rows`."""
    remaining = rows[consumed_rows:]
    remaining = remaining[: len(remaining) - len(remaining) % size] if drop else remaining
    if tail == "pad":
        real_rows = rows[: consumed_rows + len(remaining)]
        fillers = [
            {**real_rows[index % len(real_rows)], "_valid": False}
            for index in range(-len(remaining) % (size * world_size))
        ]
        remaining = [{**row, "_valid": True} for row in remaining] + fillers
    elements = list(make_batches(remaining, size))
    if tail == "drop":
        elements = elements[: len(elements) - len(elements) % world_size]
    return [elements[rank::world_size] for rank in range(world_size)]


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.parametrize("kind", KINDS)
def test_state_of_any_rank_resumes_other_ranks_with_other_batch_size(kind, generator, servers):
    graph, random = generator.generate_graph(kind), generator.random
    rows, drop = list(graph.rows(0)), random.random() < 0.3
    is_batchable = all(map(can_batch, generator.describe(graph).schema.values()))
    state, consumed_rows = None, 0
    for _ in range(4):
        server, size = random.choice(servers), random.randint(1, 3) if is_batchable else 1
        world_size, tail = random.randint(1, 4), random.choice(["pad", "drop", "uneven"])
        server.create("ds", graph.ds.batch(size, drop_remainder=drop), replace=True)
        streams = [
            server.stream("ds", state=state, rank=rank, world_size=world_size, tail=tail) for rank in range(world_size)
        ]
        expected = compute_rank_batches(rows, consumed_rows, size, drop, world_size, tail)

        steps = random.randint(0, min(len(expected[-1]), 3))
        actual = [[] for _ in streams]
        for _ in range(steps):
            for rank in random.sample(range(world_size), world_size):
                actual[rank].append(to_python(next(streams[rank])))
        state, consumed_rows = get_json_state(random.choice(streams)), consumed_rows + steps * world_size * size
        for rank in random.sample(range(world_size), world_size):
            actual[rank] += map(to_python, streams[rank])
        assert actual == expected
        assert len({stream.state_dict()["row"] for stream in streams}) == 1


class MigratingJob:
    """Reads a changing pipeline on two replicas, and compares every element with the reference implementation."""

    def __init__(self, seed, directory, monkeypatch, is_lossless=False):
        self.random = random = Random(seed)
        monkeypatch.setattr(cursor, "TIME_SLICE_SECONDS", random.choice([0, 10]))
        self.generator = PipelineGenerator(random, directory, is_lossless)
        self.replicas = [
            InProcessServer(
                directory,
                store=str(directory / ".store"),
                block_bytes=random.choice([1, 30, 100, 300]),
                threads=random.choice([1, 2]),
                optimize=random.choice([True, True, False]),
            )
            for _ in range(2)
        ]
        self.epoch, self.states, self.rows = random.choice([0, 3]), [], []
        self.create_version()
        self.model = self.generator.pipeline.open(self.epoch)
        self.states = [self.replicas[0].stream("ds", epoch=self.epoch).state_dict()]

    def create_version(self):
        self.dataset = dataset = self.generator.pipeline.build()
        self.batch_size = self.random.randint(1, 3) if self.generator.is_batchable else None
        self.replicas[0].create("ds", dataset.batch(self.batch_size) if self.batch_size else dataset, replace=True)

    def migrate(self, change):
        self.model.drop_skipped_rows()
        change()
        self.create_version()
        self.model.apply_changes()
        if not self.rows:  # The epoch begins again on the new version.
            self.generator.forget_removed_inputs()
            self.model = self.generator.pipeline.open(self.epoch)
        self.states = [self.random.choice(self.replicas).migrate_state("ds", state) for state in self.states[-2:]]
        assert len({(state["row"], state["samples"]) for state in self.states}) == 1

    def read_steps(self, step_count):
        """Reads on a random number of ranks, and keeps each rank's state."""
        random, world_size, size = self.random, self.random.randint(1, 3), self.batch_size
        rows = self.model.read_rows(step_count * world_size * (size or 1))
        expected = list(make_batches(rows, size)) if size else rows
        state, server = random.choice(self.states), random.choice(self.replicas)
        options = {"state": state, "world_size": world_size, "tail": "uneven"}
        streams = [server.stream("ds", rank=rank, **options) for rank in range(world_size)]
        for rank in random.sample(range(world_size), world_size):
            elements = [to_python(element) for element in islice(streams[rank], step_count)]
            assert elements == [*map(strip_origins, expected[rank::world_size])]
        for index in random.sample(range(len(expected)), min(len(expected), 1)):
            origins = server.get_provenance("ds", index, state=state)
            assert [(origin.path, origin.row_index) for origin in origins] == expected[index][ORIGINS]
        self.rows += rows
        self.states = [*map(get_json_state, streams)]
        if len(rows) < step_count * world_size * (size or 1):  # Only the ranks that have seen the end know that.
            self.states = [get_json_state(stream) for stream in streams if not list(stream)]
        self.check_progress()

    def check_progress(self):
        """Packs give exact token counts, unless a migration has made them unknown. Other rows each have one origin."""
        progress = self.random.choice(self.replicas).get_progress("ds", self.random.choice(self.states)).values()
        kinds = {node.WhichOneof("op") for node in self.dataset.to_proto().nodes}
        if "pack" in kinds and None not in (token_counts := [item.token_count for item in progress]):
            assert sum(token_counts) == sum(token != PAD for row in self.rows for token in row["tokens"])
        elif not kinds & {"pack", "unbatch", "filter", "unique", "skip", "shard"}:
            assert sum(item.row_count for item in progress) == sum(len(row[ORIGINS]) for row in self.rows)


@pytest.mark.parametrize("seed", MIGRATION_SEEDS)
def test_random_migrations_continue_the_running_pipeline(seed, tmp_path, monkeypatch):
    job = MigratingJob(f"migrations {seed}", tmp_path, monkeypatch)
    for _ in range(MIGRATION_COUNT):
        job.read_steps(job.random.choice([0, 1, 1, 2, 3, 7]))
        job.migrate(job.generator.change_randomly)
    job.read_steps(12)

    # Without its cursor state, the last position is reached by replaying the whole history.
    position = state_to_position(job.states[0])
    position.row, position.cursor = 0, b""
    stream = job.replicas[1].stream("ds", state=position_to_state(position))
    complete_rows = job.rows[: len(job.rows) - len(job.rows) % (job.batch_size or 1)]
    expected = list(make_batches(complete_rows, job.batch_size)) if job.batch_size else complete_rows
    assert [to_python(element) for element in islice(stream, len(expected))] == [*map(strip_origins, expected)]


def list_tokens(value):
    return [token for item in value for token in list_tokens(item)] if isinstance(value, list) else [value]


@pytest.mark.parametrize("seed", MIGRATION_SEEDS[::3])
def test_random_migrations_deliver_each_token_once_per_pass(seed, tmp_path, monkeypatch):
    job = MigratingJob(f"lossless {seed}", tmp_path, monkeypatch, is_lossless=True)
    generator = job.generator
    job.read_steps(1)
    for _ in range(MIGRATION_COUNT):
        job.migrate(generator.change_randomly)
        job.read_steps(job.random.choice([0, 1, 2, 7]))
    job.migrate(lambda: generator.mix.quotas.update(dict.fromkeys(generator.mix.all_inputs, 1)))
    job.read_steps(10**4)

    counts = Counter(token for row in job.rows for token in list_tokens(row["tokens"]) if token != PAD)
    for source in generator.sources:
        for path, splits in source.files.items():
            (pass_count,) = {counts.pop(token) for split in splits for row in split for token in row["tokens"]}
            assert pass_count == generator.pass_count or (pass_count == 1 and path not in source.initial_paths)
    assert not counts
