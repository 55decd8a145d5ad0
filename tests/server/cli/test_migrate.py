"""feedline migrate, and the clients' methods that make the same call."""

import asyncio
import json
from itertools import islice

import pytest

import feedline as fl
from support.values import get_column


def create_mix(client, **weights):
    inputs = {"low": fl.range(100), "high": fl.range(100, 200), "negative": fl.range(-1, -100, -1)}
    client.create("ds", fl.mix({name: inputs[name] for name in weights}, weights), replace=True)


@pytest.fixture
def stream(client):
    """A stream that has committed after five rows of each input. The dataset has changed since."""
    create_mix(client, low=1, high=1)
    with client.stream("ds", consumer="job") as stream:
        list(islice(stream, 10))
        stream.commit("step-10")
        create_mix(client, high=3, negative=1)
        yield stream


def read_values(client, **options):
    return sorted(get_column(islice(client.stream("ds", **options), 6)))


def test_state_is_printed_after_the_changes(client, stream, run_command):
    result = run_command("migrate", "ds", "--state", "-", stdin=json.dumps(stream.state_dict()))
    assert result.stderr.splitlines() == [
        "From version 1 to version 2:",
        "  node 2 (mix): input 'low' is removed, and keeps its offset",
        "  node 2 (mix): input 'negative' is new, and begins at its first row",
        "  node 2 (mix): from its row 10, 'high' 75%, 'negative' 25% (was 'low' 50%, 'high' 50%)",
    ]
    assert json.loads(result.stdout) == client.migrate_state("ds", stream.state_dict())
    assert {-1, 105} <= {*read_values(client, state=json.loads(result.stdout))}


def test_commit_is_replaced_once_and_fences_the_old_job(client, stream, get_output):
    expected = read_values(client, consumer="job", migrate=True)
    assert "'low' is removed" in get_output("migrate", "ds", "--consumer", "job", "--dry-run")
    assert client.export_snapshot("ds", "job") == stream.state_dict()

    assert "Committed row 10 on version 2" in get_output("migrate", "ds", "--consumer", "job", "--label", "step-10")
    assert read_values(client, consumer="job") == read_values(client, consumer="job", label="step-10") == expected
    with pytest.raises(fl.FencedError):
        stream.commit()
    snapshots = client.snapshots("ds")
    assert get_output("migrate", "ds", "--consumer", "job", "--json")["from_version"] == 2
    assert client.snapshots("ds") == snapshots


def test_async_client_has_the_same_methods(server, client, stream):
    async def migrate():
        async with fl.AsyncClient(server.address) as async_client:
            state = await async_client.migrate_state("ds", stream.state_dict())
            return state, await async_client.migrate_snapshot("ds", "job")

    state, committed_state = asyncio.run(migrate())
    assert state == committed_state == client.export_snapshot("ds", "job") == client.migrate_snapshot("ds", "job")
    assert state["format"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((), "give either --state"), (("--state", "-"), "is not JSON"), (("--consumer", "other"), "has no commits")],
)
def test_invalid_arguments_are_reported(stream, run_command, arguments, message):
    result = run_command("migrate", "ds", *arguments, stdin="{")
    assert result.exit_code == 1
    assert message in result.stderr
