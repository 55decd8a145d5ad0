"""examples/changing has the same result whether or not its trainer and its server are killed."""

import json
import subprocess
import sys
from collections import Counter

from support.servers import ROOT


def run_trainer(server, directory, on_step=lambda step: False, step_seconds=0):
    """Runs the example until it ends, or until `on_step` returns true. Then it is killed."""
    options = [f"--server={server.address}", f"--step-seconds={step_seconds}"]
    command = [sys.executable, ROOT / "examples/changing/train.py", directory, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for words in map(str.split, process.stdout):
            if len(words) == 2 and words[0] == "step" and on_step(int(words[1])):
                process.kill()
                return
    assert process.returncode == 0


def read_checkpoint(directory):
    return json.loads((directory / "checkpoint.json").read_text())


def test_run_with_kills_ends_like_an_uninterrupted_one(start_server, tmp_path):
    server = start_server()
    run_trainer(server, tmp_path / "uninterrupted")
    expected = read_checkpoint(tmp_path / "uninterrupted")

    def restart_server_at_step_24(step):
        if step == 24:
            server.restart()
        return step >= 33

    directory = tmp_path / "killed"
    run_trainer(server, directory, lambda step: step >= 12, step_seconds=0.01)
    run_trainer(server, directory, restart_server_at_step_24, step_seconds=0.01)
    run_trainer(server, directory)
    actual = read_checkpoint(directory)
    assert (actual["checksum"], actual["trace"]) == (expected["checksum"], expected["trace"])
    assert actual["data"]["row"] == 4 * (60 + 10)

    with server.client() as client:
        progress = client.get_progress("killed", actual["data"])
    assert Counter(entry.partition(":")[0] for entry in actual["trace"]).keys() >= {
        "web/day-1.jsonl",
        "math/day-2.jsonl",
    }
    assert progress["math"].row_count > 200
    assert progress["web"].epoch == 0
