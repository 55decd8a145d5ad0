"""Random graphs give the same rows with and without the optimizer, and never change a planned node."""

import os
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from google.protobuf.message import Message

from feedline_server.execution.properties import PlanProperties
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import Node
from feedline_server.planner.rules import late_materialization
from reference import OPERATORS, SOURCES, GraphGenerator

#: Graphs for each kind of node. Raise it for a longer search.
SEEDS = range(int(os.environ.get("OPTIMIZER_SEEDS", "2")))
KINDS = [kind for kind in sorted({*SOURCES, *OPERATORS}) if not kind.startswith("bigtable")]


def take_snapshot(value):
    """Copies containers, arrays and messages. Other objects, including a Memo or a cache, are compared by identity."""
    if isinstance(value, PlanProperties):
        return take_snapshot(value.schema), value
    if isinstance(value, dict):
        return [(key, take_snapshot(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set):
        return [*map(take_snapshot, value)]
    if isinstance(value, Message):
        return value.SerializeToString(deterministic=True)
    return value.tobytes() if isinstance(value, np.ndarray) else id(value)


@pytest.fixture
def snapshots(monkeypatch):
    """The attributes of each node at the time that it was frozen or copied."""
    snapshots = {}

    def record_result(method):
        def call_and_record(*arguments, **attributes):
            node = method(*arguments, **attributes)
            snapshots[node] = take_snapshot(vars(node))
            return node

        return call_and_record

    for name in ("freeze", "copy_with"):
        monkeypatch.setattr(Node, name, record_result(getattr(Node, name)))
    return snapshots


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_random_graph_is_equivalent_and_immutable(
    kind, seed, local, tmp_path, request, monkeypatch, snapshots, build_plan, check_equivalence
):
    # The generated rows are too narrow for the usual thresholds.
    monkeypatch.setattr(late_materialization, "_MIN_ROW_BYTES", 0)
    monkeypatch.setattr(late_materialization, "_MIN_SIZE_RATIO", 1)
    generator = GraphGenerator(f"optimizer {kind} {seed}", local, tmp_path, request.getfixturevalue)
    graph = generator.generate_graph(kind)
    if seed % 2:
        graph = generator.apply("filter", graph) or graph
    name = generator.random.choice([*generator.describe(graph).schema])
    dataset = graph.ds.select(name)

    elements = check_equivalence(dataset, block_bytes=generator.random.choice([20, 100, 1 << 20]))
    assert elements == [{name: row[name]} for row in graph.rows(0)]
    for node in walk_upstream(build_plan(dataset).output):
        with pytest.raises(FrozenInstanceError):
            node.inputs = ()
    assert [node.label for node, snapshot in snapshots.items() if take_snapshot(vars(node)) != snapshot] == []
