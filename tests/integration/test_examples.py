"""The digits examples have the same final weights after they are killed in mid-epoch and restarted."""

import importlib.util
import json
import os
import signal
import subprocess
import sys

import pytest

from support.cluster import find_free_port
from support.servers import ROOT, Server, require

EXAMPLES = ROOT / "examples"
#: In the second epoch of every example, and between two checkpoints of those that do not save in each step.
KILL_STEP = 78
#: Runs an example, and kills it in its KILL_STEP-th call of `time.sleep(options.pause)`.
RUN_UNTIL_KILL_STEP = f"""
import itertools, os, runpy, signal, sys, time

def count_step(seconds, steps=itertools.count(1), sleep=time.sleep):
    if sys._getframe(1).f_code.co_filename != sys.argv[0]:
        sleep(seconds)
    elif next(steps) == {KILL_STEP}:
        os.kill(os.getpid(), signal.SIGKILL)

time.sleep = count_step
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def digits_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("digits")
    subprocess.run([sys.executable, EXAMPLES / "digits/prepare.py", directory], check=True)
    server = Server(directory)
    yield server
    server.stop()


def run_ranks(python_arguments, world_size):
    """Runs one process for each rank. Returns their exit statuses and the output of rank 0."""
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    # Idle OpenMP threads spin, which makes small models very slow on a loaded machine.
    common = os.environ | {"OMP_NUM_THREADS": "1"}
    environments = [
        common | (rendezvous | {"RANK": str(rank), "WORLD_SIZE": str(world_size)} if world_size > 1 else {})
        for rank in range(world_size)
    ]
    processes = [
        subprocess.Popen([sys.executable, *python_arguments], env=environment, stdout=subprocess.PIPE, text=True)
        for environment in environments
    ]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs[0]


def assert_resume_matches_uninterrupted_run(script, checkpoint_path, read_weights, server, world_size=1):
    """Returns the output of the resumed run."""
    arguments = [EXAMPLES / script, checkpoint_path, f"--server={server.address}", "--epochs=3", "--pause=0"]
    assert run_ranks(arguments, world_size)[0] == [0] * world_size
    expected_weights = read_weights(checkpoint_path)
    checkpoint_path.unlink()

    assert -signal.SIGKILL in run_ranks(["-c", RUN_UNTIL_KILL_STEP, *arguments], world_size)[0]
    assert read_weights(checkpoint_path) != expected_weights
    server.restart()
    statuses, output = run_ranks(arguments, world_size)
    assert statuses == [0] * world_size
    assert read_weights(checkpoint_path) == expected_weights
    return output


def read_json_weights(path):
    return json.loads(path.read_text())["weights"]


def read_torch_weights(path):
    import torch

    checkpoint = torch.load(path)
    return [tensor.tolist() for tensor in checkpoint["state_dict" if path.suffix == ".ckpt" else "model"].values()]


def test_numpy_example_resumes_after_kill(digits_server, tmp_path):
    path = tmp_path / "checkpoint.json"
    output = assert_resume_matches_uninterrupted_run("digits/train.py", path, read_json_weights, digits_server)
    assert "resuming in epoch 1" in output
    assert float(output.split()[-1]) > 0.9


@pytest.mark.parametrize(
    ("framework", "script", "checkpoint_name", "read_weights", "world_size"),
    [
        ("torch", "torch_ddp.py", "checkpoint.pt", read_torch_weights, 2),
        pytest.param("lightning", "lightning_fit.py", "checkpoint.ckpt", read_torch_weights, 1, marks=pytest.mark.long),
    ],
    ids=["torch", "lightning"],
)
def test_framework_example_resumes_after_kill(
    digits_server, tmp_path, framework, script, checkpoint_name, read_weights, world_size
):
    require(framework, importlib.util.find_spec(framework))
    path = tmp_path / checkpoint_name
    assert_resume_matches_uninterrupted_run(f"frameworks/{script}", path, read_weights, digits_server, world_size)


def test_example_spec_files_are_served(start_server):
    with start_server(EXAMPLES / "pipelines").client() as client:
        assert [info.name for info in client.list()] == ["matrix", "numbers", "words"]
        assert [row["word"] for row in client.stream("words")] == ["apple", "olive", "plum", "tomato", "leek", "yam"]
        assert [len(row["value"].values) for row in client.stream("matrix")] == [1, 0, 2]
