"""The JAX example resumes exactly after a kill, on the same and on another number of processes."""

import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from support.cluster import find_free_port
from support.servers import ROOT, require

STEP_COUNT, KILL_STEP = 10, 9
#: Runs the example, and prints its weights. With a positive first argument, it dies when it reports that step.
RUN_EXAMPLE = """
import hashlib, os, runpy, signal, sys

def report_step(text, **options):
    print(text, **options)
    if text.startswith(f"step {kill_step}:"):
        os.kill(os.getpid(), signal.SIGKILL)

_, kill_step, *sys.argv = sys.argv
example = runpy.run_path(sys.argv[0], {"print": report_step}, "__main__")
print("weights", hashlib.sha256(str([weight.tolist() for weight in example["weights"].values()]).encode()).hexdigest())
"""


def run_example(address, checkpoint_directory, world_size, kill_step=0):
    """Returns the output of process 0."""
    coordinator_address = f"127.0.0.1:{find_free_port()}"
    arguments = [ROOT / "examples/frameworks/jax_fit.py", checkpoint_directory, f"--server={address}"]
    command = [sys.executable, "-c", RUN_EXAMPLE, str(kill_step), *arguments, f"--steps={STEP_COUNT}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": coordinator_address}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Compiling takes most of the time of a run.
    if world_size > 1:
        environment |= {"COORDINATOR_ADDRESS": coordinator_address, "WORLD_SIZE": str(world_size)}
    with contextlib.ExitStack() as cleanup:
        processes = []
        for rank in range(world_size):
            process = subprocess.Popen(
                command, env=environment | {"RANK": str(rank)}, stdout=subprocess.PIPE, text=True
            )
            processes.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        output = processes[0].communicate(timeout=200)[0]
        if kill_step:
            assert processes[0].returncode == -signal.SIGKILL
        else:
            assert [process.wait(60) for process in processes] == [0] * world_size
    return output


def parse_checksums(output):
    return re.findall(r"^step (\d+): .* batch checksum (\d+)$", output, re.MULTILINE)


@pytest.mark.long
def test_example_resumes_after_kill_on_any_world_size(client, server, tmp_path):
    require("JAX with Orbax", importlib.util.find_spec("orbax"))
    subprocess.run([sys.executable, ROOT / "examples/finetune/make_data.py", server.directory], check=True)
    expected_output = run_example(server.address, tmp_path / "uninterrupted", 2)
    expected_checksums = parse_checksums(expected_output)
    assert len({checksum for _, checksum in expected_checksums}) == STEP_COUNT

    output = run_example(server.address, tmp_path / "killed", 2, KILL_STEP)
    assert parse_checksums(output) == expected_checksums[:KILL_STEP]

    for world_size in (2, 1, 3):
        output = run_example(
            server.address, shutil.copytree(tmp_path / "killed", tmp_path / str(world_size)), world_size
        )
        # The kill may or may not have interrupted the asynchronous save of step 8.
        assert parse_checksums(output) in (expected_checksums[4:], expected_checksums[8:])
        if world_size == 2:
            assert re.search("^weights .*", expected_output, re.MULTILINE)[0] in output
