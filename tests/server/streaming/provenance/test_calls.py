"""get_provenance. tests/integration/test_provenance.py covers every kind of node."""

import asyncio
from collections import deque
from itertools import islice

import pytest

import feedline as fl
from feedline._wire.state import position_to_state, state_to_position
from feedline.v1.store_pb2 import CursorState
from support.in_process import InProcessServer


def test_sources_are_named_by_their_mix_inputs(local, tmp_path, corpora):
    first, second = corpora
    halves = fl.mix(
        {"even": first.filter("number % 2 == 0"), "odd": first.filter("number % 2 == 1")}, {"even": 1, "odd": 1}
    )
    local.create("ds", fl.mix({"a": halves, "b": second}, {"a": 2, "b": 1}).concatenate(first.take(1)).batch(100))
    (batch,), origins = local.stream("ds"), local.get_provenance("ds", 0)
    expected = [
        fl.RowOrigin("b", f"{tmp_path}/b.parquet", number)
        if tokens[0] == 2
        else fl.RowOrigin(["a/even", "a/odd"][number % 2], f"{tmp_path}/a.parquet", number)
        for tokens, number in zip(batch["tokens"].tolist(), batch["number"].tolist(), strict=True)
    ]
    assert origins == [*expected[:-1], ("node 'read_parquet_0' (read_parquet)", f"{tmp_path}/a.parquet", 0)]


def test_global_batch_size_makes_the_index_a_step(local):
    local.create("ds", fl.range(100).shuffle().batch(2))
    streams = [local.stream("ds", rank=rank, world_size=2, global_batch_size=10, start=0) for rank in range(2)]
    _, step, *_ = zip(*streams, strict=True)
    origins = local.get_provenance("ds", 1, global_batch_size=10)
    assert [origin.row_index for origin in origins] == [*step[0]["value"], *step[1]["value"]]
    assert {origin[:2] for origin in origins} == {("node 0 (range)", None)}


def test_state_selects_its_own_version_and_epoch(local):
    local.create("ds", fl.range(10).shuffle())
    stream = local.stream("ds", epoch=2)
    state, value = stream.state_dict(), next(stream)["value"]
    next_epoch_value = next(local.stream("ds", epoch=3))["value"]
    local.create("ds", fl.range(20), replace=True)
    assert local.get_provenance("ds", 0, state=state)[0].row_index == value
    assert local.get_provenance("ds", 0, state=state, epoch=3)[0].row_index == next_epoch_value
    assert local.get_provenance("ds", 15)[0].row_index == 15
    with pytest.raises(fl.FailedPreconditionError, match="epoch 1 is over"):
        local.get_provenance("ds", 0, state=state, epoch=1)
    with pytest.raises(fl.FailedPreconditionError):
        local.get_provenance("ds", 0, state=state, version=2)


def test_indexed_pipeline_is_traced_at_any_index_without_running_its_functions(local):
    local.create("ds", fl.range(5).repeat().apply("fail_row", {"at": 3}).batch(2))
    assert [origin.row_index for origin in local.get_provenance("ds", 10**15 + 1)] == [2, 3]
    with pytest.raises(fl.ResourceExhaustedError, match="out of reach"):
        local.get_provenance("ds", 2**63)
    with pytest.raises(fl.InvalidArgumentError, match="index=-1"):
        local.get_provenance("ds", -1)


def test_dropped_remainder_is_no_element(local):
    local.create("ds", fl.range(5).batch(2, drop_remainder=True))
    with pytest.raises(fl.InvalidArgumentError, match="there is no element 2: epoch 0 ends before it"):
        local.get_provenance("ds", 2)


@pytest.mark.parametrize("function", ["fail_row", "fail_block"])
def test_error_in_function_names_source_file_and_row(local, tmp_path, function):
    for name, values in [("a", range(300)), ("b", range(300, 600))]:
        (tmp_path / f"{name}.jsonl").write_text("".join(f'{{"value": {value}}}\n' for value in values))
    rows = fl.read_jsonl("*.jsonl").filter("value % 3 > 0").shuffle(window=50).repeat()
    with pytest.raises(fl.InvalidArgumentError, match=rf"raised KeyError.*\. Source: {tmp_path}/b.jsonl, row 100$"):
        local.read(rows.apply(function, {"at": 400}).apply("draw_row", {"below": 2}).batch(4))


def test_async_client_has_both_calls(server, client):
    async def make_calls(state):
        async with fl.AsyncClient(server.address) as async_client:
            return await async_client.get_provenance("ds", 1, state=state), await async_client.get_progress("ds", state)

    client.create("ds", fl.range(4).repeat())
    with client.stream("ds", start=9) as stream:
        origins, progress = asyncio.run(make_calls(stream.state_dict()))
    assert origins == [fl.RowOrigin("node 0 (range)", None, 2)]
    assert progress == {"node 0 (range)": fl.SourceProgress(9, None, 2)}


def test_state_without_row_indices_is_refused(tmp_path):
    """In format 1, the state of a sequential file source has no nested state."""
    (tmp_path / "lines.txt").write_text("line\n" * 200)
    server, other_server = (InProcessServer(tmp_path, block_bytes=100) for _ in range(2))
    for each_server in (server, other_server):
        each_server.create("ds", fl.read_text("lines.txt"))
    stream = server.stream("ds")
    deque(islice(stream, 150), maxlen=0)
    position = state_to_position(stream.state_dict())
    cursor = CursorState.FromString(position.cursor)
    scan_state = CursorState(numbers=CursorState.FromString(cursor.parts[0]).numbers)
    position.cursor = CursorState(numbers=cursor.numbers, parts=[scan_state.SerializeToString()]).SerializeToString()
    with pytest.raises(fl.FailedPreconditionError, match="leave out the state"):
        other_server.get_provenance("ds", 0, state=position_to_state(position))
    assert other_server.get_provenance("ds", 150)[0].row_index == 150
