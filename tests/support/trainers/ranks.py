"""Runs a script on several gloo ranks, with transformers and TRL on its path."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from support.cluster import find_free_port
from support.servers import ROOT, require

#: `make` installs transformers here, with the tokenizers release that it needs.
OVERLAY = ROOT / ".venv" / "trainers"
SCRIPT_DIRECTORY = Path(__file__).parent
FINETUNE_DIRECTORY = ROOT / "examples" / "finetune"


class JobResult(NamedTuple):
    exit_codes: list[int]
    output: str

    def check_success(self):
        assert not any(self.exit_codes), f"the exit codes are {self.exit_codes}:\n{self.output}"


def require_trainers():
    require("Accelerate", importlib.util.find_spec("accelerate"))
    require("transformers", OVERLAY.exists())


@functools.cache
def start_fork_server():
    """It exits with this process, which holds its standard input."""
    python_path = os.pathsep.join(filter(None, [str(OVERLAY), os.environ.get("PYTHONPATH")]))
    # Idle OpenMP threads spin, which makes small models very slow on a loaded machine.
    environment = os.environ | {"PYTHONPATH": python_path, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, SCRIPT_DIRECTORY / "fork_server.py"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def run_ranks(argv, world_size, **variables):
    """Runs the script `argv[0]`, with `variables` in its environment."""
    environments = [variables]
    if world_size > 1:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port(), "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
        environments = [variables | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(world_size)]
    environments = [{name: str(value) for name, value in environment.items()} for environment in environments]
    process = start_fork_server()
    with tempfile.NamedTemporaryFile("r") as log:
        job = {"argv": [*map(str, argv)], "environments": environments, "log_path": log.name}
        print(json.dumps(job), file=process.stdin, flush=True)
        return JobResult(json.loads(process.stdout.readline()), log.read())


def write_chat_data(directory):
    subprocess.run([sys.executable, FINETUNE_DIRECTORY / "make_data.py", directory], check=True)
