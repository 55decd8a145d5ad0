"""The bottleneck that is identified from given measurements, and the validity of the advice."""

import dataclasses
import re
from pathlib import Path

import pytest

import feedline as fl
from feedline._wire.activity import StreamInfo
from feedline.v1 import service_pb2 as pb
from feedline_server.cli.profiling import advice
from feedline_server.cli.profiling.profile import Profile
from feedline_server.common.settings import Settings
from feedline_server.planner.registry import load_node_classes
from support.servers import ROOT

GB = 10**9


def create_stream_info(making, sending, held, nodes=(), **fields):
    """Ten seconds of a chain of nodes, each given as its kind, seconds and rows."""
    span = pb.StreamSpan(
        making_seconds=making, sending_seconds=sending, held_seconds=held, elements=1000, bytes=10 * GB
    )
    costs = [
        pb.NodeCost(
            kind=kind, inputs=[index - 1] if index else [], seconds=seconds, rows=rows, indexed=kind != "filter"
        )
        for index, (kind, seconds, rows) in enumerate(nodes)
    ]
    return StreamInfo.from_proto(
        pb.Stream(total=span, recent=span, nodes=costs, **{"state": "STREAM_STATE_SENDING"} | fields)
    )


@pytest.mark.parametrize(
    ("stream_info", "limit"),
    [
        (create_stream_info(9, 1, 0), "server"),
        (create_stream_info(0.1, 0.9, 9), "trainer"),
        (create_stream_info(5, 0, 5), "trainer"),
        (create_stream_info(0.1, 7.9, 2), "transport"),
        (create_stream_info(3, 6, 1, shared_memory=True), "server"),
        (create_stream_info(7, 0, 3, state="STREAM_STATE_HELD", state_seconds=3), "trainer"),
        (create_stream_info(3, 0, 7, state="STREAM_STATE_MAKING", state_seconds=3), "server"),
    ],
)
def test_stream_limit_follows_time_in_each_state(stream_info, limit):
    assert stream_info.limit == limit


CHEAP_NODES, EXPENSIVE_NODES = [("range", 0.5, 9), ("batch", 0.1, 1)], [("read_files", 1, 90), ("decode_image", 17, 90)]


@pytest.mark.parametrize(
    ("stream_info", "cpu_seconds", "where", "expected_text"),
    [
        (create_stream_info(0, 8, 2, CHEAP_NODES), 8, "transport", "--listen unix:PATH"),
        (create_stream_info(0, 1, 9, CHEAP_NODES), 1, "transport", "over TCP"),
        (create_stream_info(0, 1, 9, CHEAP_NODES), 19, "client", "Python objects"),
        (create_stream_info(0, 1, 9, CHEAP_NODES, shared_memory=True), 3, "client", "Python objects"),
        (create_stream_info(9, 1, 0, CHEAP_NODES), 1, "queue", "Other streams"),
        (create_stream_info(9, 1, 0, CHEAP_NODES, framing_seconds=8), 1, "framing", "more cores"),
        (create_stream_info(9, 1, 0, EXPENSIVE_NODES), 1, "node", "Node 1 (decode_image), with 94%"),
        (create_stream_info(1, 9, 0, EXPENSIVE_NODES), 1, "node", "CPU-bound"),
        (create_stream_info(9, 1, 0, [*EXPENSIVE_NODES, ("filter", 0, 9)]), 1, "node", "dropped by node 2 (filter)"),
        (
            create_stream_info(9, 1, 0, [("range", 2.5, 9), *[("map", 1, 9)] * 10]),
            1,
            "node",
            "The 10 map nodes, with 80%",
        ),
    ],
)
def test_bottleneck_follows_measurements(local, stream_info, cpu_seconds, where, expected_text):
    bottleneck = advice.find_bottleneck(
        Profile(local.describe(fl.range(9)), stream_info, "localhost:1", 2, 1000, 10, False, cpu_seconds)
    )
    assert bottleneck.where == where
    assert expected_text in " ".join([bottleneck.finding, *bottleneck.advice])
    assert bottleneck.advice


def test_advice_explains_run_without_elements(local):
    profile = Profile(
        local.describe(fl.range(9)), create_stream_info(10, 0, 0, EXPENSIVE_NODES), "localhost:1", 2, 0, 10, False, 0
    )
    assert "No element arrived" in advice.find_bottleneck(profile).advice[0]


def test_advice_names_only_existing_kinds_flags_and_keywords():
    assert {*advice._ADVICE_BY_KIND, *advice._ROW_WISE_KINDS} <= set(load_node_classes())
    text = Path(advice.__file__).read_text()
    flags = {field.name.replace("_", "-") for field in dataclasses.fields(Settings)} | {"seconds", "limit", "node"}
    assert set(re.findall(r"--([a-z][a-z-]+)", text)) <= flags
    client = "".join(path.read_text() for path in (ROOT / "client/feedline").rglob("*.py"))
    assert [word for word in re.findall(r"`(\w+)=", text) if not re.search(rf"\b{word}: ", client)] == []
