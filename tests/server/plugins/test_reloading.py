"""Plugins are reloaded while streams of their earlier versions run."""

import asyncio
from itertools import islice

import psutil
import pytest

import feedline as fl
from support.values import flatten_batches, get_column

PLUGIN = """
import feedline as fl
import offsets

@fl.function(version={version}, per="block")
def add(block):
    return {{"value": block["value"] + offsets.OFFSET}}

@fl.function(version={version}, per="block", processes=True)
def add_in_worker(block):
    return {{"value": block["value"] + offsets.OFFSET}}
"""
DEFERRED_PLUGIN = """
import feedline as fl

@fl.function(version=1)
def add(row):
    import offsets
    return {"value": row["value"] + offsets.OFFSET}
"""


@pytest.mark.parametrize("worker_count", [1, 2])
def test_old_datasets_keep_their_functions_and_new_ones_get_the_reloaded(start_server, tmp_path, worker_count):
    def write_plugin(version, offset):
        (tmp_path / "plugin.py").write_text(PLUGIN.format(version=version))
        (tmp_path / "offsets.py").write_text(f"OFFSET = {offset}")

    write_plugin(1, 1)
    server = start_server(f"--plugin={tmp_path}/plugin.py", f"--workers={worker_count}", "--threads=2")
    ds = fl.range(10**12).apply("add").apply("add_in_worker")
    with server.client() as client:
        client.create("old", ds.batch(2))
        client.create("unread", ds.take(2))
        next(stream := client.stream("old"))
        write_plugin(2, 5)
        assert client.reload_plugins() == {"add": "2", "add_in_worker": "2"}
        client.create("new", ds.take(2))
        assert get_column(client.stream("new")) == [10, 11]
        assert flatten_batches(islice(stream, 2)) == [4, 5, 6, 7]
        stream.close()

        # A worker process that starts now finds only the new code in the files.
        for process in server.process_info.children(recursive=True):
            if "feedline_server.workers.processes" in process.cmdline():
                process.kill()
                psutil.wait_procs([process], 0.2)
        assert get_column(client.stream("unread")) == [2, 3]
        assert flatten_batches(islice(client.stream("old", start=10**9), 1)) == [2 * 10**9 + 2, 2 * 10**9 + 3]

        (tmp_path / "offsets.py").write_text("OFFSET = (")
        result = server.run_cli("reload")
        assert (result.returncode, "SyntaxError" in result.stderr) == (1, True)
        client.create("newer", ds.skip(1).take(1))
        assert get_column(client.stream("newer")) == [11]


def test_changed_module_that_is_imported_inside_a_function_is_refused(start_server, tmp_path):
    (tmp_path / "plugin.py").write_text(DEFERRED_PLUGIN)
    (tmp_path / "offsets.py").write_text("OFFSET = 1")
    server = start_server(f"--plugin={tmp_path}/plugin.py")

    async def reload_plugins():
        async with fl.AsyncClient(server.address) as client:
            return await client.reload_plugins()

    assert asyncio.run(reload_plugins()) == {"add": "1"}
    (tmp_path / "offsets.py").write_text("OFFSET = 2")
    with pytest.raises(fl.FailedPreconditionError, match="imports offsets inside a function"):
        asyncio.run(reload_plugins())
